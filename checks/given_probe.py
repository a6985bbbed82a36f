import numpy as np

from probegate.fixtures.rival_cases import DecodableCase
from probegate.probes.statistics.intervals import Bootstrap
from probegate.probes.verdicts import Finding


def test_given_probe(case: DecodableCase) -> Finding:
    """The user's own weights score every row, with no fitting, and the 95% interval of their AUROC
    lies above min_auroc. The other checks use a fresh probe, because weights that were trained on
    these very rows would score well whatever the labels mean."""
    features = case.view(case.layers[0])
    one_fold = np.zeros(len(features), dtype=np.int64)
    bootstrap = Bootstrap(case.sample, one_fold, case.claim.resamples, case.seed)
    interval = bootstrap.interval(bootstrap.draws((features @ case.given_weights)[None]))
    fresh = case.overall.draws(case.reader)[0]
    evidence = {
        "auroc": interval.estimate,
        "interval": interval.bounds,
        "fresh_probe_auroc": fresh,
        "min_auroc": case.floor,
    }
    reason = (
        f"The given weights score {interval}, and a fresh probe {fresh:.3f}; over "
        f"{case.floor:g} is claimed."
    )
    verdict = interval.against(case.floor)
    advice = "Check the layer, the sign, and that the weights apply to unscaled activations."
    if verdict != "fail":
        advice = case.advise_more_data(interval, case.floor)
    return Finding(verdict, reason, evidence, advice)
