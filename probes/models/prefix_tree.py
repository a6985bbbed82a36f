"""Runs prompts so that each stretch of tokens that several start with is computed once.

The longest of a set of prompts that start alike is a trunk, and is computed whole. The others
continue from its cache at the token where they leave it, and may be trunks in turn. That covers the
turns of a conversation, the sides of a pair, and sources that each have a few-shot prefix.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Generic, TypeVar

from probegate.probes.memory import backing_off
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.batching import plan_batches, shared_prefix
from probegate.probes.models.forward import Batch, Prefix, Tokens, allows_gaps
from probegate.probes.models.rendering import Encoded, common_length

T = TypeVar("T")
_LEAST_SHARED = 24  # fewer tokens do not pay for the smaller batches
_MOST_LEVELS = 3  # each holds a cache


@dataclass(frozen=True)
class _Limb:
    row: int
    shared: int  # tokens that it takes from its trunk
    limbs: list["_Limb"] = field(default_factory=list)

    def rows(self) -> list[int]:
        return [self.row, *(row for limb in self.limbs for row in limb.rows())]


def _limbs(heads: Sequence[Tokens], rows: list[int], shared: int, levels: int) -> list[_Limb]:
    """The rows are in the order of their heads, which all start with so many `shared` tokens."""
    runs = [rows[:1]]
    for before, row in pairwise(rows):
        if not levels or common_length(heads[before], heads[row]) < shared + _LEAST_SHARED:
            runs.append([])
        runs[-1].append(row)
    limbs = []
    for run in runs:
        trunk, by_fork = max(run, key=lambda row: len(heads[row])), defaultdict(list)
        for row in (row for row in run if row != trunk):
            by_fork[common_length(heads[row], heads[trunk])].append(row)
        forks = (_limbs(heads, own, fork, levels - 1) for fork, own in by_fork.items())
        limbs.append(_Limb(trunk, shared, [limb for fork in forks for limb in fork]))
    return limbs


class PrefixTree(Generic[T]):
    def __init__(
        self,
        anatomy: Anatomy,
        prompts: Sequence[Encoded],
        feed: Callable[[list[int], Batch, list[Tokens]], T],
    ) -> None:
        """`feed(rows, batch, tokens)` runs the tokens that are left, which hold the rows' sites."""
        self._anatomy, self._prompts, self._feed = anatomy, prompts, feed
        self._root = Prefix(anatomy, shared_prefix(prompts))

    def __iter__(self) -> Iterator[tuple[list[int], T]]:
        if not (heads := [prompt.ids[: prompt.start] for prompt in self._prompts]):
            return iter(())
        rows, levels = sorted(range(len(heads)), key=heads.__getitem__), _MOST_LEVELS
        levels *= allows_gaps(self._anatomy, _LEAST_SHARED)
        return self._grow(None, [(0, x) for x in _limbs(heads, rows, len(self._root.ids), levels)])

    def _grow(
        self, trunks: Batch | None, limbs: list[tuple[int, _Limb]]
    ) -> Iterator[tuple[list[int], T]]:
        """Each limb comes with its trunk's place in that batch."""
        anatomy, width = self._anatomy, trunks.mask.shape[1] if trunks else len(self._root.ids)
        lengths = {x.row: width + len(self._prompts[x.row].ids) - x.shared for _, x in limbs}
        longest = max(lengths.values())
        fits = longest <= (anatomy.shape.context_length or longest)
        if trunks and not (fits and allows_gaps(anatomy, longest)):
            rows, shared = [row for _, limb in limbs for row in limb.rows()], len(self._root.ids)
            yield from self._grow(None, [(0, _Limb(row, shared)) for row in rows])
            return
        for forks in (True, False):
            own = [each for each in limbs if bool(each[1].limbs) == forks]
            sizes = [lengths[limb.row] for _, limb in own]
            batches = plan_batches(anatomy, sizes, width, keeps_cache=forks)
            for chosen, (batch, result) in backing_off(batches, partial(self._run, trunks, own)):
                done = [own[index][1] for index in chosen]
                yield [limb.row for limb in done], result
                if forks:
                    later = [(at, limb) for at, trunk in enumerate(done) for limb in trunk.limbs]
                    yield from self._grow(batch, later)

    def _run(
        self, trunks: Batch | None, among: list[tuple[int, _Limb]], chosen: list[int]
    ) -> tuple[Batch, T]:
        places, limbs = zip(*(among[index] for index in chosen), strict=True)
        sequences, room = [self._prompts[limb.row].ids for limb in limbs], bool(limbs[0].limbs)
        if trunks is None:
            batch, rest = self._root.start(sequences, room)
        else:
            batch = trunks.branch(places, room).up_to([limb.shared for limb in limbs])
            rest = [ids[limb.shared :] for ids, limb in zip(sequences, limbs, strict=True)]
        return batch, self._feed([limb.row for limb in limbs], batch, rest)
