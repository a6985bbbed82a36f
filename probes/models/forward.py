"""Forward passes over a batch whose rows share a prefix that is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from probegate.probes.deferred import Tensor, torch
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.startup import imported_on_use

if TYPE_CHECKING:
    from probegate.probes.models import fast_kernels, kv_cache
else:  # they extend classes of torch and transformers
    fast_kernels = imported_on_use("probegate.probes.models.fast_kernels")
    kv_cache = imported_on_use("probegate.probes.models.kv_cache")

Tokens = Sequence[int]
_MAX_ROOM = 32  # tokens of cache reserved at a time


@dataclass
class Batch:
    """Rows part-way through a model. Padding is on the left of each fed block, and is masked."""

    anatomy: Anatomy
    cache: Any
    mask: Tensor  # [rows, tokens so far]
    ids: Tensor  # likewise, on the CPU
    passes: int = 0

    def feed(self, tokens: Sequence[Tokens], logits: int = 0) -> Tensor:
        """Runs the tokens. Returns the model's raw logits for the last `logits` of them.

        Where a cache would be wrong, all the earlier tokens run again, and hooks see those too.
        """
        width = max(map(len, tokens))
        # The mask comes from lengths alone, so the padding's id does not matter.
        ids = torch.tensor([[0] * (width - len(row)) + list(row) for row in tokens])
        real = torch.arange(width) >= width - torch.tensor([len(row) for row in tokens])[:, None]
        before, anatomy = self.mask.shape[1], self.anatomy
        self.mask = torch.cat([self.mask, real.to(self.mask)], dim=1)
        self.ids, self.passes = torch.cat([self.ids, ids], dim=1), self.passes + 1
        if self.cache is None or 0 < before <= (anatomy.shape.switch or 0) < before + width:
            self.cache, ids = _new_cache(anatomy), self.ids
        inputs = {"input_ids": ids.to(self.mask.device), "use_cache": self.cache is not None}
        if self.cache is not None:
            inputs[anatomy.cache_keyword] = self.cache
        if "padding" in anatomy.shortcuts:
            positions = (self.mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            inputs |= {"attention_mask": self.mask, "position_ids": positions}
        with torch.inference_mode(), fast_kernels.FastKernels(anatomy.packed, self.ids):
            if logits:
                kept = anatomy.last_logits(logits, ids.shape[1])
                result: Tensor = anatomy.model(**inputs, logits_to_keep=kept).logits
                return result[:, -logits:]
            self.anatomy.decoder(**inputs)
            return torch.empty(len(tokens), 0, 0)

    def branch(self, rows: Sequence[int], room: int) -> "Batch":
        """Copies of the given rows, which take up to `room` more tokens after their next pass."""
        index = torch.tensor(rows, device=self.mask.device)
        with torch.inference_mode():
            cache = (
                None
                if self.cache is None
                else kv_cache.branch(self.cache, index, min(room, _MAX_ROOM))
            )
        return Batch(self.anatomy, cache, self.mask[index], self.ids[list(rows)])

    def up_to(self, counts: Sequence[int]) -> "Batch":
        """Each row as it was after so many tokens. The later ones become a gap."""
        is_kept = self.mask.cumsum(dim=1) <= self.mask.new_tensor(counts)[:, None]
        return replace(self, mask=self.mask * is_kept)

    def keep(self, rows: Sequence[int]) -> None:
        """Drops the other rows. The old cache is released layer by layer in the next pass."""
        kept = self.branch(rows, room=_MAX_ROOM)
        self.cache, self.mask, self.ids = kept.cache, kept.mask, kept.ids


def _new_cache(anatomy: Anatomy) -> Any:
    return kv_cache.empty_cache(anatomy.model.config) if "caching" in anatomy.shortcuts else None


def allows_gaps(anatomy: Anatomy, length: int) -> bool:
    """Whether masked tokens may lie between real ones, in rows of this length."""
    is_allowed = anatomy.allows("sharing", length) and anatomy.allows("padding", length)
    is_within = length < (anatomy.shape.window or length + 1)
    return is_allowed and is_within and kv_cache.allows_gaps(_new_cache(anatomy), length)


@dataclass
class Prefix:
    """The tokens that every row starts with."""

    anatomy: Anatomy
    ids: Tokens

    def _empty(self) -> Batch:
        mask = torch.ones(1, 0, dtype=torch.long, device=self.anatomy.device)
        return Batch(self.anatomy, _new_cache(self.anatomy), mask, mask.cpu())

    @cached_property
    def _computed(self) -> Batch:
        batch = self._empty()
        batch.feed([self.ids])
        return batch

    def state_bytes(self) -> int:
        """What the recurrent layers hold for one row. A model that has none is not run."""
        cache = self._empty().cache
        is_recurrent = cache is not None and not kv_cache.allows_gaps(cache, 1)
        return kv_cache.state_bytes(self._computed.cache) if is_recurrent else 0

    def usable_for(self, sequences: Sequence[Tokens], room: int) -> Tokens:
        """The prefix, or nothing if padding after it would corrupt this model's cache."""
        lengths = set(map(len, sequences))
        is_safe = len(lengths) == 1 or allows_gaps(self.anatomy, max(lengths) + room)
        return self.ids if is_safe and self.anatomy.allows("sharing", max(lengths) + room) else ()

    def start(self, sequences: Sequence[Tokens], room: int) -> tuple[Batch, list[Tokens]]:
        """A batch that has seen the prefix where it safely can, and the tokens left to feed."""
        shared = len(self.usable_for(sequences, room))
        batch = (self._computed if shared else self._empty()).branch([0] * len(sequences), room)
        return batch, [sequence[shared:] for sequence in sequences]
