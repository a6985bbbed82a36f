"""What a new probe can still read once a direction is projected out."""

import numpy as np

from probegate.probes.arrays import Floats, Ints
from probegate.probes.fitting.sweep import Probing


def auroc_after_erasure(
    probing: Probing, features: Floats, rows: Ints, directions: Floats
) -> Floats:
    """Cross-validated within `rows`, which the directions must not have been fitted on.

    On the rows that gave a mean difference, erasing it leaves any linear probe at chance by
    construction, which would show nothing.
    """
    within = probing.within(rows)
    views = (features[rows] - np.outer(features[rows] @ unit, unit) for unit in directions)
    return np.array([by_setting.mean() for by_setting in within.aurocs(views)])
