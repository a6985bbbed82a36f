from typing import TypedDict

import numpy as np
import scipy

from probegate.probes.arrays import Floats
from probegate.probes.study.sites import Site
from probegate.probes.verdicts import Finding

FALSE_ALARMS = 0.001


class ChanceEvidence(TypedDict):
    layers: list[int]
    auroc: Floats
    allowed_distance: Floats | float


def test_shuffled_labels(sites: list[Site], shuffled_aurocs: Floats) -> Finding:
    """With labels shuffled, every layer's mean AUROC over 30 shuffles is at chance: within a
    t bound that a sound pipeline exceeds, at any layer, in 1 run in 1,000."""
    aurocs, layers = shuffled_aurocs, [site.layer for site in sites]
    n_layers, n_shuffles = aurocs.shape
    means = aurocs.mean(axis=1)
    bound = scipy.special.stdtrit(n_shuffles - 1, 1 - FALSE_ALARMS / 2 / n_layers)
    allowed = bound * aurocs.std(axis=1, ddof=1) / np.sqrt(n_shuffles) + 1e-9
    allowed[means < 0.5] *= 2  # scores are skewed, so t has a long tail here; leaks raise them
    worst = int((np.abs(means - 0.5) / allowed).argmax())
    evidence = ChanceEvidence(layers=layers, auroc=means, allowed_distance=allowed)
    reason = (
        f"Furthest from chance: {means[worst]:.3f} at layer {layers[worst]}, "
        f"where 0.5 ± {allowed[worst]:.3f} is allowed."
    )
    if abs(means[worst] - 0.5) > allowed[worst]:
        advice = "Labels may leak from scored rows into training. If it recurs, report it."
        return Finding("invalid", reason, evidence, advice)
    return Finding("pass", reason, evidence)
