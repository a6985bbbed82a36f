"""What `steers` and `causal` need before they may say that a direction has no effect."""

from typing import Any

from probegate.fixtures.steering_case import SteeringCase
from probegate.probes.study.claims import SteeringClaim
from probegate.probes.verdicts import Finding


def no_effect(
    case: SteeringCase[SteeringClaim], reason: str, evidence: dict[str, Any], advice: str
) -> Finding:
    if (auroc := case.direction_auroc) is None:
        return Finding("fail", reason, evidence, advice)
    found = auroc.lower > 0.5
    control = {"where": f"layer {case.claim.layer}", "read": auroc.estimate, "found": found}
    evidence = evidence | {"positive_control": control}
    reason += f" Positive control: on held-out rows the direction has an AUROC of {auroc}."
    if found:
        return Finding("fail", reason, evidence, advice)
    advice = (
        "The fitted direction may be noise, so its lack of effect says nothing about the concept. "
        'Add examples, or try direction = "probe" or another layer.'
    )
    return Finding("inconclusive", reason, evidence, advice)
