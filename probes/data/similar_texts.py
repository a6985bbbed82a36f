"""Texts as weighted character 4-grams, and the pairs of them that are close."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import scipy

from probegate.probes.arrays import Floats, Ints, random_stream
from probegate.probes.data.links import SMALL_CLUSTER, join_groups
from probegate.probes.deferred import functional, torch

TEXT_SIMILARITY = 0.8
SKETCH_WIDTH = 512
_LOCAL_ROWS = 32  # text that more rows share is no sign that they belong together
_CHUNK_CHARACTERS = 1 << 20
# At a cosine of 0.8 a hash agrees 64% of the time or more, so one such pair in 17,000 shares no
# band, and one in 50,000 agrees on too few hashes. Closer pairs are missed far more rarely.
_BANDS, _HASHES_PER_BAND, _LEAST_AGREEING = 32, 3, 42
_HASHES_AT_ONCE, _CENTRE_COMPARISONS = 16, 1 << 22
_COMPARISONS = 1 << 16  # in a band, beyond which a row meets only some of those in its bucket


def plain_text(text: str) -> str:
    """Without case and punctuation."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return " ".join(re.findall(r"\w+", folded)) or folded


def similar_text_pairs(texts: Sequence[str]) -> Ints:
    """Candidates come from weighted MinHash, and each is then checked by its exact cosine."""
    vectors, count = _ngram_vectors(texts), len(texts)
    hashes = _min_hashes(vectors)
    found: Ints = np.empty(0, dtype=np.int64)
    for band in np.split(hashes, _BANDS, axis=1):
        found = _distinct(np.concatenate([found, _bucket_mates(_mixed(band.T))]))
    close = [found[:0]]
    for part in np.array_split(found, 1 + len(found) // 8192):
        left, right = np.divmod(part, count)
        is_likely = (hashes[left] == hashes[right]).sum(axis=1) >= _LEAST_AGREEING
        cosines = vectors[left[is_likely]].multiply(vectors[right[is_likely]]).sum(axis=1)
        close.append(part[is_likely][cosines >= TEXT_SIMILARITY])
    found = np.concatenate(close)
    found = _distinct(np.concatenate([found, *_within_clusters(vectors, found)]))
    return np.stack(np.divmod(found, count), axis=1)


def _within_clusters(vectors: scipy.sparse.csr_array, pairs: Ints) -> Iterator[Ints]:
    """A large cluster's centres must have all their pairs, of which full buckets hide some."""
    count = vectors.shape[0]
    ends = np.stack(np.divmod(pairs, count), axis=1)
    clusters, degrees = join_groups(count, ends), np.bincount(ends.ravel(), minlength=count)
    order, sizes = np.lexsort((-degrees, clusters)), np.bincount(clusters)
    large = [rows for rows in np.split(order, sizes.cumsum()) if len(rows) > SMALL_CLUSTER]
    most = _CENTRE_COMPARISONS // max(1, sum(map(len, large)))
    for rows in large:
        own = vectors[rows]
        for first in range(0, min(len(rows), most), 64):
            columns = _distinct((centres := own[first : first + 64]).indices)
            cosines = own[:, columns] @ centres[:, columns].T.toarray()
            places, centre = np.nonzero(cosines >= TEXT_SIMILARITY)
            left, right = np.sort([rows[places], rows[first + centre]], axis=0)
            yield (left * count + right)[left < right]


def _bucket_mates(buckets: Ints) -> Ints:
    """Pairs of rows, as `left * rows + right`: each row with the first ones of its bucket, and with
    the one before it. Only where buckets are very large does that leave any pair out."""
    order = np.argsort(buckets, kind="stable")
    starts = np.searchsorted(buckets[order], buckets[order])
    earlier, most = np.arange(len(order)) - starts, len(order)
    while most > 2 and earlier.clip(max=most).sum() > _COMPARISONS:
        most //= 2
    counts = earlier.clip(max=most)
    later = np.repeat(np.arange(len(order)), counts)
    firsts = starts[later] + np.arange(len(later)) - np.repeat(counts.cumsum() - counts, counts)
    beyond = np.flatnonzero(earlier > most)
    return np.asarray(order[np.r_[firsts, beyond - 1]] * len(order) + order[np.r_[later, beyond]])


def _min_hashes(vectors: scipy.sparse.csr_array) -> Ints:
    """[rows, hashes]. Each is a race of a row's 4-grams, whose speeds are their squared weights."""
    rng, count = random_stream(0, "min hashes"), vectors.shape[0]
    squares = _weights(np.bincount(vectors.indices, minlength=vectors.shape[1]), count) ** 2
    speeds = squares.astype(np.float32)[:, None]
    hashes = np.empty((count, _BANDS * _HASHES_PER_BAND), np.float32)
    columns, starts = torch.from_numpy(vectors.indices), torch.from_numpy(vectors.indptr)
    for some in np.split(hashes, hashes.shape[1] // _HASHES_AT_ONCE, axis=1):
        times = rng.standard_exponential((len(speeds), _HASHES_AT_ONCE), np.float32) / speeds
        # An embedding bag takes the largest of each row's entries without copying them.
        bags = columns, torch.from_numpy(-times), starts
        some[:] = functional.embedding_bag(*bags, mode="max", include_last_offset=True)
    return hashes.view(np.int32)


def _weights(holders: Ints, rows: int) -> Floats:
    """An instruction that every prompt shares must not make them all duplicates."""
    return np.asarray(np.log((rows + 1) / holders))


def _ngram_vectors(texts: Sequence[str]) -> scipy.sparse.csr_array:
    """Rows of length 1, over the distinct 4-grams of each text."""
    ends = np.cumsum([len(text) + 4 for text in texts])
    cuts = [0, *(1 + np.flatnonzero(np.diff(ends // _CHUNK_CHARACTERS))), len(texts)]
    chunks = [_ngrams(texts[start:stop]) for start, stop in pairwise(cuts)]
    numbers = _numbered(np.concatenate([known for known, _, _ in chunks]))[1]
    by_chunk = np.split(numbers, np.cumsum([len(known) for known, _, _ in chunks])[:-1])
    columns = np.concatenate([own[chunk[1]] for own, chunk in zip(by_chunk, chunks, strict=True)])
    lengths = np.concatenate([lengths for _, _, lengths in chunks])
    starts = np.r_[0, lengths.cumsum()].astype(np.int32)
    values = _weights(np.bincount(columns), len(texts)).astype(np.float32)[columns]
    values /= np.sqrt(np.add.reduceat(values**2, starts[:-1])).repeat(lengths)
    return scipy.sparse.csr_array((values, columns, starts)).sorted_indices()


def _ngrams(texts: Sequence[str]) -> tuple[Ints, Ints, Ints]:
    """The hashes of all 4-grams, each text's places among them, and how many each text has."""
    padded = [f" {text} \0".ljust(4) for text in texts]  # the last 4-gram says how a text ends
    codes = np.frombuffer("".join(padded).encode("utf-32-le", "surrogatepass"), np.uint32)
    owners = np.arange(len(texts)).repeat(list(map(len, padded)))
    is_inside = owners[:-3] == owners[3:]
    known, places = _numbered(_mixed(codes[at : len(codes) - 3 + at] for at in range(4))[is_inside])
    held = _distinct(owners[3:][is_inside] << 32 | places)
    return known, held.astype(np.int32), np.bincount(held >> 32)


def _numbered(keys: Ints) -> tuple[Ints, Ints]:
    """The distinct keys and each key's place among them, by hashing: `np.unique` would sort."""
    import pyarrow

    found = pyarrow.array(keys).dictionary_encode()
    return found.dictionary.to_numpy(), found.indices.to_numpy()


def _distinct(keys: Ints) -> Ints:
    ordered = np.sort(keys)
    return np.asarray(ordered[np.diff(ordered, prepend=-1) > 0])


def _mixed(parts: Iterable[Ints]) -> Ints:
    """A 64-bit hash of several numbers."""
    mixed = np.zeros(1, np.uint64)
    for part in parts:
        mixed = (mixed ^ part.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    return mixed.view(np.int64)


def text_points(texts: Sequence[str], only_rare: bool) -> Floats:
    """Points whose products say how much text two rows share."""
    vectors = _ngram_vectors(texts)
    count, rng = vectors.shape[1], random_stream(0, "sketch")
    signs = rng.choice(np.array([-1, 1], np.float32), count)
    if only_rare:
        signs *= np.bincount(vectors.indices) <= _LOCAL_ROWS
    places = np.arange(count, dtype=np.int32), rng.integers(SKETCH_WIDTH, size=count, dtype="i4")
    sketch = scipy.sparse.csr_array((signs, places), shape=(count, SKETCH_WIDTH))
    chunks = (vectors[start : start + 4096] @ sketch for start in range(0, len(texts), 4096))
    return np.concatenate([chunk.toarray() for chunk in chunks])
