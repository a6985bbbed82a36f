"""Finds stretches of a file whose rows are alike, such as the turns of one conversation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probegate.probes.arrays import Floats, Ints
from probegate.probes.data.duplicates import unit_rows
from probegate.probes.data.similar_texts import text_points

_TESTED_ROWS = 2048
_LEAST_ROWS = 16
_Z = 4.0
# Cosines from which neighbours count as alike, in their activations and in their rarer text.
_ALIKE_VECTORS, _ALIKE_TEXTS = 0.03, 0.1


@dataclass(frozen=True)
class FileOrder:
    """The rows of one source, in the order of its file."""

    classes: Ints
    codes: Floats  # [rows, outputs]: the centred labels

    def blocks(self, texts: Sequence[str], points: Floats | None) -> Ints:
        """Rows that count as one item. Without drift, each has a number of its own.

        A file that is sorted by topic drifts in its prompts and so in its activations. There the
        prompts decide what is one item, as they do when the study runs the model itself.
        """
        if texts:
            rare = class_residuals(text_points(texts, only_rare=True), self.classes)
            if reach := self._reach(rare, _ALIKE_TEXTS):
                return _cut(rare, reach)
        if points is None or (texts and self._prompts_drift(texts)):
            return np.arange(len(self.classes))
        return self.stretches(points, len(points))

    def stretches(self, points: Floats, longest_reach: int) -> Ints:
        """Runs of alike activations."""
        residuals = unit_rows(class_residuals(points, self.classes))
        reach = min(self._reach(residuals, _ALIKE_VECTORS), longest_reach)
        return _cut(residuals, reach) if reach else np.arange(len(points))

    def _prompts_drift(self, texts: Sequence[str]) -> bool:
        return self._reach(class_residuals(text_points(texts, False), self.classes), 0) > 0

    def _reach(self, residuals: Floats, least: float) -> int:
        """A long file is tested twice: at its start, and on rows from all along it."""
        reaches = [0]
        for stride in {1, 1 + (len(residuals) - 1) // _TESTED_ROWS}:
            rows = slice(0, stride * _TESTED_ROWS, stride)
            if len(residuals) >= _LEAST_ROWS:
                likeness = _likeness(residuals[rows], self.classes[rows])
                reaches.append(stride * _leaking_distance(likeness, self.codes[rows], least))
        return max(reaches)


def class_residuals(points: Floats, classes: Ints) -> Floats:
    residuals = points.copy()
    for label in np.unique(classes):
        residuals[classes == label] -= points[classes == label].mean(axis=0)
    return residuals


def _likeness(residuals: Floats, classes: Ints) -> Floats:
    """Products of rows, less the slight unlikeness that taking out a class's mean leaves."""
    likeness: Floats = residuals @ residuals.T
    np.fill_diagonal(likeness, 0)
    members = np.equal.outer(classes, np.unique(classes)).astype(likeness.dtype)
    sizes = members.sum(axis=0)
    usual = members.T @ likeness @ members / (np.outer(sizes, sizes) - np.diag(sizes)).clip(min=1)
    likeness -= members @ usual @ members.T
    np.fill_diagonal(likeness, 0)
    return likeness


def _leaking_distance(likeness: Floats, codes: Floats, least: float) -> int:
    """How far apart, as a power of two, rows still leak into each other; 0 if they never do.

    Alike neighbours leak only if their labels run in streaks or alternate too, so it is the
    product of both likenesses that is tested.
    """
    spread, agreement = likeness.std(), codes @ codes.T
    reach, distance = 0, 1
    while 4 * distance <= len(codes):
        lags = range(distance // 2 + 1, distance + 1)
        alike, agree = (
            np.concatenate([table.diagonal(lag) for lag in lags]) for table in (likeness, agreement)
        )
        bar = max(_Z * spread * np.linalg.norm(agree), least * np.abs(agree).sum())
        if abs(alike @ agree) > bar and alike.mean() > 0:
            reach = distance
        elif reach:
            break
        distance *= 2
    return reach


def _cut(residuals: Floats, reach: int) -> Ints:
    """Blocks of up to three times the reach, which end where the two sides are least alike."""
    count, side = len(residuals), max(1, reach // 2)
    sums = np.cumsum(np.pad(residuals, ((side + 1, side), (0, 0))), axis=0)
    before, after = sums[side:-side] - sums[: -2 * side], sums[2 * side :] - sums[side:-side]
    ties = np.einsum("ij,ij->i", before, after)
    starts, start = np.zeros(count, dtype=np.int64), 0
    while start + 3 * reach < count:
        start += side + 1 + int(ties[start + side + 1 : start + 3 * reach + 1].argmin())
        starts[start] = 1
    return starts.cumsum()
