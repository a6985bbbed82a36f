"""Groups sequences into batches of nearly equal length, sized by tokens."""

from collections.abc import Iterator, Sequence

import numpy as np

from probegate.probes.deferred import torch
from probegate.probes.memory import total_memory
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.forward import Prefix
from probegate.probes.models.rendering import Encoded, common_length

_MAX_PADDING = 0.1
# What one more forward pass costs, in tokens: less padding than this is not worth a new batch.
_PASS_OVERHEAD_TOKENS = {"cpu": 48, "cuda": 2048}
_CPU_BATCH_TOKENS = 1536  # larger batches fall out of cache and run slower
_CPU_CACHE_BYTES, _CPU_CACHE_SHARE = (1.8e9, 4.5e9), 0.2  # of all the memory, within these bounds
_CACHES_AT_ONCE = 3


def shared_prefix(prompts: Sequence[Encoded]) -> tuple[int, ...]:
    """The tokens that all prompts start with, stopping short of every site."""
    if len(prompts) < 2:
        return ()
    heads = [prompt.ids[: prompt.start] for prompt in prompts]
    return min(heads)[: common_length(min(heads), max(heads))]  # these two differ the earliest


def plan_batches(
    anatomy: Anatomy,
    lengths: Sequence[int],
    shared: int,
    new_tokens: int = 0,
    traced: int = 0,
    reach: int = 0,
    keeps_cache: bool = False,
) -> Iterator[list[int]]:
    """Row numbers for each batch, longest first so that a lack of memory shows at once.

    Each row is computed from token `shared` on, and continues for `new_tokens`, or at most for
    `reach`. Of those, so many `traced` components are kept at every layer. Rows that do not
    continue hold one layer's cache at a time, unless the batch `keeps_cache` for others.
    """
    (computed_limit, cached_limit), state = _token_limits(anatomy, traced), _state_tokens(anatomy)
    overhead = _PASS_OVERHEAD_TOKENS.get(anatomy.device.type, 48) * (1 + new_tokens)
    held = _CACHES_AT_ONCE * (1 if keeps_cache else 1 / anatomy.shape.n_layers)
    batch: list[int] = []
    padding = 0
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        longest = lengths[batch[0]] if batch else lengths[row]
        n_rows = len(batch) + 1
        padding += longest - lengths[row]
        computed = n_rows * (longest - shared)
        is_full = (
            n_rows * (longest + new_tokens + state) > cached_limit
            if new_tokens
            else computed > computed_limit or n_rows * (state + held * longest) > cached_limit
        )
        is_full |= padding > 0 and not anatomy.allows("padding", longest + max(new_tokens, reach))
        if batch and (is_full or padding > max(overhead, _MAX_PADDING * computed)):
            yield batch
            batch, padding = [], 0
        batch.append(row)
    if batch:
        yield batch


def rows_per_batch(anatomy: Anatomy, length: int, computed: int) -> int:
    """How many rows of `length` tokens, `computed` of them in one pass, a batch may hold."""
    computed_limit, cached_limit = _token_limits(anatomy)
    return max(
        1, min(computed_limit // computed, cached_limit // (length + _state_tokens(anatomy)))
    )


def share_of_spare_memory(anatomy: Anatomy, rows: int, length: int) -> float:
    """What a cache of this size takes of the memory that may stay in use between batches."""
    return _CACHES_AT_ONCE * rows * (length + _state_tokens(anatomy)) / _token_limits(anatomy)[1]


def _state_tokens(anatomy: Anatomy) -> int:
    """A row's recurrent state, which does not grow with its length, as so many cached tokens."""
    if anatomy.state_bytes is None:
        anatomy.state_bytes = Prefix(anatomy, (0,)).state_bytes()
    return int(anatomy.state_bytes / _token_bytes(anatomy)[1])


def _token_bytes(anatomy: Anatomy) -> tuple[float, float]:
    """What one token takes while it is computed, and in the cache."""
    config = anatomy.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    kv_share = (getattr(config, "num_key_value_heads", None) or heads) / heads
    row_bytes = anatomy.shape.width * anatomy.model.dtype.itemsize
    working_bytes = 24 * row_bytes  # the widest intermediate results of one block
    return working_bytes, 2 * kv_share * anatomy.shape.n_layers * row_bytes + working_bytes / 2


def _token_limits(anatomy: Anatomy, traced: int = 0) -> tuple[int, int]:
    """How many tokens one pass may compute, and how many a batch may keep in its cache."""
    working_bytes, cached_bytes = _token_bytes(anatomy)
    shape = anatomy.shape
    cached_bytes += traced * shape.n_layers * shape.width * anatomy.model.dtype.itemsize
    if anatomy.device.type != "cuda":
        room = np.clip(_CPU_CACHE_SHARE * total_memory(), *_CPU_CACHE_BYTES)
        return _CPU_BATCH_TOKENS, int(room / cached_bytes)
    device = anatomy.device
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = (torch.cuda.mem_get_info(device)[0] + reusable) / 3
    return int(min(1 << 15, free / working_bytes)), int(free / cached_bytes)
