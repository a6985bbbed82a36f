"""`generalizes`: the probe works on each source when it never saw that source."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import model_validator

from probegate.checks.common import probe_checks
from probegate.checks.comparisons import Decision
from probegate.fixtures.scope import fixture
from probegate.probes.data.activations import View
from probegate.probes.data.dataset import Dataset
from probegate.probes.data.grouping import Grouping
from probegate.probes.data.sample import Sample
from probegate.probes.errors import StudyError
from probegate.probes.fitting.generalizes import HeldOut, hold_out_each, transfer_matrix
from probegate.probes.fitting.readers import Contrast, Control, contrasts_of
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.records import Chart, Controlled, Level, Numbers, Series
from probegate.probes.statistics.advice import more_data_advice
from probegate.probes.statistics.intervals import TAIL, weakest_link
from probegate.probes.store.store import Store
from probegate.probes.study.claims import Check, ProbeClaim, Sources
from probegate.probes.study.schema import Study
from probegate.probes.study.sentences import listed, reading
from probegate.probes.verdicts import Finding, Verdict


class Generalizes(ProbeClaim):
    kind: Literal["generalizes"]
    train: Sources | None = None  # default: all that are not being tested
    test: Sources | None = None  # default: each one that is not in `train`
    sources: Sources | None = None  # the same as `test`
    validated: ClassVar[tuple[str, ...]] = ("tested_sources",)

    @model_validator(mode="after")
    def _tests_what_it_does_not_train_on(self) -> Self:
        if self.test and self.sources:
            raise ValueError("test and sources mean the same: give one")
        for name in set(self.train or ()) & set(self.test or self.sources or ()):
            raise ValueError(f"source {name!r} cannot both train and test")
        return self

    def checks(self, study: Study) -> list[Check]:
        return [*probe_checks(study), test_held_out_sources]

    def sentence(self, study: Study, probe: str) -> str:
        named = self.test or self.sources
        which = listed(map(repr, named)) if named else f"each {'other ' * bool(self.train)}source"
        pooled = " of all sources together" * bool(named or self.train)
        when = "it is left out of training"
        if self.train:
            when = f"the probe is fitted on {listed(map(repr, self.train))} alone"
        return f"{reading(study, self, probe)}{pooled}, also on {which} when {when}"


@fixture
def tested_sources(claim: Generalizes, dataset: Dataset) -> Sequence[str]:
    """The names of the sources that are left out in turn."""
    names = sorted({example.source for example in dataset.examples})
    named = claim.test or claim.sources or ()
    if len(names) < 2:
        raise StudyError(f"it needs two or more [[data]] sources, but there is only {names}")
    dataset.rows_of([*named, *(claim.train or ())])  # raises for a wrong name
    if not (tested := named or [name for name in names if name not in (claim.train or ())]):
        raise StudyError("train names every source, which leaves none to test")
    return tested


@fixture
def held_out_sources(
    claim: Generalizes,
    tested_sources: Sequence[str],
    dataset: Dataset,
    grouped: tuple[Sample, Grouping],
    setup: ProbeSetup,
    views: list[View],
    store: Store,
) -> list[HeldOut]:
    """Each of those, with the probe that the other sources chose and fitted."""
    sources = np.array([example.source for example in dataset.examples])
    originals = grouped[1].copy_of[grouped[1].kept]
    return hold_out_each(tested_sources, claim.train, sources, originals, setup, views, store)


@fixture
def transfer(
    dataset: Dataset, setup: ProbeSetup, views: list[View], store: Store
) -> dict[str, list[float | None]]:
    """For each source in the study's order, what a probe fitted on it scores on each source."""
    sources = [example.source for example in dataset.examples]
    names = list(dict.fromkeys(sources))
    matrix = transfer_matrix(names, np.array(sources)[setup.sample.rows], setup, views, store)
    return dict(zip(names, matrix, strict=True))


class SourcesEvidence(Controlled):
    sources: list[str]
    matrix: list[list[float | None]]
    tested_sources: list[str]
    auroc: Numbers
    interval: list[list[float]]
    layer: list[int]
    rows: list[int]
    ranked_against: list[list[str]]
    rows_borrowed_from_other_sources: list[int]
    training_rows_with_shared_items: list[int]
    min_auroc: float


