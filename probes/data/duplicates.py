"""Finds rows that are copies or near-copies of each other, by their text or activations."""

import re
import unicodedata
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from scipy import sparse
from scipy.cluster.hierarchy import fcluster, ward
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform
from scipy.special import gammaincinv

from probegate.probes.arrays import Floats, Ints, random_stream

TEXT_SIMILARITY = 0.8
_COMMON_NORM = 0.6  # the part of each vector that the candidate search may ignore
_CHUNK_ROWS = 1024
_SKETCH_WIDTH = 512
_NEIGHBOURS = 128
_CHANCE_LINKS = 0.01  # for each row, if the rows are independent and Gaussian
# A copy's distance over that of the rows beyond: among few copies, many, or a tenth of all rows.
_LOOSEST_FEW, _LOOSEST_MANY, _LOOSEST_SHARE = 0.85, 0.5, 0.3
_LOCAL_ROWS = 32  # text that more rows share is no sign that they belong together


def join_groups(n_rows: int, pairs: Ints) -> Ints:
    """A group number for each row, such that the rows of every pair share one."""
    graph = sparse.coo_array((np.ones(len(pairs), bool), pairs.T), shape=(n_rows, n_rows))
    return np.asarray(connected_components(graph, directed=False)[1], dtype=np.int64)


def equal_pairs(keys: Sequence[Hashable | None]) -> Ints:
    """Each row paired with the first row that has its key. None equals nothing."""
    first: dict[Hashable, int] = {}
    pairs = [(first.setdefault(key, row), row) for row, key in enumerate(keys) if key is not None]
    return np.array([pair for pair in pairs if pair[0] != pair[1]], dtype=np.int64).reshape(-1, 2)


def similar_text_pairs(texts: Sequence[str]) -> Ints:
    """Texts that are close in their character 4-grams.

    4-grams are weighted by log(rows / rows that hold them), so an instruction that every prompt
    shares does not make them all duplicates.
    """
    vectors = _ngram_vectors(texts)
    rare = _rare_part(vectors)
    pairs = []
    transposed = vectors.T.tocsr()
    for start in range(0, len(texts), _CHUNK_ROWS):
        partial = (rare[start : start + _CHUNK_ROWS] @ transposed).tocoo()
        left, right = partial.row + start, partial.col
        possible = (partial.data >= TEXT_SIMILARITY - _COMMON_NORM) & (left < right)
        candidates = np.stack([left[possible], right[possible]], axis=1)
        for block in np.array_split(candidates, 1 + len(candidates) // (16 * _CHUNK_ROWS)):
            cosines = vectors[block[:, 0]].multiply(vectors[block[:, 1]]).sum(axis=1)
            pairs.append(block[cosines >= TEXT_SIMILARITY])
    return np.concatenate(pairs)


def plain_text(text: str) -> str:
    """Without case and punctuation."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return " ".join(re.findall(r"\w+", folded)) or folded


def _ngram_vectors(texts: Sequence[str]) -> sparse.csr_array:
    vocabulary: dict[str, int] = {}

    def distinct_ngrams(text: str) -> Ints:
        ngrams = (text[i : i + 4] for i in range(len(text) - 2))
        numbers = {vocabulary.setdefault(ngram, len(vocabulary)) for ngram in ngrams}
        return np.fromiter(numbers, dtype=np.int32)

    rows = [distinct_ngrams(f" {text} ") for text in texts]
    columns = np.concatenate(rows)
    lengths = np.array([len(row) for row in rows])
    owners = np.repeat(np.arange(len(rows)), lengths)
    weights = np.log((len(rows) + 1) / np.bincount(columns))[columns]
    weights /= np.sqrt(np.bincount(owners, weights**2))[owners]
    return sparse.csr_array((weights, (owners, columns)), shape=(len(rows), len(vocabulary)))


def _rare_part(vectors: sparse.csr_array) -> sparse.csr_array:
    """Each row without its commonest 4-grams, which add at most _COMMON_NORM to any cosine."""
    entries = vectors.tocoo()
    order = np.lexsort((entries.data, entries.row))
    rows, weights = entries.row[order], entries.data[order]
    kept = np.cumsum(weights**2) - rows > _COMMON_NORM**2  # every earlier row sums to 1
    return sparse.csr_array((weights[kept], (rows[kept], entries.col[order][kept])), vectors.shape)


def text_points(texts: Sequence[str], only_rare: bool) -> Floats:
    """Points whose products say how much text two rows share."""
    vectors = _ngram_vectors(texts)
    count, rng = vectors.shape[1], random_stream(0, "sketch")
    signs = rng.choice([-1.0, 1.0], count)
    if only_rare:
        signs *= np.bincount(vectors.indices) <= _LOCAL_ROWS
    places = np.arange(count), rng.integers(_SKETCH_WIDTH, size=count)
    sketch = sparse.csr_array((signs, places), shape=(count, _SKETCH_WIDTH))
    return np.asarray((vectors @ sketch).astype(np.float32).toarray())


def vector_points(layers: Sequence[Floats]) -> Floats:
    """The layers side by side, scaled so that no huge row or coordinate sets the distances."""
    points = np.hstack([_robustly_scaled(layer) for layer in layers])
    if points.shape[1] <= _SKETCH_WIDTH:
        return points
    shape = points.shape[1], _SKETCH_WIDTH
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
    nearest = [
        torch.cdist(chunk, points[among]).topk(count, largest=False)
        for chunk in points.split(_CHUNK_ROWS)
    ]
    distances = torch.cat([found.values for found in nearest]).numpy()
    others = among[torch.cat([found.indices for found in nearest]).numpy()]
    spare = min(16, count // 4)
    ranks = np.arange(fewest, (count - spare + 1) // 2)
    beyond = 2 * ranks + spare
    # In few dimensions independent rows come close by chance, so the bar drops with their number.
    by_chance = gammaincinv(dimensions / 2, np.append(beyond, _CHANCE_LINKS) / len(among))
    limits = np.where(ranks > max(12, len(among) / 10), _LOOSEST_SHARE, loosest)
    bars = np.sqrt(by_chance[-1] / by_chance[:-1]).clip(max=limits) * distances[:, beyond]
    radius = (bars * (distances[:, ranks] < bars)).max(axis=1)
    rows, places = np.nonzero(distances < np.minimum(radius[:, None], radius[others]))
    pairs = np.stack([rows, others[rows, places]], axis=1)
    close: Ints = pairs[pairs[:, 0] != pairs[:, 1]]
    return close
