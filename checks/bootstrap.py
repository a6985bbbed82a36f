from probegate.fixtures.case import ProbeCase
from probegate.probes.study.claims import ProbeClaim
from probegate.probes.verdicts import Finding


def test_bootstrap(case: ProbeCase[ProbeClaim]) -> Finding:
    """The 95% interval of the held-out AUROC, from resampling whole groups, lies above min_auroc.
    The check fails if it lies below."""
    floor, interval = case.floor, case.chosen_interval(case.bootstrap.interval)
    evidence = {
        "auroc": interval.estimate,
        "interval": interval.bounds,
        "min_auroc": floor,
        "resamples": case.claim.resamples,
        "effective_units": case.bootstrap.units,
    }
    verdict = interval.against(floor)
    relation = {"pass": "is above", "fail": "is below", "inconclusive": "straddles"}[verdict]
    advice = 'Drop the claim, or record it as refuted with expect = "fail".'
    if verdict == "inconclusive":
        advice = case.advise_more_data(interval, floor)
    return Finding(verdict, f"{case.metric} {interval} {relation} {floor:g}.", evidence, advice)