def test_held_out_sources(
    claim: Generalizes,
    sample: Sample,
    held_out_sources: list[HeldOut],
    transfer: dict[str, list[float | None]],
    store: Store,
    floor: float,
) -> Finding:
    """Each source in turn is left out of choosing and fitting the probe, and then scored; one that
    lacks a class is ranked against whole sources that are left out with it. Every 95% interval
    lies above min_auroc. The check fails if one lies below it, allowing for their number, and also
    below what the probe carries over of a planted effect of that size, and no other layer clearly
    passes there."""
    tests = [
        (held, c)
        for held in held_out_sources
        for c in contrasts_of(held.setup, claim.resamples, store)
    ]
    intervals = [contrast.score(held.reader) for held, contrast in tests]
    wide = [contrast.score(held.reader, TAIL / len(tests)) for held, contrast in tests]
    verdict, worst = weakest_link(intervals, wide, floor)
    held, contrast = tests[worst]
    what = f"independent examples of the rarer class in {held.source!r} (and others in proportion)"
    advice = more_data_advice(intervals[worst], floor, round(contrast.bootstrap.units[0]), what)
    decision = Decision(verdict, contrast, intervals[worst], floor, advice=advice)
    is_reversed = wide[worst].upper < 0.5
    if verdict is Verdict.FAIL and held.reader.recovery and not is_reversed:
        found = held.reader.recovery().ceiling(np.array(wide[worst].upper)) < floor
        decision = decision.subject_to(Control(held.reader, floor, bool(found)))
    if decision.verdict is Verdict.FAIL and (advice := _better_layer(held, contrast, floor)):
        decision = replace(decision, verdict=Verdict.INCONCLUSIVE, advice=advice)
    lowest_last = sorted(range(len(tests)), key=lambda i: (i == worst, -intervals[i].lower))
    by_source = {tests[i][0].source: (tests[i][0], intervals[i]) for i in lowest_last}
    rows = [by_source[name] for name in dict.fromkeys(each.source for each in held_out_sources)]
    evidence: SourcesEvidence = {
        "sources": list(transfer),
        "matrix": list(transfer.values()),
        "tested_sources": [each.source for each, _ in rows],
        "auroc": [interval.estimate for _, interval in rows],
        "interval": [interval.bounds for _, interval in rows],
        "layer": [each.site.layer for each, _ in rows],
        "rows": [each.rows for each, _ in rows],
        "ranked_against": [each.partners for each, _ in rows],
        "rows_borrowed_from_other_sources": [each.borrowed_rows for each, _ in rows],
        "training_rows_with_shared_items": [each.shared_rows for each, _ in rows],
        "min_auroc": floor,
    }
    against = f" against {' and '.join(map(repr, held.partners))}" if held.partners else ""
    reason = (
        f"{sample.metric}{contrast.name} is {intervals[worst]} on {held.source!r}{against}, the "
        f"worst unseen source; over {floor:g} is claimed."
    )
    reason += " That is the wrong way round, which no weakness of the probe explains." * is_reversed
    if held.shared_rows:
        reason += (
            f" {held.shared_rows} training rows share items with it, and are left out of the "
            "probe that scores their item."
        )
    advice = f"The probe learns something that does not hold in {held.source!r}: narrow the claim."
    chart = Chart(
        "The probe's score on each source that it never saw.",
        "score on the source when it is left out",
        "",
        [Series.of_estimates(evidence["auroc"], evidence["interval"])],
        [Level("claimed", floor, axis="x")],
        y_names=evidence["tested_sources"],
    )
    about, names = "A probe fitted on one source alone, scored on each.", evidence["sources"]
    heat = Chart(
        about, "scored on", "fitted on", [], x_names=names, y_names=names, grid=evidence["matrix"]
    )
    return decision.finding(sample, reason, evidence, advice, [chart, heat])


def _better_layer(held: HeldOut, contrast: Contrast, floor: float) -> str:
    """The layer that suits the training sources need not be the one that carries over."""
    tail = TAIL / len(held.views)
    scores = {view.site: contrast.score(held.read(view), tail) for view in held.views}
    best = max(scores, key=lambda site: scores[site].lower)
    if scores[best].lower <= floor:
        return ""
    return (
        f"The training sources chose {held.site}, but {best} carries over, at "
        f"{scores[best]}. Name that layer, and test it on a new source."
    )
