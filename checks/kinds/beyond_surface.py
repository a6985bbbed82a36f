"""`beyond_surface`: the probe knows more than can be told without the model."""

from typing import ClassVar, Literal

from probegate.checks.common import probe_checks
from probegate.checks.rivals import beat_every_rival
from probegate.probes.data.sample import Sample
from probegate.probes.fitting.readers import Contrast, Reader
from probegate.probes.study.claims import Check, Gain, ProbeClaim
from probegate.probes.study.schema import Study
from probegate.probes.study.sentences import reading
from probegate.probes.verdicts import Finding


class BeyondSurface(ProbeClaim):
    kind: Literal["beyond_surface"]
    margin: Gain = 0.02
    tunes_baselines: ClassVar[bool] = True

    def checks(self, study: Study) -> list[Check]:
        return [*probe_checks(study), test_surface_baselines]

    def sentence(self, study: Study, probe: str) -> str:
        return (
            f"{reading(study, self, probe)}, and beats by {self.margin:g} every baseline made from "
            "the text, sources and covariates that the study names"
        )


def test_surface_baselines(
    claim: BeyondSurface,
    sample: Sample,
    reader: Reader,
    contrasts: list[Contrast],
    surface: list[Reader],
) -> Finding:
    """Word n-grams, character n-grams, single cues such as a word or letter case, length, source
    and each covariate, alone and together, are tuned on the probe's own folds. The paired 95%
    interval of the probe's gain over each lies above the margin. The check fails if one lies below
    it, allowing for their number. Either way, the side that reads less is credited with what it
    misses of a planted effect."""
    if not surface:
        advice = "Name the text column, or covariates, in each [[data]] table."
        return Finding("inconclusive", "There is no baseline to compare with.", advice=advice)
    advice = "The label shows without the model. Use prompts that look alike across the classes."
    return beat_every_rival(sample, reader, contrasts, surface, claim.margin, advice)
