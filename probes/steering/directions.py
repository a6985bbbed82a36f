"""Directions in raw activation space, pointing towards the positive class."""

from dataclasses import dataclass, replace

import numpy as np

from probegate.probes.arrays import Floats, random_stream, unit
from probegate.probes.errors import NoDirection
from probegate.probes.fitting.deployment import fit_raw
from probegate.probes.fitting.probes import LinearProbe, TopK

_CLEAR_Z = 3.0


@dataclass(frozen=True)
class Directions:
    """Not yet of unit length."""

    mean_difference: Floats
    clear_difference: Floats
    probe: Floats
    top_k: Floats


def fit_directions(features: Floats, labels: Floats, probe: LinearProbe) -> Directions:
    if (features == features[0]).all():
        raise NoDirection("The layer is the same in every prompt, so it has no direction.")
    difference = features[labels == 1].mean(0) - features[labels == 0].mean(0)
    probe = replace(probe, C=(max(probe.C),))
    weights = (fit_raw(features, labels, each).weight for each in (probe, TopK(probe.C, probe.k)))
    return Directions(difference, _without_chance(difference, features, labels), *weights)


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


def random_directions(count: int, width: int, seed: int, k: int | None = None) -> Floats:
    """Unit vectors: dense, or on k random coordinates each."""
    rng = random_stream(seed, f"random directions on {k} coordinates")
    vectors = rng.standard_normal((count, width))
    if k is not None:
        vectors *= rng.permuted(np.tile(np.arange(width) < k, (count, 1)), axis=1)
    return unit(vectors)


def rotations(parts: Floats, count: int, seed: int, k: int | None = None) -> Floats:
    """[count, parts * width]: the vectors [parts, width], turned together at random."""
    n_parts, width = parts.shape
    drawn = random_directions(count * n_parts, width, seed, k).reshape(count, n_parts, width)
    if n_parts == 1:
        return np.asarray(drawn[:, 0] * np.linalg.norm(parts).round(5))
    shape = np.linalg.qr(parts.T).R.T  # the same lengths and angles, in as few coordinates
    turned = shape @ np.linalg.qr(drawn.swapaxes(1, 2)).Q.swapaxes(1, 2)
    return np.asarray(turned, np.float32).reshape(count, -1)


def orthonormal(parts: Floats) -> Floats:
    """Rows with the same span as these [..., parts, width], and zeros where that is smaller."""
    _, sizes, axes = np.linalg.svd(parts, full_matrices=False)
    return np.asarray(axes * (sizes > 1e-4 * sizes[..., :1])[..., None], np.float32)
