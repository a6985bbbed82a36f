"""Array types, and seeded random streams."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Arrays = dict[str, NDArray[Any]]


def random_stream(seed: int, purpose: str) -> np.random.Generator:
    """Each purpose has its own stream, so no result depends on which checks ran before it."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode())])
