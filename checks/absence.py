"""What `steers` and `causal` need before they may say that a direction has no effect."""

from dataclasses import replace

from probegate.probes.arrays import Floats
from probegate.probes.records import Controlled
from probegate.probes.steering.setup import SteeringSetup
from probegate.probes.study.claims import SteeringClaim
from probegate.probes.verdicts import Finding


def no_effect(
    claim: SteeringClaim, setup: SteeringSetup, direction: Floats, failure: Finding
) -> Finding:
    """A fitted direction that does not read the label is noise, and refutes nothing."""
    if claim.has_given_direction:
        return failure
    auroc = setup.auroc_of(direction, claim.resamples)
    found, where = auroc.lower > 0.5, f"layer {claim.layer}"
    control = Controlled(positive_control={"where": where, "read": auroc.estimate, "found": found})
    note = f" Positive control: on held-out rows the direction has an AUROC of {auroc}."
    failure = replace(
        failure, reason=failure.reason + note, evidence={**failure.evidence, **control}
    )
    advice = (
        "The fitted direction may be noise, so its lack of effect says nothing about the concept. "
        'Add examples, or try direction = "probe" or another layer.'
    )
    return failure if found else replace(failure, verdict="inconclusive", advice=advice)
