"""Array types, and seeded random streams."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probegate.probes.errors import NoDirection

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Arrays = dict[str, NDArray[Any]]
# Results as they are computed: which rows, and arrays with one entry for each of those.
Batches = Iterable[tuple[Sequence[int], Arrays]]


def gathered(batches: Batches) -> Arrays:
    """The batches as whole arrays, in the order of their row numbers."""
    rows, parts = zip(*batches, strict=True)
    order = np.argsort(np.concatenate(rows))
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


def random_stream(seed: int, purpose: str) -> np.random.Generator:
    """Each purpose has its own stream, so no result depends on which checks ran before it."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode())])


def unit(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=-1, keepdims=True)
    if not (lengths > 0).all():
        raise NoDirection("The fitted direction is zero: the probe found nothing to use.")
    return np.asarray(vectors / lengths, dtype=np.float32)
