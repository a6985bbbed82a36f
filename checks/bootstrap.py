from probegate.checks.comparisons import clear_floor
from probegate.fixtures.case import ProbeCase
from probegate.probes.study.claims import ProbeClaim
from probegate.probes.verdicts import Finding


def test_bootstrap(case: ProbeCase[ProbeClaim]) -> Finding:
    """The 95% interval of the held-out AUROC, from resampling whole groups, lies above min_auroc,
    for every pair of classes. The check fails if it lies below, and at every layer also below what
    the probe reads of an effect of that size that is planted in these activations."""
    floor, decision = case.floor, clear_floor(case)
    interval = decision.interval
    evidence: dict[str, object] = {
        "auroc": interval.estimate,
        "interval": interval.bounds,
        "min_auroc": floor,
        "resamples": case.claim.resamples,
        "effective_units": decision.contrast.bootstrap.units,
    }
    relation = {"pass": "is above", "fail": "is below", "inconclusive": "straddles"}
    reason = (
        f"{case.metric} {interval}{decision.contrast.name} "
        f"{relation[interval.against(floor)]} {floor:g}."
    )
    advice = 'Drop the claim, or record a decodable claim as refuted with expect = "fail".'
    return decision.finding(case, reason, evidence, advice)
