"""Relabellings that respect groups and folds, and the p-value over them."""

import math

import numpy as np

from probegate.probes.arrays import Floats, Ints
from probegate.probes.data.sample import Sample

SIGNIFICANCE = 0.05
NO_SIGN = 0.25  # above this p, asking for more of the same data would be poor advice


def shuffle_within(blocks: Ints, count: int, rng: np.random.Generator) -> Ints:
    """[count, len(blocks)] permutations that move nothing out of its block."""
    slots = np.argsort(blocks, kind="stable")
    shuffled = np.empty((count, len(blocks)), dtype=np.int64)
    shuffled[:, slots] = np.argsort(blocks + rng.random(shuffled.shape), axis=1)
    return shuffled


class Relabelling:
    """Groups with one label trade it as wholes; in other groups, labels move between the rows.

    Trades stay inside a fold. The folds were stratified on the real labels, and only then do
    permuted labels stand to the folds as the real ones do.
    """

    def __init__(self, sample: Sample, folds: Ints) -> None:
        first_row = np.unique(sample.groups, return_index=True)[1][sample.groups]
        differs = (sample.targets != sample.targets[:, first_row]).any(axis=0)
        is_mixed = np.isin(sample.groups, sample.groups[differs])
        # What moves is a row of a mixed group, or the first row of a pure one.
        self._movers, self._mover_of_row = np.unique(
            np.where(is_mixed, np.arange(len(folds)), first_row), return_inverse=True
        )
        self._blocks = np.where(is_mixed, folds.max() + 1 + sample.groups, folds)[self._movers]
        self._targets = sample.targets

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        """[count, outputs, rows] permuted targets."""
        donors = self._movers[shuffle_within(self._blocks, count, rng)][:, self._mover_of_row]
        return self._targets[:, donors].swapaxes(0, 1)

    def following(self, keys: Floats) -> Floats:
        """[count, outputs, rows]: the highest labels go where `keys` [count, rows] are highest."""
        sums = np.array([np.bincount(self._mover_of_row, values) for values in keys])
        means = sums / np.bincount(self._mover_of_row)
        by_label = np.lexsort((self._targets[0, self._movers], self._blocks))
        by_key = np.lexsort((means, np.broadcast_to(self._blocks, means.shape)))
        donors = self._movers[by_label][np.argsort(by_key, axis=1)][:, self._mover_of_row]
        return self._targets[:, donors].swapaxes(0, 1)

    def smallest_p(self) -> float:
        """The chance of drawing the real labelling again, or its mirror image."""
        labels = np.unique(self._targets[:, self._movers], axis=1, return_inverse=True)[1].ravel()
        log_count, has_mirror = 0.0, True
        for block in np.unique(self._blocks):
            counts = np.bincount(labels[self._blocks == block], minlength=2)
            log_count += math.lgamma(counts.sum() + 1) - sum(math.lgamma(c + 1) for c in counts)
            has_mirror &= len(counts) == 2 and counts[0] == counts[1]
        return min(1.0, (1 + has_mirror) * math.exp(-log_count))


def p_value(observed: float, null: Floats) -> float:
    return float((1 + (null >= observed - 1e-9).sum()) / (1 + len(null)))
