"""Matrix products and attention, by the quickest kernel that this machine has for them."""

import platform
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from probegate.probes.memory import free_memory

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_ONEDNN_MIN_PRODUCTS = 4_000_000  # below this, its call overhead outweighs the gain
_LAPACK_SIZE = 32
_ATTENTION_ELEMENTS = 1 << 19
_LEAST_PACKED, _FEW_ROWS, _USES_BEFORE_PACKING = 100_000, 256, 8
_SPARE_BYTES = 8_000_000_000  # for batches, and for weights that are mapped from their file


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        _HAS_ONEDNN
        and left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and left.numel() * len(right) >= _ONEDNN_MIN_PRODUCTS
    )


def linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias`. Torch's default float32 kernel runs at half speed on AMD CPUs."""
    if _suits_onednn(left, right):
        return _onednn(left, right, bias)
    return torch.nn.functional.linear(left, right, bias)


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return product


def repeated_linear(right: Tensor, bias: Tensor) -> Callable[[Tensor], Tensor]:
    """`linear` for many left operands."""
    if right.is_cpu and _can_pack(right.dtype) and right.numel() >= _LEAST_PACKED:
        return partial(_onednn, right=_packed(right), bias=bias)
    return partial(linear, right=right, bias=bias)


def _packed(right: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(right.detach(), 64)
    return packed


def batched_linear(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT` for [batch, m, k] and [batch, n, k]."""
    if not _suits_onednn(left[0], right[0]):
        return left @ right.mT
    products = [linear(a, b) for a, b in zip(left, right, strict=True)]
    return products[0][None] if len(products) == 1 else torch.stack(products)


def inverse_factor(matrices: Tensor) -> Tensor:
    """The inverse of each matrix's Cholesky factor.

    By halves, since products are spread over the cores and LAPACK's small factorisations are not.
    """
    size = matrices.shape[2]
    if size <= _LAPACK_SIZE:
        identity = torch.eye(size, dtype=matrices.dtype, device=matrices.device)
        factor = torch.linalg.cholesky(matrices)
        inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
        return inverse
    half, result = size // 2, torch.zeros_like(matrices)
    result[:, :half, :half] = first = inverse_factor(matrices[:, :half, :half])
    below = batched_linear(matrices[:, half:, :half], first)
    second = inverse_factor(matrices[:, half:, half:] - batched_linear(below, below))
    result[:, half:, half:] = second
    result[:, half:, :half] = -batched_linear(second, batched_linear(first.mT, below))
    return result


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Tensor:
    """On short sequences a CPU is quicker in float32, a cacheful of rows at a time."""
    attend = torch.nn.functional.scaled_dot_product_attention
    rows = _ATTENTION_ELEMENTS // key[0].numel()
    is_masked_by_row = attn_mask is None or (attn_mask.dtype == torch.bool and attn_mask.ndim == 4)
    if not (query.is_cpu and query.dtype == torch.bfloat16 and rows and is_masked_by_row):
        return attend(query, key, value, attn_mask, **options)
    masks = None if attn_mask is None else attn_mask.expand(len(query), -1, -1, -1)
    # The buffers are reused, since fresh memory costs more than the copy.
    keys, values = (x.new_empty(x[:rows].shape, dtype=torch.float32) for x in (key, value))
    parts = []
    for part in (slice(start, start + rows) for start in range(0, len(query), rows)):
        count = len(key[part])
        copies = keys[:count].copy_(key[part]), values[:count].copy_(value[part])
        operands = query[part].float(), *copies
        parts.append(attend(*operands, None if masks is None else masks[part], **options))
    return torch.cat(parts).to(query.dtype)


class PackedWeights:
    """Copies of a model's weights in oneDNN's own layout, which it otherwise makes in every call.

    That is half the time of a product with few rows. A weight is packed once it has met a few such
    products, and only while memory is ample. The model itself stays as it is.
    """

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()  # a weight's copy, or how often it was used

    def of(self, weight: Tensor, left: Tensor) -> Tensor | None:
        is_plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == left.dtype
        if not (is_plain and weight.numel() >= _LEAST_PACKED and _can_pack(weight.dtype)):
            return None
        if isinstance(known := self._known.get(weight, 0), Tensor):
            return known
        self._known[weight] = known = known + (left.numel() <= _FEW_ROWS * left.shape[-1])
        if known == _USES_BEFORE_PACKING:
            self._known[weight] = known + 1
            if free_memory() > _SPARE_BYTES + weight.nbytes:
                self._known[weight] = _packed(weight)
        return None


@cache
def _can_pack(dtype: torch.dtype) -> bool:
    is_native = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return _HAS_ONEDNN and (is_native or dtype == torch.float32)


class FastKernels(TorchFunctionMode):
    """While active, a model's linear layers and attention take the quickest kernel there is.

    Trials on one prompt often write the same tokens, and then are equal below the steered layer.
    For as long as rows with the same `ids` do have equal values, one of them stands for all.
    """

    def __init__(self, packed: PackedWeights, ids: Tensor) -> None:
        super().__init__()
        _, firsts, kinds = np.unique(ids.numpy(), return_index=True, return_inverse=True, axis=0)
        self._packed, self._has_twins = packed, len(firsts) < len(ids)
        self._firsts, self._kinds = torch.from_numpy(firsts), torch.from_numpy(kinds.ravel())

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._has_twins and input.is_cpu and input.ndim == 3 and len(input) == len(self._kinds):
            distinct = input[self._firsts]
            self._has_twins = torch.equal(distinct[self._kinds], input)
            if self._has_twins:
                return self._product(distinct, weight, bias)[self._kinds]
        return self._product(input, weight, bias)

    def _product(self, left: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        packed = self._packed.of(weight, left)
        return linear(left, weight, bias) if packed is None else _onednn(left, packed, bias)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is torch.nn.functional.linear:
            func = self._linear
        elif func is torch.nn.functional.scaled_dot_product_attention and len(args) == 3:
            func = _attention
        return func(*args, **(kwargs or {}))
