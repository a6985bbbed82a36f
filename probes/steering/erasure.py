"""What a new probe can still read once a direction is projected out."""

import numpy as np
from typing_extensions import TypedDict

from probegate.probes.arrays import Floats
from probegate.probes.fitting.sweep import ProbeSetup


class Erasure(TypedDict):
    intact: float
    direction_erased: float
    random_erased: float


def measure_erasure(setup: ProbeSetup, features: Floats, directions: Floats) -> Erasure:
    """The first direction is the claim's, and must not have been fitted on these rows.

    On the rows that gave a mean difference, erasing it leaves any linear probe at chance by
    construction, which would show nothing.
    """
    views = (
        features - np.outer(features @ unit, unit) for unit in [0 * directions[0], *directions]
    )
    intact, erased, *random = (by_setting.mean() for by_setting in setup.aurocs(views))
    return Erasure(intact=intact, direction_erased=erased, random_erased=float(np.mean(random)))
