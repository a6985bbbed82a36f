"""Branches a key-value cache, so that many rows can continue from work done once."""

import copy
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer


class _Branch(DynamicLayer):
    """Chosen rows of a full-attention layer, copied on first use into a buffer with room to grow.

    transformers' own layer copies everything at every token, which on a CPU costs a good part
    of what the token does. With no room asked for, the rows are not kept at all.
    """

    def __init__(self, parent: DynamicLayer, rows: Tensor, room: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._room = room
        self._length = parent.get_seq_length()
        self.is_initialized = self._length > 0
        self._buffers = parent.held() if isinstance(parent, _Branch) else _states(parent)
        # Under a device map, each layer's cache lies on that layer's card.
        self._rows: Tensor | None = rows.to(self._buffers[0].device) if self._buffers else rows

    def held(self) -> list[Tensor]:
        rows = slice(None) if self._rows is None else self._rows
        return [buffer[rows, :, : self._length] for buffer in self._buffers]

    def get_seq_length(self) -> int:
        return self._length

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        start, stop = self._length, self._length + key_states.shape[2]
        if self._rows is not None or stop > self._buffers[0].shape[2]:
            grown = [
                new.new_empty(*new.shape[:2], stop + self._room, new.shape[3])
                for new in (key_states, value_states)
            ]
            for target, old in zip(grown, self._buffers, strict=False):
                is_shared = self._rows is None or len(old) == 1
                target[:, :, :start] = (
                    old[:, :, :start] if is_shared else old[self._rows, :, :start]
                )
            self._buffers, self._rows = grown, None
        keys, values = (buffer[:, :, :stop] for buffer in self._buffers)
        keys[:, :, start:], values[:, :, start:] = key_states, value_states
        self._length, self.is_initialized = stop, True
        if self._room == 0:
            self._buffers = []
        return keys, values


def _states(layer: DynamicLayer) -> list[Tensor]:
    return [state for state in (layer.keys, layer.values) if state is not None]


def empty_cache(config: Any) -> DynamicCache:
    return DynamicCache(config=config)


def allows_gaps(cache: Any, length: int) -> bool:
    """Whether masked padding may lie between real tokens.

    A recurrent layer would run over the gap, and a sliding window would count it.
    """
    return all(
        _is_full_attention(layer)
        or (type(layer).__name__ == "DynamicSlidingWindowLayer" and length < layer.sliding_window)
        for layer in cache.layers
    )


def state_bytes(cache: Any) -> int:
    held = [vars(layer) for layer in cache.layers if not _is_full_attention(layer)]
    return sum(value.nbytes for value in tree_leaves(held) if isinstance(value, Tensor))


def branch(cache: Any, rows: Tensor, room: int) -> Any:
    """A cache of the given rows (repeats allowed), which leaves the original as it is.

    `room` is how many tokens to reserve after the next forward pass; 0 if no other follows.
    """
    branched = copy.copy(cache)
    branched.layers = []
    for layer in cache.layers:
        if _is_full_attention(layer):
            branched.layers.append(_Branch(layer, rows, room))
        else:  # recurrent state is updated in place, and cannot be rewound
            branched.layers.append(copy.deepcopy(layer))
            branched.layers[-1].reorder_cache(rows)
    return branched


def _is_full_attention(layer: object) -> bool:
    return type(layer) in (DynamicLayer, _Branch)
