"""The layer sweep: real labels, shuffled labels, Gaussian vectors, and the permutation null."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from probegate.probes.arrays import Floats, Ints, random_stream
from probegate.probes.data.activations import Activations
from probegate.probes.data.sample import Sample
from probegate.probes.data.splits import UNSCORED, Split
from probegate.probes.fitting.held_out import held_out_scores
from probegate.probes.fitting.probes import Probe
from probegate.probes.progress import progress_bar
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
class Probing:
    """One way of probing one sample: everything that a sweep needs except the features."""

    sample: Sample
    split: Split
    probe: Probe
    seed: int
    device: torch.device

    @property
    def scored_folds(self) -> Ints:
        return self.split.folds_of(self.split.outer)

    def within(self, rows: Ints) -> "Probing":
        """The same probing, cross-validated on some of the rows alone."""
        sample = self.sample.subset(rows)
        return replace(self, sample=sample, split=sample.split("cross_validation", self.seed))

    def auroc(self, scores: Floats) -> Floats:
        return auroc(scores, self.sample.targets, self.scored_folds)

    def read(self, activations: Activations, layers: Sequence[int], stage: str) -> Iterator[Floats]:
        with progress_bar(stage, len(layers), "layer") as bar:
            for layer in layers:
                yield activations.layer(layer, self.sample.rows)
                bar.update()

    def sweep(self, views: Iterable[Floats]) -> Floats:
        """Real labels under every training: [views, settings, trainings, outputs, rows]."""
        scores = held_out_scores(
            views, self.sample.targets, self.split.trainings, self.probe, self.device
        )
        return np.stack(list(scores))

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

    def aurocs_of(self, views: Iterable[Floats], targets: Floats, rough: bool = False) -> Floats:
        """[views, settings, labellings] for targets [labellings, outputs, rows]."""
        trainings = self.split.outer_trainings
        every_view = held_out_scores(views, targets, trainings, self.probe, self.device, rough)
        return np.stack(
            [
                auroc(
                    scored_by(scores.swapaxes(1, 2), self.split.outer), targets, self.scored_folds
                )
                for scores in every_view
            ]
        )

    def shuffled_aurocs(self, views: Iterable[Floats]) -> Floats:
        """[views, shuffles]. Rows are shuffled singly within folds, so exactly 0.5 is expected."""
        order = shuffle_within(self.split.folds, SHUFFLES, random_stream(self.seed, "shuffles"))
        targets = self.sample.targets[:, order].swapaxes(0, 1)
        by_setting = self.aurocs_of(views, targets, rough=True)
        return np.asarray(by_setting.mean(axis=1))

    def gaussian_aurocs(self, n_layers: int, width: int) -> Floats:
        rng = random_stream(self.seed, "gaussian vectors")
        shape = (len(self.sample.rows), width)
        views = (rng.standard_normal(shape, dtype=np.float32) for _ in range(n_layers))
        by_setting = self.aurocs_of(views, self.sample.targets[None], rough=True)
        return np.asarray(by_setting.mean(axis=(1, 2)))

    def permuted_maxima(
        self, activations: Activations, layers: Sequence[int], count: int
    ) -> Floats:
        """The best AUROC over layers and settings: first for real labels, then each permutation."""
        relabelling = Relabelling(self.sample, self.split.folds)
        rng = random_stream(self.seed, "permutations")
        size = max(1, _NULL_ELEMENTS // self.sample.targets.size)
        maxima = []
        for start in range(0, 1 + count, size):
            targets = relabelling.draw(min(size, 1 + count - start), rng)
            if start == 0:
                targets[0] = self.sample.targets
            views = self.read(activations, layers, "permutations")
            maxima.append(self.aurocs_of(views, targets, rough=True).max(axis=(0, 1)))
        return np.concatenate(maxima)


def scored_by(scores: Floats, scorer: Ints) -> Floats:
    """[..., trainings, outputs, rows] -> [..., outputs, rows], each row from its own training."""
    index = np.maximum(scorer, 0).reshape(*[1] * (scores.ndim - 1), -1)
    return np.where(scorer == UNSCORED, 0, np.take_along_axis(scores, index, axis=-3)[..., 0, :, :])
