"""`localized`: a few coordinates carry the signal."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from probegate.checks.common import probe_checks
from probegate.checks.comparisons import Rival, beat_rivals
from probegate.fixtures.scope import fixture
from probegate.probes.data.activations import ActivationSource
from probegate.probes.errors import StudyError
from probegate.probes.fitting.capacity import Capacity
from probegate.probes.fitting.concentration import Concentration
from probegate.probes.fitting.readers import Contrast, Reader
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.records import Controlled
from probegate.probes.study.claims import Check, Gain, ProbeClaim
from probegate.probes.study.schema import Study
from probegate.probes.study.sentences import reading
from probegate.probes.verdicts import Finding, Verdict


class Localized(ProbeClaim):
    kind: Literal["localized"]
    probe: Literal["top_k"] = "top_k"
    margin: Gain = 0.1
    share: float = Field(default=0.7, gt=0, le=1)
    validated: ClassVar[tuple[str, ...]] = ("top_k",)

    @model_validator(mode="after")
    def _reads_one_vector(self) -> Self:
        if self.site_at(0).pool:
            raise ValueError("its rivals read one vector for each row: use mean in place of each")
        return self

    def checks(self, study: Study) -> list[Check]:
        return [*probe_checks(study), test_localization]

    def sentence(self, study: Study, probe: str) -> str:
        return (
            f"{reading(study, self, probe)}, beats random and rotated coordinates (the former by "
            f"{self.margin:g}), and keeps {100 * self.share:g}% of a full probe's score above "
            "chance"
        )


@fixture
def top_k(claim: Localized, activation_source: ActivationSource) -> int:
    """How many coordinates are claimed to carry the signal."""
    if claim.k >= activation_source.width:
        raise StudyError(f"k must be less than the width, {activation_source.width}")
    return claim.k


class LocalizationEvidence(Controlled):
    k: int
    top_k_auroc: float
    random_k_auroc: float
    gap: float
    gap_interval: list[float]
    margin: float
    full_auroc: float
    surplus: float
    surplus_interval: list[float]


def test_localization(
    claim: Localized,
    setup: ProbeSetup,
    reader: Reader,
    full_probe: Reader,
    contrasts: list[Contrast],
    capacity: Callable[[Sequence[int]], Capacity],
    concentration: Callable[[int], Concentration],
) -> Finding:
    """The top K coordinates, chosen in-fold, beat 50 random sets of K by the margin, and keep 70%
    (`share`) of a full probe's AUROC above chance, by paired 95% intervals. They also hold more of
    the class difference than the top K do after random rotations, at twice the odds and p ≤ 0.01.
    The check fails if one of the intervals lies on the wrong side."""
    sets = capacity([claim.k]).random[0]
    spread = setup.auroc(sets).std(ddof=1) / np.sqrt(len(sets))  # from drawing only 50
    rivals = [
        Rival(Reader("random sets", sets), claim.margin, other_error=float(spread)),
        Rival(full_probe, share=claim.share),
    ]
    contest, rotation = beat_rivals(reader, contrasts, rivals), concentration(claim.k)
    decision, (gap, surplus), (random, full) = contest.decision, contest.leads, contest.scores
    evidence: LocalizationEvidence = {
        "k": claim.k,
        "top_k_auroc": contest.own_score,
        "random_k_auroc": random,
        "gap": gap.estimate,
        "gap_interval": gap.bounds,
        "margin": claim.margin,
        "full_auroc": full,
        "surplus": surplus.estimate,
        "surplus_interval": surplus.bounds,
    }
    reason = (
        f"The top {claim.k} coordinates score {contest.own_score:.3f}{decision.contrast.name} and "
        f"random ones {random:.3f}: a gap of {gap}, where over {claim.margin:g} is claimed. All "
        f"coordinates score {full:.3f}: a surplus of {surplus} over {claim.share:.0%} of that. "
        f"{rotation}"
    )
    advice = "One by one, no few coordinates stand out enough. Claim that it is decodable instead."
    if not rotation.stands_out and decision.verdict is not Verdict.FAIL:
        decision = replace(decision, verdict=Verdict.INCONCLUSIVE, advice=advice)
    found = decision.finding(setup.sample, reason, evidence, advice)
    return replace(found, evidence={**found.evidence, **rotation.evidence()})
