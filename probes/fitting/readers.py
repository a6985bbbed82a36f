"""Whatever reads the label, be it a probe or its rival, and how two of them compare."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import combinations

import numpy as np

from probegate.probes.arrays import Floats
from probegate.probes.data.activations import View
from probegate.probes.fitting.positive_control import Recovery, measure_recovery
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.records import ControlEvidence
from probegate.probes.statistics.intervals import TAIL, Bootstrap, Interval
from probegate.probes.store.store import Store


@dataclass(frozen=True, eq=False)
class Reader:
    """Held-out scores [outputs, rows], and the views, such as layers, that they were chosen from.

    `recovery` runs the positive control. A reader with neither is taken at its word.
    """

    name: str
    scores: Floats
    recovery: Callable[[], Recovery] | None = None
    candidates: Sequence["Reader"] = ()

    @property
    def views(self) -> Sequence["Reader"]:
        return self.candidates or [self]


def view_reader(name: str, scores: Floats, setup: ProbeSetup, view: View, store: Store) -> Reader:
    """Its positive control runs only when a verdict comes to rest on it."""
    control = partial(store.measure, "positive controls", measure_recovery, setup, view)
    return Reader(name, scores, cache(control))


def best_reader(
    name: str, setup: ProbeSetup, views: Sequence[View], store: Store, owner: str = ""
) -> Reader:
    """The probe whose view and C are chosen, for each fold, without that fold."""
    sweep = store.measure_each("probes", setup.sweep, views)
    return reader_of(name, setup, views, sweep, store, owner)


def reader_of(
    name: str,
    setup: ProbeSetup,
    views: Sequence[View],
    sweep: Floats,
    store: Store,
    owner: str = "",
) -> Reader:
    each = [
        view_reader(f"{view.site}{owner}", setup.select(sweep, [index]).scores, setup, view, store)
        for index, view in enumerate(views)
    ]
    return Reader(name, setup.select(sweep).scores, candidates=each)


@dataclass(frozen=True)
class Control:
    """Whether a reader would have shown an effect large enough to overturn the verdict."""

    reader: Reader
    size: float
    found: bool

    def evidence(self) -> ControlEvidence:
        size = min(self.size, 1.0)
        read = self.reader.recovery().read_at(size) if self.reader.recovery else size
        return ControlEvidence(where=self.reader.name, planted=size, read=read, found=self.found)

    def __str__(self) -> str:
        if self.reader.recovery and self.reader.recovery().is_of_constant:
            return f"No effect can hide in {self.reader.name}, which is the same in every row."
        if self.size >= 1 and self.found:
            return "Only a score above 1 could overturn this."
        facts = self.evidence()
        outcome = "too high for one to hide there" if self.found else "so one could be hidden there"
        return (
            f"Positive control: an effect of {facts['planted']:.3f} planted in {facts['where']} "
            f"is read at {facts['read']:.3f}, {outcome}."
        )


@dataclass
class Contrast:
    """The label as a whole, or two of its classes, with the resamples that all readers share."""

    bootstrap: Bootstrap
    name: str = ""  # such as " for 'a' against 'b'"
    _draws: dict[Reader, Floats] = field(default_factory=dict)

    def draws(self, reader: Reader) -> Floats:
        if reader not in self._draws:
            self._draws[reader] = self.bootstrap.draws(reader.scores)
        return self._draws[reader]

    def score(self, reader: Reader, tail: float = TAIL) -> Interval:
        return self.chosen(reader, self.bootstrap.interval, tail)

    def chosen(
        self, reader: Reader, interval: Callable[[Floats, float], Interval], tail: float = TAIL
    ) -> Interval:
        """`interval(draws, tail)` of a reader whose layer may have been chosen.

        Choosing among many layers leaves the nested estimate unbiased but more variable than
        resampling shows, since one lucky layer wins in every fold. So the lower bound is also
        held to one that is valid for all layers at once.
        """
        nested, shared = interval(self.draws(reader), tail), 2 * tail / len(reader.views)
        if shared >= tail:
            return nested
        joint = max(interval(self.draws(view), shared).lower for view in reader.views)
        return replace(nested, lower=min(nested.lower, joint))

    def ceiling(self, view: Reader) -> Floats:
        """Draws of the effect that the view may hold, given how much of one its probe misses.

        A score below chance earns no credit: it is luck, or rows that train against each other.
        """
        draws = self.draws(view)
        if view.recovery is None:
            return draws
        return view.recovery().ceiling(draws + max(0.0, 0.5 - draws[0]))

    def control_below(self, reader: Reader, floor: float, tail: float) -> Control:
        """Of the view in which an effect as large as the floor could most easily hide."""

        def ceiling(view: Reader) -> float:
            interval = self.bootstrap.interval(self.draws(view), tail)
            upper = np.array(interval.upper + max(0.0, 0.5 - interval.estimate))
            return float(view.recovery().ceiling(upper) if view.recovery else upper)

        worst = max(reader.views, key=ceiling)
        return Control(worst, floor, ceiling(worst) < floor)


def contrasts_of(setup: ProbeSetup, resamples: int, store: Store) -> list[Contrast]:
    """What must each hold: the label, or with several classes every pair of them."""
    names = setup.sample.classes
    resampled = partial(
        Bootstrap, setup.sample, setup.scored_folds, resamples, setup.seed, store=store
    )
    if len(setup.sample.targets) == 1:
        return [Contrast(resampled())]
    return [
        Contrast(resampled((a, b)), f" for {names[a]!r} against {names[b]!r}")
        for a, b in combinations(range(len(names)), 2)
    ]
