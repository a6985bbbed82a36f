from probegate.checks.rivals import beat_every_rival
from probegate.fixtures.case import ProbeCase
from probegate.probes.study.claims import BeyondSurface
from probegate.probes.verdicts import Finding


def test_surface_baselines(case: ProbeCase[BeyondSurface]) -> Finding:
    """Word n-grams, character n-grams, single cues such as a word or letter case, length, source
    and each covariate, alone and together, are tuned on the probe's own folds. The paired 95%
    interval of the probe's gain over each lies above the margin. The check fails if one lies below
    it, allowing for their number. Either way, the side that reads less is credited with what it
    misses of a planted effect."""
    if not case.surface:
        advice = "Name the text column, or covariates, in each [[data]] table."
        return Finding("inconclusive", "There is no baseline to compare with.", advice=advice)
    advice = "The label shows without the model. Use prompts that look alike across the classes."
    return beat_every_rival(case, case.surface, case.claim.margin, advice)
