"""The layer sweep: real labels, shuffled labels, Gaussian vectors, and the permutation null."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, cast

import numpy as np

from probegate.probes.arrays import Bools, Floats, Ints, random_stream
from probegate.probes.data.activations import Features, View, token_view
from probegate.probes.data.sample import Sample
from probegate.probes.data.splits import UNSCORED, Split
from probegate.probes.deferred import torch
from probegate.probes.fitting.held_out import held_out_scores
from probegate.probes.fitting.probes import Probe
from probegate.probes.fitting.tokens import held_out_token_scores
from probegate.probes.statistics.metrics import auroc
from probegate.probes.statistics.permutation import Relabelling, shuffle_within

SHUFFLES = 30
_NULL_ELEMENTS = 1 << 22  # of labels fitted at once, which bounds memory at any sample size


@dataclass(frozen=True)
class Selection:
    """Held-out scores of the whole procedure, and what it chose for each tested fold."""

    scores: Floats  # [outputs, rows]
    views: list[int]
    settings: list[int]


@dataclass(frozen=True)
class ProbeSetup:
    """One way of probing one sample: everything that a sweep needs except the features."""

    sample: Sample
    split: Split
    probe: Probe
    seed: int
    device: torch.device

    @property
    def scored_folds(self) -> Ints:
        return self.split.folds_of(self.split.outer)

    def with_C(self, setting: int) -> ProbeSetup:
        return replace(self, probe=replace(self.probe, C=(self.probe.C[setting],)))

    def within(self, rows: Ints) -> ProbeSetup:
        """The same setup, cross-validated on some of the rows alone."""
        sample = self.sample.subset(rows)
        return replace(self, sample=sample, split=sample.split("cross_validation", self.seed))

    def hardest_pair(self) -> tuple[ProbeSetup, Ints]:
        """The same setup on the two rarest classes alone, and their rows."""
        classes = self.sample.class_of_row
        if len(self.sample.targets) == 1:
            return self, np.arange(len(classes))
        pair = np.argsort(list(self.sample.class_units().values()), kind="stable")[:2]
        rows = np.flatnonzero(np.isin(classes, pair))
        both = self.sample.subset(rows)
        sample = replace(both, targets=both.targets[pair[:1]], classes=("other", "rarest"))
        return replace(self, sample=sample, split=self.split.subset(rows)), rows

    def auroc(self, scores: Floats) -> Floats:
        return auroc(scores, self.sample.targets, self.scored_folds)

    def sweep(self, views: Iterable[Features]) -> Iterator[Floats]:
        """For each view, real labels under every training: [settings, trainings, outputs, rows]."""
        return self._held_out(views, self.sample.targets, self.split.trainings)

    def _held_out(
        self, views: Iterable[Features], targets: Floats, trainings: Bools, rough: bool = False
    ) -> Iterator[Floats]:
        for has_tokens, run in groupby(views, lambda view: token_view(view) is not None):
            problem: Any = targets, trainings, self.probe, self.device, rough
            if has_tokens:
                yield from (held_out_token_scores(cast(View, view), *problem) for view in run)
            else:
                yield from held_out_scores(run, *problem)

    def select(self, sweep: Floats, views: Sequence[int] | None = None) -> Selection:
        """For each tested fold, the view and setting that do best on the other folds."""
        views = range(len(sweep)) if views is None else views
        candidates = sweep[list(views)]
        outer = scored_by(candidates, self.split.outer)
        scores = np.zeros_like(outer[0, 0])
        chosen_views, settings = [], []
        for fold, inner in zip(self.split.tested_folds, self.split.inner, strict=True):
            merit = auroc(
                scored_by(candidates, inner), self.sample.targets, self.split.folds_of(inner)
            )
            view, setting = np.unravel_index(merit.round(9).argmax(), merit.shape)
            rows = self.split.folds == fold
            scores[:, rows] = outer[view, setting][:, rows]
            chosen_views.append(views[int(view)])
            settings.append(int(setting))
        return Selection(scores, chosen_views, settings)

    def aurocs(
        self, views: Iterable[Features], targets: Floats | None = None, rough: bool = False
    ) -> Iterator[Floats]:
        """For each view, [settings, labellings]. `targets` is [labellings, outputs, rows]."""
        targets = self.sample.targets[None] if targets is None else targets
        for scores in self._held_out(views, targets, self.split.outer_trainings, rough):
            held_out = scored_by(scores.swapaxes(1, 2), self.split.outer)
            yield auroc(held_out, targets, self.scored_folds)

    def shuffled_targets(self) -> Floats:
        """Rows are shuffled singly within folds, so an AUROC of exactly 0.5 is expected."""
        order = shuffle_within(self.split.folds, SHUFFLES, random_stream(self.seed, "shuffles"))
        return self.sample.targets[:, order].swapaxes(0, 1)

    def gaussian_aurocs(self, layers: Sequence[int], width: int) -> Iterator[Floats]:
        streams = (random_stream(self.seed, f"gaussian vectors at layer {n}") for n in layers)
        shape = len(self.sample.rows), width
        return self.aurocs((rng.standard_normal(shape, np.float32) for rng in streams), rough=True)

    def permuted_targets(self, count: int) -> Iterator[Floats]:
        """The real labels and then so many permutations, as many at a time as can be fitted."""
        relabelling = Relabelling(self.sample, self.split.folds)
        rng = random_stream(self.seed, "permutations")
        size = max(1, _NULL_ELEMENTS // self.sample.targets.size)
        for start in range(0, 1 + count, size):
            targets = relabelling.draw(min(size, 1 + count - start), rng)
            if start == 0:
                targets[0] = self.sample.targets
            yield targets


def scored_by(scores: Floats, scorer: Ints) -> Floats:
    """[..., trainings, outputs, rows] -> [..., outputs, rows], each row from its own training."""
    index = np.maximum(scorer, 0).reshape(*[1] * (scores.ndim - 1), -1)
    return np.where(scorer == UNSCORED, 0, np.take_along_axis(scores, index, axis=-3)[..., 0, :, :])
