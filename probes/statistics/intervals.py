"""Intervals for AUROC and for paired differences of it, over independent units."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from probegate.probes.arrays import Floats, Ints, random_stream
from probegate.probes.data.sample import Sample, by_first_appearance
from probegate.probes.data.splits import UNSCORED
from probegate.probes.deferred import torch
from probegate.probes.statistics.metrics import rows_by_fold
from probegate.probes.statistics.pairs import WeightedPairs
from probegate.probes.store.keys import digest
from probegate.probes.store.store import Store
from probegate.probes.verdicts import Verdict

TAIL = 0.025
_CHUNK, _CHUNK_CELLS = 1024, 1 << 23  # resamples and draws at a time, which bounds memory


@dataclass(frozen=True)
class Interval:
    estimate: float
    lower: float
    upper: float

    def __str__(self) -> str:
        return f"{self.estimate:.3f} [{self.lower:.3f}, {self.upper:.3f}]"

    @property
    def bounds(self) -> list[float]:
        return [self.lower, self.upper]

    def against(self, threshold: float) -> Verdict:
        """The verdict on a claim that the truth is above the threshold."""
        if self.lower > threshold:
            return Verdict.PASS
        return Verdict.FAIL if self.upper < threshold else Verdict.INCONCLUSIVE


def weakest_link(
    intervals: Sequence[Interval],
    simultaneous: Sequence[Interval],
    thresholds: float | Sequence[float],
) -> tuple[Verdict, int]:
    """The verdict on a claim that several truths all exceed their thresholds, and which decides.

    To pass, every one must, so the plain intervals do. One is enough to fail, so that takes
    intervals that hold simultaneously.
    """
    uppers = np.subtract([interval.upper for interval in simultaneous], thresholds)
    if uppers.min() < 0:
        return Verdict.FAIL, int(uppers.argmin())
    lowers = np.subtract([interval.lower for interval in intervals], thresholds)
    return Verdict.PASS if lowers.min() > 0 else Verdict.INCONCLUSIVE, int(lowers.argmin())


def z_score(tail: float) -> float:
    return NormalDist().inv_cdf(1 - tail)


class Bootstrap:
    """Resamples whole groups within classes. All scores meet the same resamples, so they pair."""

    def __init__(
        self,
        sample: Sample,
        folds: Ints,
        resamples: int,
        seed: int,
        pair: tuple[int, int] | None = None,
        store: Store | None = None,
    ) -> None:
        """With a `pair` of classes, only their rows count, by the difference of their scores."""
        self.fingerprint, self._store = digest(sample, folds, resamples, seed, pair), store
        scored, self._pair = folds != UNSCORED, pair
        if pair is not None:
            scored &= np.isin(sample.class_of_row, pair)
        self._scored, self._folds = scored, folds[scored]
        self._targets = (sample.targets if pair is None else sample.targets[[pair[0]]])[:, scored]
        groups = by_first_appearance(sample.groups[scored])
        classes = np.zeros_like(groups) if sample.is_continuous else sample.class_of_row[scored]
        self._wholes, self._classes = map(by_first_appearance, (sample.wholes[scored], classes))
        self._resamples, self._seed = resamples, seed
        sizes = [effective_units(groups[classes == c]) for c in np.unique(classes)]
        self.units = (min(sizes), sum(sizes) - min(sizes) if len(sizes) > 1 else sizes[0])

    @cached_property
    def _counters(self) -> list[list[WeightedPairs]]:
        wholes, rng = self._wholes, random_stream(self._seed, "bootstrap")
        weights = torch.from_numpy(_resample_groups(wholes, self._classes, self._resamples, rng))
        return [
            [WeightedPairs(rows, values, wholes, weights) for rows in rows_by_fold(self._folds)]
            for values in self._targets
        ]

    @cached_property
    def _pairs(self) -> torch.Tensor:
        return self._count_ordered(self._targets)

    def draws(self, scores: Floats) -> Floats:
        """The AUROC of scores [outputs, rows] as observed, then in each resample.

        For [probes, outputs, rows], it is the mean over those probes.
        """
        if self._store is None:
            return self._draws(scores)
        return self._store.measure("bootstrap", self._draws, scores)

    def _draws(self, scores: Floats) -> Floats:
        if self._pair is not None:
            scores = scores[..., self._pair[:1], :] - scores[..., self._pair[1:], :]
        ordered = self._count_ordered(scores[..., self._scored])
        shares = torch.where(self._pairs > 0, ordered / self._pairs, 0.5).clamp(0, 1)
        mean: Floats = shares.mean(0).numpy()
        return mean

    def _count_ordered(self, scores: Floats) -> torch.Tensor:
        """[outputs, 1 + resamples]: weighted pairs of one fold that the scores put in order."""
        by_output = scores.reshape(-1, *self._targets.shape).swapaxes(0, 1)
        counts = zip(self._counters, by_output, strict=True)
        return torch.stack([torch.stack([c.ordered(own) for c in cs]).sum(0) for cs, own in counts])

    def interval(self, draws: Floats, tail: float = TAIL) -> Interval:
        """The wider of the percentile interval and a score interval that cannot collapse."""
        estimate = float(draws[0])
        low, high = np.quantile(draws[1:], [tail, 1 - tail])
        floor, ceiling = score_interval(estimate, *self.units, tail)
        return Interval(estimate, min(float(low), floor), max(float(high), ceiling))

    def difference(self, draws: Floats, tail: float = TAIL, other_error: float = 0) -> Interval:
        """The interval of a paired difference, never finer than the rarer class can resolve.

        Two probes that agree on m examples may still differ on a share -ln(2 tail) / m of all
        examples, which is worth half as much AUROC. `other_error` is a standard error that
        resampling rows does not see.
        """
        estimate = float(draws[0])
        low, high = np.quantile(draws[1:], [tail, 1 - tail])
        unseen = np.hypot(np.log(2 * tail) / self.units[0] / 2, z_score(tail) * other_error)
        spread = z_score(tail) * draws[1:].std()
        below, above = (
            np.hypot(max(side, spread), unseen) for side in (estimate - low, high - estimate)
        )
        return Interval(estimate, estimate - float(below), estimate + float(above))


def effective_units(groups: Ints) -> float:
    """Kish's effective number of groups: a few large ones among many small count for less."""
    sizes = np.bincount(groups).astype(np.float64)
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def score_interval(estimate: float, m: float, n: float, tail: float) -> tuple[float, float]:
    """The AUROCs that lie within z of their own standard errors from the estimate.

    The variance is Hanley and McNeil's, made symmetric in the classes, for m and n units.
    """
    truth = np.linspace(0, 1, 4001)
    shape = (1 - truth) / (2 - truth) + truth / (1 + truth)
    variance = truth * (1 - truth) * (1 + ((m + n) / 2 - 1) * shape) / (m * n)
    inside = truth[np.abs(truth - estimate) <= z_score(tail) * np.sqrt(variance) + truth[1]]
    return float(inside[0]), float(inside[-1])


def _resample_groups(groups: Ints, classes: Ints, resamples: int, rng: np.random.Generator) -> Ints:
    """How often each group is drawn, as [groups, 1 + resamples]; column 0 is the data as it is."""
    stratum = np.zeros(groups.max() + 1, dtype=np.int64)
    stratum[groups] = classes
    stratum[groups[stratum[groups] != classes]] = -1  # groups that hold several classes
    counts = np.ones((len(stratum), 1 + resamples), dtype=np.uint8)
    for members in (np.flatnonzero(stratum == value) for value in np.unique(stratum)):
        chunk = min(_CHUNK, _CHUNK_CELLS // len(members))
        for start in range(1, 1 + resamples, chunk):
            size = min(chunk, 1 + resamples - start)
            cells = rng.integers(len(members), size=(len(members), size)) * size
            drawn = np.bincount((cells + np.arange(size)).ravel(), minlength=cells.size)
            counts[members, start : start + size] = drawn.reshape(cells.shape)
    return counts
