"""AUROC and accuracy of held-out scores."""

from collections.abc import Iterator

import numpy as np
import scipy  # its submodules load on first use

from probegate.probes.arrays import Floats, Ints
from probegate.probes.data.splits import UNSCORED

_FEW_ROWS = 500  # of a fold; up to here it is quicker to look at every pair


def rows_by_fold(folds: Ints) -> Iterator[Ints]:
    for fold in np.unique(folds[folds != UNSCORED]):
        yield np.flatnonzero(folds == fold)


def auroc(scores: Floats, targets: Floats, folds: Ints) -> Floats:
    """The share of pairs with different targets that the scores put in order; a tie is half.

    `scores` and `targets` are [..., outputs, rows]; the result is the mean over outputs. Only
    rows of one fold are compared, since each fold is scored by a probe with its own scale and
    intercept. For a continuous target this is the concordance index.
    """
    is_binary = bool(((targets == 0) | (targets == 1)).all())
    count_pairs = _count_by_rank if is_binary else _count_each_pair
    counts = [count_pairs(scores[..., rows], targets[..., rows]) for rows in rows_by_fold(folds)]
    ordered, pairs = (np.sum(part, axis=0) for part in zip(*counts, strict=True))
    result: Floats = np.where(pairs > 0, ordered / np.maximum(pairs, 1), 0.5).mean(axis=-1)
    return result


def _count_by_rank(scores: Floats, labels: Floats) -> tuple[Floats, Floats]:
    """Mann-Whitney's U from two plain sorts, which is several times faster than ranking.

    The label rides in the lowest bit of an integer that sorts as the score does. One sort breaks
    ties in favour of positives and the other against, so their mean counts a tie as half.
    """
    bits = scores.astype(np.float32).view(np.int32).astype(np.int64)
    keys = np.where(bits < 0, -(bits & 0x7FFFFFFF), bits) * 2 + labels.astype(np.int64)
    is_positive = (np.sort(keys, axis=-1) & 1) + (~np.sort(keys ^ 1, axis=-1) & 1)
    n_rows, positives = labels.shape[-1], labels.sum(axis=-1, dtype=np.float64)
    rank_sum = is_positive @ np.arange(n_rows) / 2
    return rank_sum - positives * (positives - 1) / 2, positives * (n_rows - positives)


def _count_each_pair(scores: Floats, targets: Floats) -> tuple[Floats, Floats]:
    if targets.shape[-1] > _FEW_ROWS:
        return np.vectorize(_count_by_kendall, signature="(n),(n)->(),()")(scores, targets)  # type: ignore[no-any-return]
    ordered, pairs = np.zeros(np.broadcast_shapes(scores.shape, targets.shape)[:-1]), 0
    for row in range(targets.shape[-1]):
        below = targets < targets[..., row, None]
        ordered += ((1 + np.sign(scores[..., row, None] - scores)) * below).sum(axis=-1) / 2
        pairs += below.sum(axis=-1)
    return ordered, np.asarray(pairs, dtype=np.float64)


def _count_by_kendall(scores: Floats, targets: Floats) -> tuple[float, float]:
    """Kendall's tau is the pairs in order less those out of order, over a known scale."""
    sizes = (np.unique(values, return_counts=True)[1] for values in (scores, targets))
    untied, pairs = (float(len(scores) ** 2 - each @ each) / 2 for each in sizes)
    tau = scipy.stats.kendalltau(scores, targets).statistic if untied and pairs else 0
    return (pairs + tau * (untied * pairs) ** 0.5) / 2, pairs


def accuracies(scores: Floats, classes: Ints, folds: Ints) -> tuple[float, float]:
    """Accuracy and balanced accuracy of scores [outputs, rows]."""
    scored = folds != UNSCORED
    predicted = scores[0] > 0 if len(scores) == 1 else scores.argmax(axis=0)
    right, truth = (predicted == classes)[scored], classes[scored]
    return float(right.mean()), float(np.mean([right[truth == c].mean() for c in np.unique(truth)]))


def majority_rate(classes: Ints, folds: Ints) -> float:
    scored = classes[folds != UNSCORED]
    return float(np.bincount(scored).max() / len(scored))


def chance_spread(targets: Floats, folds: Ints) -> float:
    """The standard deviation of `auroc` for unrelated scores, at the noisiest output."""
    spreads = []
    for values in targets:
        pairs = variance = 0.0
        for rows in rows_by_fold(folds):
            n, ties = len(rows), np.unique(values[rows], return_counts=True)[1].astype(np.float64)
            pairs += (n**2 - (ties**2).sum()) / 2
            variance += (n**2 * (2 * n + 3) - (ties**2 * (2 * ties + 3)).sum()) / 72  # Jonckheere
        spreads.append(np.sqrt(variance) / pairs if pairs else 0.5)
    return float(max(spreads))
