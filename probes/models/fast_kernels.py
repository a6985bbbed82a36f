"""Swaps a model's linear layers and attention for quicker kernels, while it runs."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from probegate.probes.kernels import PackedWeights

_ATTENTION_ELEMENTS = 1 << 19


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


class FastKernels(TorchFunctionMode):
    """While active, a model's linear layers and attention take the quickest kernel there is.

    Trials on one prompt often write the same tokens, and then are equal below the steered layer.
    For as long as rows with the same `ids` do have equal values, one of them stands for all.
    """

    def __init__(self, packed: PackedWeights, ids: Tensor) -> None:
        super().__init__()
        self._packed, self._ids, self._may_have_twins = packed, ids, True

    @cached_property
    def _twins(self) -> tuple[Tensor, Tensor]:
        """The first row of each kind, and each row's kind."""
        _, firsts, kinds = np.unique(
            self._ids.numpy(), return_index=True, return_inverse=True, axis=0
        )
        return torch.from_numpy(firsts), torch.from_numpy(kinds.ravel())

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._may_have_twins and input.is_cpu and input.shape[:-2] == self._ids.shape[:1]:
            firsts, kinds = self._twins
            self._may_have_twins = len(firsts) < len(kinds) and torch.equal(
                (distinct := input[firsts])[kinds], input
            )
            if self._may_have_twins:
                return self._packed.linear(distinct, weight, bias)[kinds]
        return self._packed.linear(input, weight, bias)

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
