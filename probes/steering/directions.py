"""Unit directions in raw activation space, pointing towards the positive class."""

import numpy as np

from probegate.probes.arrays import Arrays, Floats
from probegate.probes.errors import BrokenMeasurement
from probegate.probes.fitting.deployment import fit_raw
from probegate.probes.fitting.probes import Probe

_CLEAR_Z = 3.0


def fit_directions(features: Floats, labels: Floats, probe: Probe) -> Arrays:
    """`probe`, `top_k`, `mean_difference` and `clear_difference`, not yet of unit length."""
    if (features == features[0]).all():
        raise BrokenMeasurement("The layer is the same in every prompt, so it has no direction.")
    directions = {"mean_difference": features[labels == 1].mean(0) - features[labels == 0].mean(0)}
    for name, kind in (("probe", probe.kind), ("top_k", "top_k")):
        directions[name] = fit_raw(features, labels, Probe(kind, (max(probe.C),), probe.k)).weight
    clear = _without_chance(directions["mean_difference"], features, labels)
    return directions | {"clear_difference": clear}


def _without_chance(difference: Floats, features: Floats, labels: Floats) -> Floats:
    """Less the principal components along which the classes differ no more than chance allows.

    A mean difference picks up a little of whatever varies most, and a large α would turn that
    into a lever that has nothing to do with the concept.
    """
    sides = [features[labels == label] for label in (0, 1)]
    errors = np.vstack([(side - side.mean(axis=0)) / len(side) for side in sides])
    _, standard_errors, components = np.linalg.svd(errors, full_matrices=False)
    along = components @ difference
    is_chance = np.abs(along) < _CLEAR_Z * standard_errors
    clear: Floats = difference - along[is_chance] @ components[is_chance]
    return clear if np.linalg.norm(clear) > 1e-3 * np.linalg.norm(difference) else difference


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
