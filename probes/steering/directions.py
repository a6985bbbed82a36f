"""Unit directions in raw activation space, pointing towards the positive class."""

import numpy as np

from probegate.probes.arrays import Arrays, Floats
from probegate.probes.errors import BrokenMeasurement
from probegate.probes.fitting.deployment import fit_raw
from probegate.probes.fitting.probes import Probe


def fit_directions(features: Floats, labels: Floats, probe: Probe) -> Arrays:
    """`probe`, `top_k` and `mean_difference`, not yet of unit length, from training rows."""
    if (features == features[0]).all():
        raise BrokenMeasurement("The layer is the same in every prompt, so it has no direction.")
    directions = {"mean_difference": features[labels == 1].mean(0) - features[labels == 0].mean(0)}
    for name, kind in (("probe", probe.kind), ("top_k", "top_k")):
        directions[name] = fit_raw(features, labels, Probe(kind, (max(probe.C),), probe.k)).weight
    return directions


def unit(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=-1, keepdims=True)
    if not (lengths > 0).all():
        raise BrokenMeasurement("The fitted direction is zero: the probe found nothing to use.")
    return np.asarray(vectors / lengths, dtype=np.float32)


def random_directions(
    count: int, width: int, rng: np.random.Generator, k: int | None = None
) -> Floats:
    """Dense, or on k random coordinates each."""
    vectors = rng.standard_normal((count, width))
    if k is not None:
        vectors *= rng.permuted(np.tile(np.arange(width) < k, (count, 1)), axis=1)
    return unit(vectors)
