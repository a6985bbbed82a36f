"""`outperforms`: the claim's probe beats one that differs in a few keys."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from probegate.checks.capture_audit import test_capture_audit
from probegate.checks.common import probe_checks
from probegate.checks.comparisons import Rival, beat_rivals
from probegate.fixtures import probing, study
from probegate.fixtures.scope import Scope, fixture
from probegate.probes.data.dataset import Dataset
from probegate.probes.data.sample import Sample
from probegate.probes.errors import StudyError
from probegate.probes.fitting.outliers import clipped, has_outliers
from probegate.probes.fitting.readers import Contrast, Reader, best_reader
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.records import Chart, Controlled, Series
from probegate.probes.store.store import Store
from probegate.probes.study.claims import Check, Costs, Count, Gain, Layers, ProbeClaim
from probegate.probes.study.schema import Study
from probegate.probes.study.sentences import reading
from probegate.probes.study.sites import Component, Pool, Position, Section, Site
from probegate.probes.verdicts import Finding


class RivalKeys(Section):
    layers: Literal["all"] | Layers | None = None
    position: Position | None = None
    component: Component | None = None
    pool: Pool | None = None
    probe: str | None = None
    C: Costs | None = None
    k: Count | None = None
    variant: str | None = None


class Outperforms(ProbeClaim):
    kind: Literal["outperforms"]
    rival: RivalKeys
    margin: Gain = 0.02
    validated: ClassVar[tuple[str, ...]] = ("rival_scope",)

    @model_validator(mode="after")
    def _has_another_rival(self) -> Self:
        if not self.rival.variant and self.as_rival().model_dump() == self.model_dump():
            raise ValueError("the rival must differ from the claim in at least one key")
        if self.rival.pool and not self.as_rival().site_at(0).pool:
            raise ValueError('rival.pool needs a position such as { each = "answer" }')
        return self

    def as_rival(self) -> Self:
        """Another probe tries every value of C that the claim's own could, unless it names some."""
        changes = {
            key: value for key, value in self.rival if value is not None and key != "variant"
        }
        return self.model_copy(update={"C": self.C} | changes if "probe" in changes else changes)

    def other_variants(self) -> list[str]:
        return [] if self.rival.variant is None else [self.rival.variant]

    def sides(self) -> list[Self]:
        return [self, self.as_rival()]

    def checks(self, study: Study) -> list[Check]:
        return [*probe_checks(study), test_rival_capture, test_rival_probe]

    def sentence(self, study: Study, probe: str) -> str:
        keys = self.rival.model_dump(mode="json", exclude_none=True).items()
        changes = ", ".join(f"{key} = {json.dumps(v, ensure_ascii=False)}" for key, v in keys)
        return (
            f"{reading(study, self, probe)}, and beats by {self.margin:g} the same with {changes}"
        )


@fixture
def rival_scope(
    claim: Outperforms, dataset: Dataset, variant_scope: Callable[[str | None], Scope], scope: Scope
) -> Scope:
    """The fixtures of the rival: those of a claim with its keys, under its variant."""
    rival = Scope(
        [], variant_scope(claim.rival.variant or scope["loaded"].variant), claim=claim.as_rival()
    )
    if rival.get(study.dataset).examples != dataset.examples:
        raise StudyError("rival.variant: its seed samples other rows, but both sides need the same")
    try:
        rival.require("probe", "sites")
    except StudyError as error:
        raise StudyError(f"rival: {error}") from error
    return rival


@fixture
def rival_readers(
    claim: Outperforms, rival_scope: Scope, setup: ProbeSetup, store: Store
) -> list[Reader]:
    """The rival's best probe, on the claim's own rows, labels and folds; and without outliers."""
    source, keys = rival_scope.get(study.activation_source), claim.rival
    views = source.views(rival_scope.get(probing.sites), setup.sample.rows)
    setup = replace(setup, probe=rival_scope.get(probing.probe))
    found = best_reader("the rival", setup, views, store, " of the rival")
    if not (keys.variant or keys.layers or keys.position or keys.component):
        # On the same activations, that the rival's probe finds less is the very claim.
        return [replace(found, candidates=[replace(view, recovery=None) for view in found.views])]
    if not any(store.measure("probes", has_outliers, view) for view in views):
        return [found]
    name = "the rival with its outliers clipped"
    return [found, best_reader(name, setup, list(map(clipped, views)), store, f" of {name}")]


def test_rival_capture(rival_scope: Scope) -> Finding:
    """The rival's activations pass the same audit as the claim's own, so that it cannot lose
    through a faulty capture."""
    return rival_scope.call(test_capture_audit)


class RivalProbeEvidence(Controlled):
    auroc: float
    rival_auroc: float
    gain: float
    gain_interval: list[float]
    margin: float


def test_rival_probe(
    claim: Outperforms,
    sample: Sample,
    sites: list[Site],
    reader: Reader,
    rival_readers: list[Reader],
    rival_scope: Scope,
    contrasts: list[Contrast],
    overall: Contrast,
) -> Finding:
    """The rival is fitted and chosen as the claim's probe is, on the same rows and folds. The
    paired 95% interval of the probe's gain over it lies above the margin. The check fails if it
    lies below. Either way, the side that reads less is credited with what its probe misses of a
    planted effect. A rival with wild values must also be beaten once they are clipped."""
    contest = beat_rivals(reader, contrasts, [Rival(each, claim.margin) for each in rival_readers])
    decision, own, theirs = contest.decision, contest.own_score, contest.scores[contest.closest]
    rival_reader = rival_readers[contest.closest]
    gain = decision.interval
    evidence = RivalProbeEvidence(
        auroc=own,
        rival_auroc=theirs,
        gain=gain.estimate,
        gain_interval=gain.bounds,
        margin=claim.margin,
    )
    reason = (
        f"{sample.metric}{decision.contrast.name} is {own:.3f}, and {theirs:.3f} for "
        f"{rival_reader.name}: a gain of {gain}, where over {claim.margin:g} is claimed."
    )

    def curve(side: Reader, where: list[Site]) -> tuple[list[int], list[float]]:
        return [site.layer for site in where], [overall.draws(view)[0] for view in side.views]

    series = [
        Series("the claim's probe", *curve(reader, sites)),
        Series("the rival", *curve(rival_reader, rival_scope.get(probing.sites)), "s--", "second"),
    ]
    chart = Chart("Both sides' held-out scores at each layer.", "layer", "held-out score", series)
    advice = "The rival does about as well, or better: drop the claim."
    return decision.finding(sample, reason, evidence, advice, chart)
