from probegate.checks.comparisons import Rival, beat_rivals
from probegate.fixtures.case import ProbeCase
from probegate.probes.study.claims import Saturates
from probegate.probes.verdicts import Finding


def test_saturation(case: ProbeCase[Saturates]) -> Finding:
    """The best probe up to the claimed depth keeps 95% (`share`) of every deeper layer's AUROC
    above chance: each paired 95% interval lies above zero. The check fails if one lies below
    zero, after allowing for the number of deeper layers. Either way, the side that reads less is
    credited with what its probe misses of a planted effect."""
    share, last = case.claim.share, case.claim.last_early_layer(case.experiment.layers)
    n_early = sum(layer <= last for layer in case.layers)
    layers, deeper = case.reader.views, case.layers[n_early:]
    early = case.chosen_among("early layers", case.sweep[:n_early], layers[:n_early])
    contest = beat_rivals(case, early, [Rival(deep, share=share) for deep in layers[n_early:]])
    decision, closest = contest.decision, contest.closest
    evidence: dict[str, object] = {
        "by_layer": last,
        "share": share,
        "early_auroc": contest.own_score,
        "deeper_layers": deeper,
        "deeper_auroc": contest.scores,
        "surplus": [interval.estimate for interval in contest.leads],
        "surplus_interval": [interval.bounds for interval in contest.leads],
    }
    reason = (
        f"{case.metric}{decision.contrast.name} is {contest.own_score:.3f} by layer {last} and "
        f"{contest.scores[closest]:.3f} at layer {deeper[closest]}: a surplus of "
        f"{decision.interval} over {share:.0%} of the latter."
    )
    advice = 'A deeper layer reads more. Record the claim as refuted with expect = "fail".'
    return decision.finding(case, reason, evidence, advice)
