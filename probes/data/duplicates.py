"""Finds rows that are not independent of each other, and joins them into groups."""

import re
import unicodedata
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from probegate.probes.arrays import Floats, Ints, random_stream

TEXT_SIMILARITY = 0.8
_COMMON_NORM = 0.6  # the part of each vector that the candidate search may ignore
_CHUNK_ROWS = 1024
_SKETCH_WIDTH = 256
_NEIGHBOURS = 20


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
    """Texts that are equal but for case and punctuation, or close in their character 4-grams.

    4-grams are weighted by log(rows / rows that hold them), so an instruction that every prompt
    shares does not make them all duplicates.
    """
    plain = [_normalise(text) for text in texts]
    first_rows = np.array(list({text: row for row, text in enumerate(plain)}.values()))
    vectors = _ngram_vectors([plain[row] for row in first_rows])
    rare = _rare_part(vectors)
    pairs = [equal_pairs(plain)]
    transposed = vectors.T.tocsr()
    for start in range(0, len(first_rows), _CHUNK_ROWS):
        partial = (rare[start : start + _CHUNK_ROWS] @ transposed).tocoo()
        left, right = partial.row + start, partial.col
        possible = (partial.data >= TEXT_SIMILARITY - _COMMON_NORM) & (left < right)
        candidates = np.stack([left[possible], right[possible]], axis=1)
        for block in np.array_split(candidates, 1 + len(candidates) // (16 * _CHUNK_ROWS)):
            cosines = vectors[block[:, 0]].multiply(vectors[block[:, 1]]).sum(axis=1)
            pairs.append(first_rows[block[cosines >= TEXT_SIMILARITY]])
    return np.concatenate(pairs)


def _normalise(text: str) -> str:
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


def similar_vector_pairs(layers: Sequence[Floats]) -> Ints:
    """Rows far closer to each other than to their wider neighbourhood, over the given layers.

    Activations that arrive without text can still come in near-copies, and a probe that has seen
    one copy scores the others whatever their label means.
    """
    points = torch.cat([_standardised(layer) for layer in layers], dim=1)
    n_rows, width = points.shape
    neighbours = min(_NEIGHBOURS, n_rows // 4)
    if neighbours < 2 or width == 0:
        return np.empty((0, 2), dtype=np.int64)
    # In few dimensions independent rows come close by chance, so the bar drops with the width.
    ratio = min(0.6, (1e-3 / neighbours) ** (1 / min(width, layers[0].shape[1])))
    if width > _SKETCH_WIDTH:
        sketch = random_stream(0, "sketch").standard_normal((width, _SKETCH_WIDTH), np.float32)
        points = points @ torch.from_numpy(sketch)
    nearest = [
        torch.cdist(chunk, points).topk(neighbours + 1, largest=False)
        for chunk in points.split(_CHUNK_ROWS)
    ]
    distances = torch.cat([found.values for found in nearest]).numpy()
    others = torch.cat([found.indices for found in nearest]).numpy()
    reach = distances[:, -1]
    rows, ranks = np.nonzero(distances < ratio * np.minimum(reach[:, None], reach[others]))
    pairs = np.stack([rows, others[rows, ranks]], axis=1)
    close: Ints = pairs[pairs[:, 0] != pairs[:, 1]]
    return close


def _standardised(layer: Floats) -> torch.Tensor:
    values = torch.from_numpy(layer).double()
    varying = values[:, (values != values[0]).any(dim=0)]
    return (
        ((varying - varying.mean(0)) / varying.std(0)).float()
        if varying.numel()
        else varying.float()
    )
