from functools import partial

from probegate.fixtures.case import ProbeCase
from probegate.probes.arrays import Floats
from probegate.probes.statistics.intervals import TAIL, Interval, weakest_link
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

    def surplus(deep: Floats, shallow: Floats, tail: float) -> Interval:
        return bootstrap.difference((shallow - 0.5) - share * (deep - 0.5), tail)

    intervals = [case.chosen_interval(partial(surplus, d), early, n_early) for d in deeper_draws]
    wide = [surplus(draws, early, TAIL / len(deeper)) for draws in deeper_draws]
    verdict, rival = weakest_link(intervals, wide, 0)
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
        f"{case.metric} is {early[0]:.3f} by layer {last} and {deeper_draws[rival][0]:.3f} at "
        f"layer {deeper[rival]}: a surplus of {intervals[rival]} over {share:.0%} of the latter."
    )
    advice = 'A deeper layer reads more. Record the claim as refuted with expect = "fail".'
    if verdict != "fail":
        advice = case.advise_more_data(intervals[rival], 0)
    return Finding(verdict, reason, evidence, advice)
