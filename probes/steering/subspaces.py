"""What is taken out when a claim removes a concept: a subspace, or LEACE's oblique projection."""

from dataclasses import dataclass

import numpy as np

from probegate.probes.arrays import Floats, random_stream, unit
from probegate.probes.errors import TooLittleData

_ROWS_PER_COMPONENT = 10
_PERMUTATIONS = 199
_MOST_COMPONENTS = 64


def widened(first: Floats, features: Floats, labels: Floats, rank: int) -> Floats:
    """[rank, width]: a direction, then those along which the classes' spreads differ most.

    Once the means are equal no linear probe finds more, but the model still may. Spreads are
    compared as ratios, so a direction is not taken merely for being large. One whose ratio is
    within reach of shuffled labels stays zero: it could hold a lever that is not this concept's.
    """
    first, values = unit(first), features.astype(np.float64)
    centred = (
        values - np.array([values[labels == side].mean(0) for side in (0, 1)])[labels.astype(int)]
    )
    points, sizes, axes = np.linalg.svd(centred - np.outer(centred @ first, first), False)
    count = max(rank - 1, min(_MOST_COMPONENTS, len(values) // _ROWS_PER_COMPONENT))
    count = min(count, int((sizes > 1e-5 * sizes[0]).sum()))
    if count < rank - 1:
        raise TooLittleData(f"The training rows span too few dimensions for a rank of {rank}.")
    points = points[:, :count]

    def spread_gap(of: Floats) -> Floats:
        return np.asarray(points.T * np.where(of == 1, 1 / of.sum(), -1 / (1 - of).sum()) @ points)

    shuffled = random_stream(0, "spreads").permuted(np.tile(labels, (_PERMUTATIONS, 1)), axis=1)
    by_chance = np.abs(np.linalg.eigvalsh(list(map(spread_gap, shuffled)))).max()
    gaps, mixes = np.linalg.eigh(spread_gap(labels))
    largest = np.argsort(-np.abs(gaps))[: rank - 1]
    others = (mixes[:, largest] * (np.abs(gaps[largest]) > by_chance)).T @ axes[:count]
    return np.vstack([first, others], dtype=np.float32)


@dataclass(frozen=True)
class Leace:
    """`x - (x @ reader - centre) * writer` is the least change that makes the classes' means equal,
    and so leaves every linear probe at chance (Belrose et al. 2023)."""

    writer: Floats
    reader: Floats
    centre: float


def fit_leace(features: Floats, labels: Floats) -> Leace:
    """The covariance is shrunk, since there are often fewer rows than coordinates."""
    from sklearn.covariance import ledoit_wolf_shrinkage

    values = features.astype(np.float64)
    mean, writer = (
        values.mean(axis=0),
        unit(values[labels == 1].mean(0) - values[labels == 0].mean(0)),
    )
    _, sizes, axes = np.linalg.svd(values - mean, full_matrices=False)
    variances, share = sizes**2 / len(values), max(ledoit_wolf_shrinkage(values), 1e-6)
    shrunk = (1 - share) * variances + share * variances.sum() / values.shape[1]
    reader = (axes @ writer / shrunk) @ axes
    reader /= reader @ writer
    return Leace(writer, reader.astype(np.float32), float(mean @ reader))
