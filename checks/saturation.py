from probegate.fixtures.case import ProbeCase
from probegate.probes.statistics.intervals import TAIL
from probegate.probes.study.claims import Saturates
from probegate.probes.verdicts import Finding


def test_saturation(case: ProbeCase[Saturates]) -> Finding:
    """The best probe up to the claimed depth keeps 95% (`share`) of every deeper layer's AUROC
    above chance: each paired 95% interval lies above zero. The check fails if one lies below
    zero, after allowing for the number of deeper layers."""
    share, bootstrap = case.claim.share, case.bootstrap
    last = case.claim.last_early_layer(case.experiment.layers)
    n_early = sum(layer <= last for layer in case.layers)
    early = bootstrap.draws(case.probing.select(case.sweep, range(n_early)).scores)
    deeper, deeper_draws = case.layers[n_early:], case.layer_draws[n_early:]
    surplus = [(early - 0.5) - share * (draws - 0.5) for draws in deeper_draws]
    intervals = [bootstrap.difference(draws) for draws in surplus]
    uppers = [bootstrap.difference(draws, TAIL / len(deeper)).upper for draws in surplus]
    is_refuted = min(uppers) < 0
    bounds = uppers if is_refuted else [interval.lower for interval in intervals]
    rival = bounds.index(min(bounds))
    evidence = {
        "by_layer": last,
        "share": share,
        "early_auroc": early[0],
        "deeper_layers": deeper,
        "deeper_auroc": [draws[0] for draws in deeper_draws],
        "surplus": [interval.estimate for interval in intervals],
        "surplus_interval": [interval.bounds for interval in intervals],
    }
    reason = (
        f"AUROC is {early[0]:.3f} by layer {last} and {deeper_draws[rival][0]:.3f} at layer "
        f"{deeper[rival]}: a surplus of {intervals[rival]} over {share:.0%} of the latter."
    )
    if is_refuted:
        advice = 'A deeper layer reads more. Record the claim as refuted with expect = "fail".'
        return Finding("fail", reason, evidence, advice)
    if intervals[rival].lower > 0:
        return Finding("pass", reason, evidence)
    return Finding("inconclusive", reason, evidence, case.advise_more_data(intervals[rival], 0))
