"""Matrix products and attention, by the quickest kernel that this machine has for them."""

import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_ONEDNN_MIN_PRODUCTS = 4_000_000  # below this, its call overhead outweighs the gain
_LAPACK_SIZE = 32
_ATTENTION_ELEMENTS = 1 << 19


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
    parts = []
    for part in (slice(start, start + rows) for start in range(0, len(query), rows)):
        operands = query[part].float(), key[part].float(), value[part].float()
        parts.append(attend(*operands, None if masks is None else masks[part], **options))
    return torch.cat(parts).to(query.dtype)


class FastKernels(TorchFunctionMode):
    """While active, a model's linear layers and attention take the quickest kernel there is."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is torch.nn.functional.linear and not kwargs:
            func = linear
        elif func is torch.nn.functional.scaled_dot_product_attention and len(args) == 3:
            func = _attention
        return func(*args, **(kwargs or {}))
