"""Pairs of rows that belong together, and the groups that they make."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import scipy

from probegate.probes.arrays import Ints

SMALL_CLUSTER = 12  # a larger one may be a shared passage or a topic, and not one item


def neighbours(n_rows: int, pairs: Ints) -> scipy.sparse.csr_array:
    """[rows, rows]: whether the two are a pair, either way round."""
    graph = scipy.sparse.coo_array((np.ones(len(pairs), bool), pairs.T), shape=(n_rows, n_rows))
    return (graph + graph.T).tocsr()


def join_groups(n_rows: int, pairs: Ints) -> Ints:
    """A group number for each row, such that the rows of every pair share one."""
    found = scipy.sparse.csgraph.connected_components(neighbours(n_rows, pairs), directed=False)
    return np.asarray(found[1], dtype=np.int64)


def equal_pairs(keys: Sequence[Hashable | None]) -> Ints:
    """Each row paired with the first row that has its key. None equals nothing."""
    first: dict[Hashable, int] = {}
    pairs = [(first.setdefault(key, row), row) for row, key in enumerate(keys) if key is not None]
    return np.array([pair for pair in pairs if pair[0] != pair[1]], dtype=np.int64).reshape(-1, 2)
