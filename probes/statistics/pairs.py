"""Counts the pairs of rows that scores put in order, under many weightings of the rows at once."""

from collections.abc import Iterator

import numpy as np

from probegate.probes.arrays import Floats, Ints
from probegate.probes.deferred import Tensor, torch

_EXACT_GROUPS = 256
_CHUNK_CELLS = 1 << 22  # of weights as floats


class WeightedPairs:
    """Of one fold and one target. A pair counts the product of its weights, and half for a tie.

    The count is exact while the pairs' upper rows lie in at most 256 groups. Beyond that, a group
    with under 1 / 256 of them enters by the first-order terms that DeLong's variance rests on. That
    keeps the time linear in the rows, and leaves out a share of the variance of that order.
    """

    def __init__(self, rows: Ints, targets: Floats, groups: Ints, weights: Tensor) -> None:
        """`weights` is [groups, weightings]."""
        ranks = np.unique(targets[rows], return_inverse=True)[1]
        is_upper, is_lower = ranks > 0, ranks < ranks.max()
        self._upper, self._lower, self._weights = rows[is_upper], rows[is_lower], weights
        self._ranks = ranks[is_upper], ranks[is_lower]
        self._groups = groups
        named, group, sizes = np.unique(
            groups[self._upper], return_inverse=True, return_counts=True
        )
        by_size = np.argsort(-sizes, kind="stable")
        is_exact = (sizes * _EXACT_GROUPS >= len(group)) | (len(sizes) <= _EXACT_GROUPS)
        self._bundle = np.argsort(by_size)[group].clip(max=is_exact.sum())
        self._is_rest = ~is_exact[group]
        self._of_bundles = weights[named[by_size[: is_exact.sum()]]].float()
        if len(rest := self._upper[self._is_rest]):
            self._of_bundles = torch.cat([self._of_bundles, self._mean_weight(rest)])
            self._lower_weight = self._mean_weight(self._lower)

    def _mean_weight(self, rows: Ints) -> Tensor:
        return self._weighted(np.ones((len(rows), 1), np.float32), rows) / len(rows)

    def _weighted(self, values: Floats, rows: Ints) -> Tensor:
        """[columns, weightings]: the weighted sums of values [rows, columns]."""
        size = 1 + _CHUNK_CELLS // self._weights.shape[1]
        columns = torch.from_numpy(values.T.copy())
        total = torch.zeros(len(columns), self._weights.shape[1])
        for part in (slice(start, start + size) for start in range(0, len(rows), size)):
            total.addmm_(columns[:, part], self._weights[self._groups[rows[part]]].float())
        return total

    def ordered(self, scores: Floats) -> Tensor:
        """[weightings]: the mean count over scores of [probes, rows of the sample]."""
        if not len(self._upper):
            return torch.zeros(self._weights.shape[1], dtype=torch.float64)
        above = np.zeros((len(self._lower), len(self._of_bundles)), np.float32)  # twice, by bundle
        below = np.zeros(len(self._upper), np.float32)
        for values in scores:
            for upper, lower, ours, theirs, span in self._halvings(values):
                order = np.argsort(ours)
                counts = np.zeros((len(order) + 1, above.shape[1]), np.float32)
                counts[1 + np.arange(len(order)), self._bundle[upper][order]] = 1
                np.cumsum(counts, axis=0, out=counts)
                left, right, _, end = _places(ours[order], theirs, span)
                above[lower] += 2 * counts[end] - counts[left] - counts[right]
                if self._is_rest.any():
                    left, right, start, _ = _places(np.sort(theirs), ours, span)
                    below[upper] += left + right - 2 * start
        beaten = self._weighted(above, self._lower)
        total = beaten.mul_(self._of_bundles).sum(0, dtype=torch.float64)
        if len(rest := below[self._is_rest]):
            spread = self._weighted((rest - rest.mean())[:, None], self._upper[self._is_rest])
            total += (spread * self._lower_weight)[0]
        return total / (2 * len(scores))

    def _halvings(self, scores: Floats) -> Iterator[tuple[Ints, Ints, Ints, Ints, int]]:
        """Every pair meets once: at the highest bit in which the ranks of its targets differ.

        For each bit, yields the upper and the lower rows, and keys for both that sort by the higher
        bits and then by score. Two classes have one bit.
        """
        both = np.unique(np.r_[scores[self._upper], scores[self._lower]], return_inverse=True)[1]
        (high, low), span = self._ranks, len(both)
        for bit in range(int(high.max()).bit_length()):
            upper, lower = np.flatnonzero(high >> bit & 1), np.flatnonzero(~low >> bit & 1)
            ours = (high[upper] >> bit + 1) * span + both[upper]
            yield upper, lower, ours, (low[lower] >> bit + 1) * span + both[len(high) + lower], span


def _places(ordered: Ints, keys: Ints, span: int) -> Ints:
    """Where each key's ties begin and end among the ordered ones, and where its span does."""
    start = keys - keys % span
    return np.searchsorted(ordered, [keys, keys + 1, start, start + span])
