from probegate.checks.accounting import accounted_for
from probegate.fixtures.steering_case import SteeringCase
from probegate.probes.study.claims import SteeringClaim
from probegate.probes.verdicts import Finding


def test_steering_audit(case: SteeringCase[SteeringClaim]) -> Finding:
    """α = 0 reproduces a plain forward pass within the dtype's measured noise. In every trial the
    hook fires the expected number of times, and three quarters of its change survives rounding.
    A large change reaches the logits, and sampled completions are those of plain hooked passes. No
    group both fits the direction and tests it. At most a quarter of the rows lack a label."""
    faults, evidence = case.audit
    if faults:
        advice = "Nothing can be concluded from these trials, least of all a lack of effect."
        return Finding("invalid", " ".join(faults), evidence, advice)
    reason = (
        f"The hook fired and its change survived rounding in all {evidence['trials']:,} trials; "
        f"at α = 0 the logits are off by {evidence['error_at_alpha_0']:.1e}."
    )
    return accounted_for(case.experiment, reason, evidence)
