"""Prompts computed up to where they are steered. Later trials, of any claim, start from them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from probegate.probes.arrays import Ints
from probegate.probes.models.batching import share_of_spare_memory
from probegate.probes.models.forward import Batch, Prefix, Tokens, allows_gaps
from probegate.probes.models.rendering import Encoded


@dataclass(frozen=True)
class _Computed:
    batch: Batch
    rows: dict[Tokens, int]  # by the tokens that each has seen
    reach: int  # how many more it was made to take

    def serves(self, heads: list[Tokens], reach: int) -> bool:
        length = self.batch.mask.shape[1] + reach
        is_safe = reach <= self.reach or allows_gaps(self.batch.anatomy, length)
        return is_safe and all(head in self.rows for head in heads)


@dataclass(frozen=True)
class Stem:
    """A group of prompts computed up to their earliest site, and the tokens that are left."""

    group: list[int]
    tails: list[Tokens]
    _batch: Batch
    _places: Ints  # in the batch, which may hold other prompts too

    def rows_of(self, prompts: Ints) -> Ints:
        row = {prompt: index for index, prompt in enumerate(self.group)}
        return np.array([row[prompt] for prompt in prompts.tolist()])

    def branch(self, prompts: Ints, room: int) -> tuple[Batch, list[Tokens]]:
        rows = self.rows_of(prompts)
        return self._batch.branch(self._places[rows].tolist(), room), [self.tails[i] for i in rows]


def stem_of(prefix: Prefix, prompts: Mapping[int, Encoded], room: int, least: int) -> Stem:
    """It leaves at least the `least` last tokens, and can take `room` more after them."""
    anatomy, sequences = prefix.anatomy, [prompt.ids for prompt in prompts.values()]
    left = max(least, *(len(prompt.ids) - prompt.start for prompt in prompts.values()))
    if not anatomy.allows("sharing", (longest := max(map(len, sequences))) + room):
        left = longest
    shared, reach = len(prefix.usable_for(sequences, room)), left + room
    heads: list[Tokens] = [ids[: max(shared, len(ids) - left)] for ids in sequences]
    kept: list[_Computed] = anatomy.stems
    if (found := next((each for each in kept if each.serves(heads, reach)), None)) is None:
        batch, _ = prefix.start(sequences, room)
        if is_new := any(rests := [head[shared:] for head in heads]):
            batch = batch.branch(range(len(heads)), room=1)
            batch.feed(rests)
        found = _Computed(batch, {head: row for row, head in enumerate(heads)}, reach)
        if is_new:
            _keep(kept, found)
    tails: list[Tokens] = [ids[len(head) :] for ids, head in zip(sequences, heads, strict=True)]
    return Stem(list(prompts), tails, found.batch, np.array([found.rows[head] for head in heads]))


def _keep(kept: list[_Computed], new: _Computed) -> None:
    """The oldest make room."""
    anatomy = new.batch.anatomy
    sizes = [share_of_spare_memory(anatomy, *each.batch.mask.shape) for each in [*kept, new]]
    if sizes[-1] <= 1:
        kept[:] = [each for at, each in enumerate([*kept, new]) if sum(sizes[at:]) <= 1]
