"""The device, the dtype and the matrix kernel that suit this machine."""

import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from probegate.probes.errors import StudyError

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_ONEDNN_MIN_PRODUCTS = 4_000_000  # below this, its call overhead outweighs the gain


def choose_device(requested: str | None = None) -> torch.device:
    if requested is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(requested)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise StudyError(f"device {requested!r} cannot be used here: {error}") from error
    return device


def fitting_device(device: torch.device) -> torch.device:
    """Probes factorise in float64, which accelerators other than CUDA lack."""
    return device if device.type == "cuda" else torch.device("cpu")


def choose_dtype(device: torch.device) -> str:
    """bfloat16 where the hardware has instructions for it; emulated, it is very slow."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if native else "float32"


def describe(device: torch.device) -> dict[str, Any]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return {
        "device": str(device),
        "name": name,
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "system": platform.platform(),
    }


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
        product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
        return product
    return torch.nn.functional.linear(left, right, bias)


def batched_linear(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT` for [batch, m, k] and [batch, n, k]."""
    if not _suits_onednn(left[0], right[0]):
        return left @ right.mT
    products = [linear(a, b) for a, b in zip(left, right, strict=True)]
    return products[0][None] if len(products) == 1 else torch.stack(products)


class FastLinear(TorchFunctionMode):
    """While active, a model's linear layers go through `linear`."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is torch.nn.functional.linear and not kwargs:
            return linear(*args)
        return func(*args, **(kwargs or {}))
