"""Finds rows that are copies or near-copies of each other, by their activations."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import scipy

from probegate.probes.arrays import Floats, Ints, random_stream
from probegate.probes.data.similar_texts import SKETCH_WIDTH
from probegate.probes.deferred import torch
from probegate.probes.kernels import repeated_linear

_CHUNK_ROWS, _DISTANCES_AT_ONCE = 1024, 1 << 22
_NEIGHBOURS = 128
_CHANCE_LINKS = 0.01  # for each row, if the rows are independent and Gaussian
# A copy's distance over that of the rows beyond: among few copies, many, or a tenth of all rows.
_LOOSEST_FEW, _LOOSEST_MANY, _LOOSEST_SHARE = 0.85, 0.5, 0.3


def vector_points(layers: Sequence[Floats]) -> Floats:
    """The layers side by side, scaled so that no huge row or coordinate sets the distances."""
    points = np.hstack([_robustly_scaled(layer) for layer in layers])
    if points.shape[1] <= SKETCH_WIDTH:
        return points
    shape = points.shape[1], SKETCH_WIDTH
    return points @ random_stream(0, "sketch").standard_normal(shape, np.float32)


def _robustly_scaled(layer: Floats) -> Floats:
    sampled = layer[:: 1 + len(layer) // _CHUNK_ROWS]
    centre = np.median(sampled, axis=0)
    deviations = layer - centre
    largest = np.abs(deviations).max(axis=0)
    usual = np.quantile(np.abs(sampled - centre), 0.9, axis=0)
    scale = np.where(usual > 0, usual, largest)[largest > 0]
    return np.asarray(np.clip(deviations[:, largest > 0] / scale, -2, 2), dtype=np.float32)


def unit_rows(points: Floats) -> Floats:
    return np.asarray(points / np.linalg.norm(points, axis=1, keepdims=True).clip(min=1e-12))


def clusters(points: Floats, count: int) -> Ints:
    """By Ward's method on the rows' directions. Beyond a sample, rows join the nearest cluster."""
    from scipy.cluster.hierarchy import fcluster, ward  # a cached run needs neither
    from scipy.spatial.distance import squareform

    every = torch.from_numpy(unit_rows(points))
    drawn = random_stream(0, "clusters").permutation(len(points))[:_CHUNK_ROWS]
    distances = squareform(torch.cdist(every[drawn], every[drawn]).double().numpy(), checks=False)
    numbers = fcluster(ward(distances), count, "maxclust") - 1
    centres = torch.stack([every[drawn[numbers == each]].mean(0) for each in np.unique(numbers)])
    found: Ints = torch.cdist(every, centres).argmin(dim=1).numpy()
    found[drawn] = numbers
    return found


def similar_vector_pairs(points: Floats) -> Ints:
    """Rows far closer to each other than to the rows just beyond them.

    Activations that arrive without text can still come in near-copies, and a probe that has seen
    one copy scores the others whatever their label means. Copies too many for a row's nearest
    neighbours are found among ever smaller samples of the rows.
    """
    centred = torch.from_numpy(points - points.mean(axis=0))
    scatter = (centred.T @ centred).double()
    pairs: list[Ints] = [np.empty((0, 2), dtype=np.int64)]
    if len(points) < 8 or not scatter.any():
        return pairs[0]
    dimensions = float(scatter.trace() ** 2 / scatter.square().sum())
    among = random_stream(0, "neighbours").permutation(len(points))
    pairs.append(_close_pairs(centred, among, dimensions, 1, _LOOSEST_FEW))
    while len(among) > _NEIGHBOURS:
        among = among[: max(_NEIGHBOURS, len(among) // 8)]
        pairs.append(_close_pairs(centred, among, dimensions, 4, _LOOSEST_MANY))
    return np.concatenate(pairs)


def _close_pairs(
    points: torch.Tensor, among: Ints, dimensions: float, fewest: int, loosest: float
) -> Ints:
    """A row's k nearest are its copies if its neighbour of rank 2k + 16 is much further away."""
    count = min(_NEIGHBOURS, len(among))
    distances, places = _nearest(points, points[among], count)
    others = among[places]
    spare = min(16, count // 4)
    ranks = np.arange(fewest, (count - spare + 1) // 2)
    beyond = 2 * ranks + spare
    # In few dimensions independent rows come close by chance, so the bar drops with their number.
    by_chance = scipy.special.gammaincinv(
        dimensions / 2, np.append(beyond, _CHANCE_LINKS) / len(among)
    )
    limits = np.where(ranks > max(12, len(among) / 10), _LOOSEST_SHARE, loosest)
    bars = np.sqrt(by_chance[-1] / by_chance[:-1]).clip(max=limits) * distances[:, beyond]
    radius = (bars * (distances[:, ranks] < bars)).max(axis=1)
    rows, places = np.nonzero(distances < np.minimum(radius[:, None], radius[others]))
    pairs = np.stack([rows, others[rows, places]], axis=1)
    close: Ints = pairs[pairs[:, 0] != pairs[:, 1]]
    return close


def _nearest(points: torch.Tensor, among: torch.Tensor, count: int) -> tuple[Floats, Ints]:
    """The search is exact: copies can be too loose for an approximate one to find."""
    closeness = repeated_linear(among, -among.square().sum(dim=1) / 2)
    found = points.new_empty(len(points), count)
    places = torch.empty_like(found, dtype=torch.int32)
    size = max(32, _DISTANCES_AT_ONCE // len(among))
    for rows in (slice(start, start + size) for start in range(0, len(points), size)):
        found[rows], places[rows] = closeness(points[rows]).topk(count)
    squares = found.mul_(-2).add_(points.square().sum(dim=1, keepdim=True))
    return squares.clamp_(min=0).sqrt_().numpy(), places.numpy()
