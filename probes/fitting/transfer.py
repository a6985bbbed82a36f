"""Leave a source out: a probe is chosen and fitted without it, then scored on it."""

from collections.abc import Iterator, Sequence

import numpy as np

from probegate.probes.arrays import Bools
from probegate.probes.data.sample import Sample
from probegate.probes.data.splits import MAX_FOLDS, MIN_FOLDS, UNSCORED, Split

_LEAST_UNITS = 10
_MOST_PARTNERS = 4


def partners_for(name: str, sample: Sample, sources: np.ndarray) -> list[list[str]]:
    """The sets of other sources that can be held out together with this one.

    A source that all but lacks a class is ranked against whole sources that have it. Against rows
    of a file that it was trained on, a probe could win by recognising that file.
    """

    def units(rows: Bools) -> np.ndarray:
        pairs = np.unique([sample.class_of_row[rows], sample.groups[rows]], axis=1)
        return np.bincount(pairs[0], minlength=len(sample.classes))[: len(sample.classes)]

    names = sorted(set(sources.tolist()) - {name})
    names = [other for other in names if other > name] + [other for other in names if other < name]

    def complete(held: list[str], others: Sequence[str]) -> Iterator[list[str]]:
        rows = np.isin(sources, [name, *held])
        lacking = units(rows) < _LEAST_UNITS
        if not lacking.any():
            yield held
            return
        for index, other in enumerate(others):
            helps = (units(sources == other)[lacking] >= _LEAST_UNITS).any()
            if helps and (units(~rows & (sources != other)) >= MIN_FOLDS).all():
                yield from complete([*held, other], others[index + 1 :])

    return [held for held, _ in zip(complete([], names), range(_MOST_PARTNERS), strict=False)]


def leave_out(sample: Sample, held: Bools, seed: int) -> Split:
    """No held row ever trains.

    Where other sources share items with the held ones, as a statement's negation does, the items
    are dealt into folds. Each fold is scored by a probe that saw the other folds' items only.
    """
    is_shared = np.isin(sample.groups[~held], sample.groups[held]).any()
    count = MAX_FOLDS if is_shared else 1
    outer = np.full(len(held), UNSCORED)
    outer[held] = sample.subset(np.flatnonzero(held)).deal([1 / count] * count, seed)
    trainings = [~np.isin(sample.groups, sample.groups[outer == fold]) for fold in range(count)]
    return Split(
        scheme="leave one source out",
        folds=np.where(held, outer, count),
        trainings=np.array(trainings) & ~held,
        tested_folds=range(count),
        outer=outer,
        inner=np.empty((0, len(held)), dtype=np.int64),
    )
