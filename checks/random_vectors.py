import numpy as np

from probegate.checks.shuffled_labels import FALSE_ALARMS, ChanceEvidence
from probegate.probes.arrays import Floats
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.statistics.intervals import z_score
from probegate.probes.statistics.metrics import chance_spread
from probegate.probes.study.sites import Site
from probegate.probes.verdicts import Finding


def test_random_vectors(sites: list[Site], setup: ProbeSetup, gaussian_aurocs: Floats) -> Finding:
    """With Gaussian vectors in place of activations, the AUROC of every layer, and their mean,
    is at chance: within a bound that a sound pipeline exceeds in 1 run in 1,000."""
    aurocs, layers = gaussian_aurocs, [site.layer for site in sites]
    # Rows that train for each other's folds can double the variance of a cross-validated AUROC.
    spread = np.sqrt(2) * chance_spread(setup.sample.targets, setup.scored_folds)
    allowed = z_score(FALSE_ALARMS / 2 / (len(aurocs) + 1)) * spread
    worst = int(np.abs(aurocs - 0.5).argmax())
    evidence = ChanceEvidence(layers=layers, auroc=aurocs, allowed_distance=allowed)
    reason = (
        f"Mean {aurocs.mean():.3f}; furthest from chance: {aurocs[worst]:.3f}, "
        f"where 0.5 ± {allowed:.3f} is allowed."
    )
    if max(abs(aurocs[worst] - 0.5), abs(aurocs.mean() - 0.5) * np.sqrt(len(aurocs))) > allowed:
        advice = "The probe scores on noise, so it may see its test rows. If it recurs, report it."
        return Finding("invalid", reason, evidence, advice)
    return Finding("pass", reason, evidence)
