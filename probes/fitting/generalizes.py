"""Leave a source out: a probe is chosen and fitted without it, then scored on it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from probegate.probes.arrays import Bools, Ints
from probegate.probes.data.activations import View
from probegate.probes.data.sample import Sample
from probegate.probes.data.splits import MAX_FOLDS, MIN_FOLDS, UNSCORED, Split
from probegate.probes.errors import TooLittleData
from probegate.probes.fitting.readers import Reader, best_reader, view_reader
from probegate.probes.fitting.sweep import ProbeSetup, scored_by
from probegate.probes.store.store import Store
from probegate.probes.study.sites import Site

_LEAST_UNITS = 10
_MOST_PARTNERS = 4


@dataclass(frozen=True)
class HeldOut:
    """One source, with the whole sources that it is ranked against if it lacks a class."""

    source: str
    partners: list[str]
    rows: int
    borrowed_rows: int
    shared_rows: int  # of the training sources, whose items the held ones have too
    setup: ProbeSetup
    site: Site  # that the training sources chose
    reader: Reader  # there
    views: Sequence[View]
    read: Callable[[View], Reader]


def hold_out_each(
    names: Sequence[str],
    train: Sequence[str] | None,
    source_of_row: np.ndarray,
    originals: Ints,
    setup: ProbeSetup,
    views: Sequence[View],
    store: Store,
) -> list[HeldOut]:
    """Without `train`, all the sources that are not held out train."""
    sources, groups = source_of_row[setup.sample.rows], setup.sample.groups
    for name in np.setdiff1d(source_of_row, sources).tolist():
        raise TooLittleData(
            f"Every row of source {name!r} is ambiguous or repeats another source's, so it can "
            "neither train nor be tested."
        )

    def hold_out(name: str, partners: list[str]) -> HeldOut:
        own, lent = sources == name, np.isin(sources, partners)
        training, rows = np.isin(sources, train) if train else ~(own | lent), int(own.sum())
        # A partner lends only the classes that the source lacks, or its own would be scored too.
        lacking = np.flatnonzero(_units(setup.sample, own) < _LEAST_UNITS)
        held = own | (lent & np.isin(setup.sample.class_of_row, lacking))
        without = _leave_out(setup, held, training, name)
        chosen, setting = _choice(setup, training, views, store)
        without = without.with_C(setting)
        read = partial(_carried_reader, without, store)
        counts = rows, int(held.sum()) - rows, int(np.isin(groups[training], groups[held]).sum())
        return HeldOut(name, partners, *counts, without, chosen.site, read(chosen), views, read)

    context = setup.sample, sources, originals, train or ()
    return [hold_out(name, each) for name in names for each in _partners_for(name, *context)]


def transfer_matrix(
    names: Sequence[str],
    sources: np.ndarray,
    setup: ProbeSetup,
    views: Sequence[View],
    store: Store,
) -> list[list[float | None]]:
    """[i][j] is the score on source j of a probe chosen and fitted on source i alone.

    The diagonal is cross-validated. A source that lacks a class gives None.
    """

    def score(fitted_on: str, scored_on: str) -> float | None:
        training, held = sources == fitted_on, sources == scored_on
        with suppress(TooLittleData):
            if fitted_on == scored_on:
                within, own = _within(setup, training, views)
                return float(within.auroc(best_reader("", within, own, store).scores))
            without = _leave_out(setup, held, training, scored_on)
            view, setting = _choice(setup, training, views, store)
            return float(
                without.auroc(_carried_reader(without.with_C(setting), store, view).scores)
            )
        return None

    return [[score(first, second) for second in names] for first in names]


def _within(setup: ProbeSetup, rows: Bools, views: Sequence[View]) -> tuple[ProbeSetup, list[View]]:
    within = setup.within(np.flatnonzero(rows))
    return within, [replace(view, rows=within.sample.rows) for view in views]


def _choice(
    setup: ProbeSetup, rows: Bools, views: Sequence[View], store: Store
) -> tuple[View, int]:
    """The view and the value of C that do best within these rows."""
    within, own = _within(setup, rows, views)
    merit = store.measure_each("sources", within.aurocs, own)[..., 0]
    best, setting = np.unravel_index(merit.round(9).argmax(), merit.shape)
    return views[int(best)], int(setting)


def _carried_reader(setup: ProbeSetup, store: Store, view: View) -> Reader:
    (sweep,) = store.measure_each("transfer", setup.sweep, [view])
    return view_reader(str(view.site), scored_by(sweep[0], setup.split.outer), setup, view, store)


def _units(sample: Sample, rows: Bools) -> np.ndarray:
    """How many groups among these rows hold each class."""
    pairs = np.unique([sample.class_of_row[rows], sample.groups[rows]], axis=1)
    return np.bincount(pairs[0], minlength=len(sample.classes))[: len(sample.classes)]


def _partners_for(
    name: str, sample: Sample, sources: np.ndarray, originals: Ints, train: Sequence[str]
) -> list[list[str]]:
    """The sets of other sources that can be held out together with this one.

    A source that all but lacks a class is ranked against whole sources that have it. Against rows
    of a file that it was trained on, a probe could win by recognising that file. Rows with one
    number in `originals` are copies.
    """
    own = sources == name
    if (copies := np.isin(originals[own], originals[~own])).mean() > 0.5:
        raise TooLittleData(
            f"{copies.sum()} of the {own.sum()} rows of source {name!r} are copies of rows in "
            "other sources, so it is no unseen source. Use sources that differ."
        )

    units = partial(_units, sample)
    names = sorted(set(sources.tolist()) - {name, *train})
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

    if partners := list(islice(complete([], names), _MOST_PARTNERS)):
        return partners
    raise TooLittleData(
        f"Source {name!r} has fewer than 10 independent examples of a class, and no whole source "
        "of that class can be spared from training to rank it against. A probe could pass by "
        "recognising its training files. Add a second source of each class, or one that has both."
    )


def _leave_out(setup: ProbeSetup, held: Bools, training: Bools, name: str) -> ProbeSetup:
    split = _split_without(setup.sample, held, training, setup.seed)
    for rows, where in [(held, "in"), *((rows, "without") for rows in split.trainings)]:
        try:
            if not rows.any():
                raise TooLittleData("All other rows belong to the same groups as its own.")
            setup.sample.subset(np.flatnonzero(rows)).require_units()
        except TooLittleData as error:
            raise TooLittleData(f"Too little data {where} source {name!r}. {error}") from None
    return replace(setup, sample=replace(setup.sample, regions=None), split=split)


def _split_without(sample: Sample, held: Bools, training: Bools, seed: int) -> Split:
    """No held row ever trains.

    Where other sources share items with the held ones, as a statement's negation does, the items
    are dealt into folds. Each fold is scored by a probe that saw the other folds' items only.
    """
    is_shared = np.isin(sample.groups[training], sample.groups[held]).any()
    count = MAX_FOLDS if is_shared else 1
    outer = np.full(len(held), UNSCORED)
    outer[held] = sample.subset(np.flatnonzero(held)).deal([1 / count] * count, seed)
    trainings = [~np.isin(sample.groups, sample.groups[outer == fold]) for fold in range(count)]
    return Split(
        scheme="leave one source out",
        folds=np.where(held, outer, count),
        trainings=np.array(trainings) & training,
        tested_folds=range(count),
        outer=outer,
        inner=np.empty((0, len(held)), dtype=np.int64),
    )
