"""What a new probe can still read once a direction is projected out."""

from collections.abc import Sequence

import numpy as np
from typing_extensions import TypedDict

from probegate.probes.arrays import Floats
from probegate.probes.errors import TooLittleData
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.steering.levers import Lever

_RANDOM_ERASURES = 5


class Erasure(TypedDict):
    intact: float
    direction_erased: float
    random_erased: float


def measure_erasure(setup: ProbeSetup, views: Sequence[Floats]) -> Erasure:
    """The features as they are, less the claim's direction, and less each of some random ones.

    The direction must not have been fitted on these rows. On those that gave a mean difference,
    erasing it leaves any linear probe at chance by construction, which would show nothing.
    """
    intact, erased, *random = (by_setting.mean() for by_setting in setup.aurocs(views))
    return Erasure(intact=intact, direction_erased=erased, random_erased=float(np.mean(random)))


def erasure_by(lever: Lever, setup: ProbeSetup) -> Erasure | None:
    rows = np.flatnonzero(lever.setup.division.is_held_out)
    try:
        within = setup.within(rows)
    except TooLittleData:  # it is evidence only, and gates nothing
        return None
    features = lever.setup.features[rows]
    views = [lever.removed_from(features, each) for each in lever.with_random(_RANDOM_ERASURES)]
    return lever.store.measure("erasure", measure_erasure, within, [features, *views])
