"""`saturates`: the probe is as good by some depth as it is anywhere."""

from typing import Literal, Self

from pydantic import Field, model_validator

from probegate.checks.common import probe_checks
from probegate.checks.comparisons import Rival, beat_rivals
from probegate.probes.arrays import Floats
from probegate.probes.data.activations import ActivationSource
from probegate.probes.errors import StudyError
from probegate.probes.fitting.readers import Contrast, Reader
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.records import Controlled, Numbers
from probegate.probes.study.claims import Check, Layer, ProbeClaim
from probegate.probes.study.schema import Study
from probegate.probes.study.sentences import reading
from probegate.probes.study.sites import Site
from probegate.probes.verdicts import Finding


class Saturates(ProbeClaim):
    kind: Literal["saturates"]
    by_layer: Layer | None = None
    by_depth: float | None = Field(default=None, ge=0, lt=1)
    share: float = Field(default=0.95, gt=0, le=1)

    @model_validator(mode="after")
    def _has_one_depth(self) -> Self:
        if (self.by_layer is None) == (self.by_depth is None):
            raise ValueError("give either by_layer or by_depth")
        return self

    def last_early_layer(self, available: list[int]) -> int:
        if self.by_layer is not None:
            return self.by_layer
        return int((self.by_depth or 0) * available[-1] + 1e-9)

    def probed_layers(self, available: list[int]) -> list[int]:
        """`layers` can narrow the early layers, but never hide a deeper one."""
        last = self.last_early_layer(available)
        early = [layer for layer in super().probed_layers(available) if layer <= last]
        deeper = [layer for layer in available if layer > last]
        if not early or not deeper:
            raise StudyError(
                f"it needs a layer up to {last} and a deeper one to compare, but the layers run "
                f"from {(early + deeper)[0]} to {available[-1]}"
            )
        return early + deeper

    def checks(self, study: Study) -> list[Check]:
        return [*probe_checks(study), test_saturation]

    def sentence(self, study: Study, probe: str) -> str:
        depth = f"layer {self.by_layer}"
        if self.by_depth is not None:
            depth = f"{self.by_depth:.0%} of the depth"
        return (
            f"{reading(study, self, probe, names_layers=False)}, and by {depth} has "
            f"{100 * self.share:g}% of every deeper layer's score above chance"
        )


class SaturationEvidence(Controlled):
    by_layer: int
    share: float
    early_auroc: float
    deeper_layers: list[int]
    deeper_auroc: Numbers
    surplus: Numbers
    surplus_interval: list[list[float]]


def test_saturation(
    claim: Saturates,
    activation_source: ActivationSource,
    sites: list[Site],
    setup: ProbeSetup,
    sweep: Floats,
    reader: Reader,
    contrasts: list[Contrast],
) -> Finding:
    """The best probe up to the claimed depth keeps 95% (`share`) of every deeper layer's AUROC
    above chance: each paired 95% interval lies above zero. The check fails if one lies below
    zero, after allowing for the number of deeper layers. Either way, the side that reads less is
    credited with what its probe misses of a planted effect."""
    share, last = claim.share, claim.last_early_layer(activation_source.layers)
    deeper = [site.layer for site in sites if site.layer > last]
    n_early, layers = len(sites) - len(deeper), reader.views
    early = Reader("early layers", setup.select(sweep[:n_early]).scores, None, layers[:n_early])
    contest = beat_rivals(early, contrasts, [Rival(deep, share=share) for deep in layers[n_early:]])
    decision, closest = contest.decision, contest.closest
    evidence: SaturationEvidence = {
        "by_layer": last,
        "share": share,
        "early_auroc": contest.own_score,
        "deeper_layers": deeper,
        "deeper_auroc": contest.scores,
        "surplus": [interval.estimate for interval in contest.leads],
        "surplus_interval": [interval.bounds for interval in contest.leads],
    }
    reason = (
        f"{setup.sample.metric}{decision.contrast.name} is {contest.own_score:.3f} by layer "
        f"{last} and {contest.scores[closest]:.3f} at layer {deeper[closest]}: a surplus of "
        f"{decision.interval} over {share:.0%} of the latter."
    )
    advice = 'A deeper layer reads more. Record the claim as refuted with expect = "fail".'
    return decision.finding(setup.sample, reason, evidence, advice)
