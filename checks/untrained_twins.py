from probegate.checks.rivals import beat_every_rival
from probegate.fixtures.rival_cases import LearnedCase
from probegate.probes.verdicts import Finding


def test_untrained_twins(case: LearnedCase) -> Finding:
    """The same probing is done on randomly initialised twins of the model. The paired 95% interval
    of the model's gain over each lies above the margin. The check fails if one lies below it,
    allowing for their number. Either way, the side that reads less is credited with what its
    probe misses of a planted effect."""
    advice = "Random weights expose the label as well, so the probe says nothing about training."
    return beat_every_rival(case, case.twins, case.claim.margin, advice)
