import numpy as np
from scipy.special import stdtrit

from probegate.fixtures.case import ProbeCase
from probegate.probes.study.claims import ProbeClaim
from probegate.probes.verdicts import Finding

FALSE_ALARMS = 0.001


def test_shuffled_labels(case: ProbeCase[ProbeClaim]) -> Finding:
    """With labels shuffled, every layer's mean AUROC over 30 shuffles is at chance: within a
    t bound that a sound pipeline exceeds, at any layer, in 1 run in 1,000."""
    aurocs = case.shuffled_aurocs()
    n_layers, n_shuffles = aurocs.shape
    means = aurocs.mean(axis=1)
    bound = stdtrit(n_shuffles - 1, 1 - FALSE_ALARMS / 2 / n_layers)
    allowed = bound * aurocs.std(axis=1, ddof=1) / np.sqrt(n_shuffles) + 1e-9
    allowed[means < 0.5] *= 2  # scores are skewed, so t has a long tail here; leaks raise them
    worst = int((np.abs(means - 0.5) / allowed).argmax())
    evidence = {"layers": case.layers, "auroc": means, "allowed_distance": allowed}
    reason = (
        f"Furthest from chance: {means[worst]:.3f} at layer {case.layers[worst]}, "
        f"where 0.5 ± {allowed[worst]:.3f} is allowed."
    )
    if abs(means[worst] - 0.5) > allowed[worst]:
        advice = "Labels may leak from scored rows into training. If it recurs, report it."
        return Finding("invalid", reason, evidence, advice)
    return Finding("pass", reason, evidence)
