"""Simulated CUDA cards on a CPU build of torch: `SIMULATED_CARDS=2 pytest -p tests.simulated_cuda`.

A tensor on such a card reports a CUDA device and keeps its values in RAM. The simulation enforces
what code most often gets wrong there: mixing devices, reading a card's tensor as numpy, and running
out of memory, which torch keeps reserved until it is told to let go. It also rounds products as
TF32 does when that is switched on. It says nothing about real kernels or their speed.
"""

import ctypes
import os
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import modeling_utils

aten = torch.ops.aten
_TRANSFERS = {aten.copy_, aten._to_copy, aten._copy_from}
_TAKE_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_MATRIX_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm}
_CREATORS = [
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.copy_.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
    aten.linspace.default,
]


class Card:
    def __init__(self):
        self.capacity, self.allocated, self.reserved = 8 << 30, 0, 0
        self._storages = set()

    def take(self, storage):
        key, size = storage._cdata, storage.nbytes()
        if key in self._storages:
            return
        if self.allocated + size > self.capacity:
            raise torch.OutOfMemoryError("the simulated card is out of memory")
        self._storages.add(key)
        self.allocated += size
        self.reserved = max(self.reserved, self.allocated)
        weakref.finalize(storage, self._give_back, key, size)

    def _give_back(self, key, size):
        self._storages.discard(key)
        self.allocated -= size


CARDS = [Card() for _ in range(int(os.environ.get("SIMULATED_CARDS", "1")))]


def card_of(device=None):
    index = device if isinstance(device, int) else torch.device(device or "cuda").index or 0
    if index >= len(CARDS):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return CARDS[index]


class CardTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, plain, device=None, requires_grad=False):
        if device is None:  # accelerate rebuilds a parameter by calling its type
            return torch.nn.Parameter(plain, requires_grad)
        layout = plain.shape, plain.stride(), plain.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=plain.dtype, device=device)
        self.plain = plain
        card_of(device).take(plain.untyped_storage())
        return self

    def __init__(self, *args, **kwargs):
        pass

    def __repr__(self):
        return f"{self.plain!r} on {self.device}"

    def __deepcopy__(self, memo):
        return self.detach().clone()

    def __tensor_flatten__(self):
        return ["plain"], self.device

    @staticmethod
    def __tensor_unflatten__(parts, device, *shape):
        return CardTensor(parts["plain"], device)

    def tolist(self):
        return self.plain.tolist()

    def numpy(self, **options):
        raise TypeError(f"can't convert {self.device} device type tensor to numpy")

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        composite = "CompositeImplicitAutograd"
        is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), composite)
        run = operator.decompose if is_composite else partial(_execute, operator)
        return run(*args, **(kwargs or {}))


def _require_one_device(operator, args, leaves):
    family = operator.overloadpacket
    excused = args[1] if family in _TAKE_CPU_INDICES and args[0].is_cuda else []
    devices = {
        leaf.device
        for leaf in leaves
        if isinstance(leaf, torch.Tensor)
        and (leaf.is_cuda or (leaf.ndim and not any(leaf is index for index in excused)))
    }
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device: {operator}, {devices}")
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if family in _MATRIX_PRODUCTS | {aten.mv} and not args[0].is_floating_point():
        raise RuntimeError(f"{operator} is not implemented for integers on CUDA")


def _to_ten_bits(matrix):
    if matrix.dtype != torch.float32:
        return matrix
    mantissa, exponent = torch.frexp(matrix)
    return torch.ldexp((mantissa * 2048).round() / 2048, exponent)


def _execute(operator, *args, **kwargs):
    leaves = tree_leaves((args, kwargs))
    if operator.overloadpacket not in _TRANSFERS:
        _require_one_device(operator, args, leaves)
    inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    device = kwargs.get("device") or next(tensor.device for tensor in inputs if tensor.is_cuda)
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
        kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
    args, kwargs = tree_map_only(CardTensor, lambda tensor: tensor.plain, (args, kwargs))
    is_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    if is_tf32 and operator.overloadpacket in _MATRIX_PRODUCTS:
        args = (*args[:-2], *map(_to_ten_bits, args[-2:]))
    wrap = partial(_as_result, operator, inputs, device)
    try:
        return tree_map_only(torch.Tensor, wrap, operator(*args, **kwargs))
    finally:
        inputs.clear()  # pytree's closures would keep them alive, and the card's memory with them


def _as_result(operator, inputs, device, result):
    for given in inputs if operator._schema.is_mutable else []:
        if getattr(given, "plain", given) is result:
            if (given.shape, given.stride()) != (result.shape, result.stride()):
                given.data = CardTensor(result, given.device)  # an `out` argument was resized
            return given
    if device.type != "cuda":
        return result
    with torch.inference_mode(inputs[0].is_inference()) if operator.is_view else nullcontext():
        return CardTensor(result, device)


class _DeviceGuard(torch._C._acc.DeviceGuard):
    def type_(self):
        return torch._C._autograd.DeviceType.CUDA


def _install_device():
    """Torch takes a Python guard only for its spare device type, so it is moved to CUDA's slot."""
    guard, library = _DeviceGuard(), torch.library.Library("aten", "IMPL")
    torch._C._acc.register_python_privateuseone_device_guard(guard)
    c10 = ctypes.CDLL(Path(torch.__file__).parent / "lib" / "libc10.so")
    guards = (ctypes.c_void_p * 21).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    cuda, spare = 1, 20
    guards[cuda], guards[spare] = guards[spare], None
    for operator in _CREATORS:
        library.impl(operator, lambda *a, op=operator, **k: _execute(op, *a, **k), "CUDA")
    return guard, library


def _let_go():
    for card in CARDS:
        card.reserved = card.allocated


def _free_and_total(device=None):
    return card_of(device).capacity - card_of(device).reserved, card_of(device).capacity


def _answer_for_the_cards():
    facts = {"major": 9, "minor": 0, "name": "simulated", "multi_processor_count": 100}
    facts |= {"total_memory": CARDS[0].capacity, "memory_clock_rate": 1, "memory_bus_width": 1}
    constants = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": len(CARDS),
        "current_device": 0,
        "get_device_name": "simulated",
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(**facts),
    }
    ignored = "_lazy_init synchronize set_device get_rng_state set_rng_state manual_seed_all"
    for name, value in (constants | dict.fromkeys(ignored.split())).items():
        setattr(torch.cuda, name, lambda *args, _value=value, **kwargs: _value)
    torch.cuda.memory_allocated = lambda device=None: card_of(device).allocated
    torch.cuda.memory_reserved = lambda device=None: card_of(device).reserved
    torch.cuda.mem_get_info = torch.accelerator.get_memory_info = _free_and_total
    torch.cuda.empty_cache = torch.accelerator.empty_cache = _let_go
    torch.accelerator.current_accelerator = lambda *args, **kwargs: torch.device("cuda")
    torch.accelerator.current_device_index = torch.cuda.current_device
    torch.accelerator.is_available = torch.cuda.is_available
    torch.accelerator.device_count = torch.cuda.device_count


def _adapt_transformers():
    """A CPU build cannot read a bare number as a card, and the warm-up assumes a large one."""
    plan = modeling_utils._get_device_map

    def with_named_cards(*args, **kwargs):
        places = plan(*args, **kwargs).items()
        return {part: f"cuda:{on}" if isinstance(on, int) else on for part, on in places}

    modeling_utils._get_device_map = with_named_cards
    modeling_utils.caching_allocator_warmup = lambda *args, **kwargs: None


_KEPT_ALIVE = _install_device()
_answer_for_the_cards()
_adapt_transformers()
