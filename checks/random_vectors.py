import numpy as np

from probegate.checks.shuffled_labels import FALSE_ALARMS
from probegate.fixtures.case import ProbeCase
from probegate.probes.statistics.intervals import z_score
from probegate.probes.statistics.metrics import chance_spread
from probegate.probes.study.claims import ProbeClaim
from probegate.probes.verdicts import Finding


def test_random_vectors(case: ProbeCase[ProbeClaim]) -> Finding:
    """With Gaussian vectors in place of activations, the AUROC of every layer, and their mean,
    is at chance: within a bound that a sound pipeline exceeds in 1 run in 1,000."""
    aurocs = case.gaussian_aurocs()
    # Rows that train for each other's folds can double the variance of a cross-validated AUROC.
    spread = np.sqrt(2) * chance_spread(case.sample.targets, case.probing.scored_folds)
    allowed = z_score(FALSE_ALARMS / 2 / (len(aurocs) + 1)) * spread
    worst = int(np.abs(aurocs - 0.5).argmax())
    evidence = {"layers": case.layers, "auroc": aurocs, "allowed_distance": allowed}
    reason = (
        f"Mean {aurocs.mean():.3f}; furthest from chance: {aurocs[worst]:.3f}, "
        f"where 0.5 ± {allowed:.3f} is allowed."
    )
    if max(abs(aurocs[worst] - 0.5), abs(aurocs.mean() - 0.5) * np.sqrt(len(aurocs))) > allowed:
        advice = "The probe scores on noise, so it may see its test rows. If it recurs, report it."
        return Finding("invalid", reason, evidence, advice)
    return Finding("pass", reason, evidence)
