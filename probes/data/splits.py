"""Seeded, grouped, stratified splits, nested so that no choice sees the rows that score it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from probegate.probes.arrays import Bools, Ints

UNSCORED = -1
MAX_FOLDS = 5
MIN_FOLDS = 3  # one to score, one to choose by, one to train on


@dataclass(frozen=True)
class Split:
    """Rows fall into folds; a training is a set of folds that one probe is fitted on.

    `outer` and `inner` say, for each row, which training scores it (or UNSCORED). The first
    `len(tested_folds)` trainings are the outer ones. `inner[i]` scores the rows that choose the
    layer and C for `tested_folds[i]`, by probes that never saw that fold.
    """

    scheme: str
    folds: Ints  # [rows]
    trainings: Bools  # [trainings, rows]
    tested_folds: Sequence[int]
    outer: Ints  # [rows]
    inner: Ints  # [tested folds, rows]

    @property
    def outer_trainings(self) -> Bools:
        return self.trainings[: len(self.tested_folds)]

    def subset(self, rows: Ints) -> "Split":
        arrays = {name: getattr(self, name) for name in ("folds", "trainings", "outer", "inner")}
        return replace(self, **{name: values[..., rows] for name, values in arrays.items()})

    def folds_of(self, scorer: Ints) -> Ints:
        """Fold numbers, with UNSCORED for the rows that `scorer` leaves out."""
        return np.where(scorer == UNSCORED, UNSCORED, self.folds)


def assign_folds(
    strata: Ints, groups: Ints, shares: Sequence[float], rng: np.random.Generator
) -> Ints:
    """Deals whole groups, largest first, to the fold that most lacks their strata."""
    counts = np.zeros((groups.max() + 1, strata.max() + 1))
    np.add.at(counts, (groups, strata), 1)
    sizes = counts.sum(axis=1)
    weights = counts / np.maximum(counts.sum(axis=0), 1)
    shuffled = rng.permutation(len(counts))
    filled = np.zeros((len(shares), counts.shape[1]))
    fold_of_group = np.zeros(len(counts), dtype=np.int64)
    share = np.asarray(shares)
    for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        crowding = (filled + weights[group] / 2) @ weights[group] / share
        # Ties go to the emptiest fold, so that the strata's remainders do not pile up in one.
        fold = np.lexsort(((filled.sum(axis=1) / share).round(12), crowding.round(15)))[0]
        fold_of_group[group] = fold
        filled[fold] += weights[group]
    return fold_of_group[groups]


def nested_cross_validation(folds: Ints) -> Split:
    """Leaving out folds {i, j} serves i's inner loop on j, and j's on i: half the usual fits."""
    n_folds = int(folds.max()) + 1
    pairs = list(combinations(range(n_folds), 2))
    left_out = [(fold,) for fold in range(n_folds)] + pairs
    training_without = np.full((n_folds, n_folds), UNSCORED)
    for index, (i, j) in enumerate(pairs, start=n_folds):
        training_without[i, j] = training_without[j, i] = index
    return Split(
        scheme=f"nested {n_folds}-fold cross-validation",
        folds=folds,
        trainings=np.array([~np.isin(folds, without) for without in left_out]),
        tested_folds=range(n_folds),
        outer=folds,
        inner=training_without[:, folds],
    )


def holdout(folds: Ints) -> Split:
    """Folds 0, 1 and 2 are the training, validation and test rows."""
    return Split(
        scheme="70/15/15 holdout",
        folds=folds,
        trainings=(folds == 0)[None],
        tested_folds=[2],
        outer=np.where(folds == 2, 0, UNSCORED),
        inner=np.where(folds == 1, 0, UNSCORED)[None],
    )
