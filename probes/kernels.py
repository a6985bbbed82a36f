"""Matrix products, by the quickest kernel that this machine has for them."""

from __future__ import annotations

import platform
from collections.abc import Callable
from functools import cache, partial

from probegate.probes.deferred import Tensor, nn, torch
from probegate.probes.memory import free_memory

_ONEDNN_MIN_PRODUCTS = 4_000_000  # below this, its call overhead outweighs the gain
_LAPACK_SIZE = 32
_LEAST_PACKED, _FEW_ROWS, _USES_BEFORE_PACKING = 100_000, 256, 8
_SPARE_BYTES = 8_000_000_000  # for batches, and for weights that are mapped from their file


@cache
def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        _has_onednn()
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


class PackedWeights:
    """Copies of a model's weights in oneDNN's own layout, which it otherwise makes in every call.

    That is half the time of a product with few rows. A weight is packed once it has met a few such
    products, and only while memory is ample. The model itself stays as it is.
    """

    def __init__(self) -> None:
        from torch.utils.weak import WeakIdKeyDictionary

        self._known = WeakIdKeyDictionary()  # a weight's copy, or how often it was used

    def linear(self, left: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        packed = self._copy_of(weight, left)
        return linear(left, weight, bias) if packed is None else _onednn(left, packed, bias)

    def _copy_of(self, weight: Tensor, left: Tensor) -> Tensor | None:
        is_plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == left.dtype
        if not (is_plain and weight.numel() >= _LEAST_PACKED and _can_pack(weight.dtype)):
            return None
        if isinstance(known := self._known.get(weight, 0), torch.Tensor):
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
    return _has_onednn() and (is_native or dtype == torch.float32)
