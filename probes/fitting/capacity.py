"""The capacity sweep: the top K coordinates against random sets of K."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probegate.probes.arrays import Bools, Floats, Ints, random_stream
from probegate.probes.data.activations import Features
from probegate.probes.deferred import Tensor, torch
from probegate.probes.fitting.held_out import BATCH_ELEMENTS, Scaler, as_labels
from probegate.probes.fitting.logistic import solve_logistic
from probegate.probes.fitting.probes import Training
from probegate.probes.fitting.sweep import ProbeSetup, Selection
from probegate.probes.memory import ONE_FIT, backing_off

SIZES = (5, 10, 20, 50, 100, 200)
RANDOM_SETS = 50
_LEAST_VARIANCE = 1e-6


def capacity_sizes(width: int) -> list[int]:
    return [k for k in SIZES if k < width] or [max(1, width // 2)]


@dataclass(frozen=True)
class Capacity:
    """Held-out scores."""

    top: Floats  # [sizes, outputs, rows]
    random: Floats  # [sizes, sets, outputs, rows]


def capacity_sweep(
    setup: ProbeSetup, views: Sequence[Features], chosen: Selection, sizes: Sequence[int]
) -> Capacity:
    """Each tested fold is scored in the view and at the C that were chosen for it, without it."""
    targets, split, device = setup.sample.targets, setup.split, setup.device
    scores = np.zeros((len(sizes), 1 + RANDOM_SETS, *targets.shape), dtype=np.float32)
    choices = list(zip(chosen.views, chosen.settings, strict=True))
    for index, setting in dict.fromkeys(choices):
        folds = [fold for fold, choice in enumerate(choices) if choice == (index, setting)]
        view, c = np.asarray(views[index]), setup.probe.C[setting]
        sets, features = _random_sets(view, sizes, setup.seed), torch.from_numpy(view).to(device)
        for output, values in enumerate(targets):
            together = _Folds(features, values, split.trainings[folds], c)
            for size, random_sets in enumerate(sets):
                for fold, by_set in zip(folds, together.scores(random_sets), strict=True):
                    tested = split.outer == fold
                    scores[size, :, output][:, tested] = by_set[:, tested]
    return Capacity(scores[:, 0], scores[:, 1:])


def _random_sets(view: Floats, sizes: Sequence[int], seed: int) -> list[Ints]:
    """Of coordinates that vary, since dead ones would make any choice look good."""
    rng, is_dead = random_stream(seed, "random features"), (view == view[0]).all(axis=0)
    alive_first = np.argsort(is_dead, kind="stable")
    pools = [alive_first[: max(k, int((~is_dead).sum()))] for k in sizes]
    return [
        np.array([rng.choice(pool, k, replace=False) for _ in range(RANDOM_SETS)])
        for pool, k in zip(pools, sizes, strict=True)
    ]


class _Folds:
    """Several trainings on one layer, as fits that share its rows and so one factorisation.

    A held-out row has no weight. Standardising on a training's own rows is the same as weighing
    each coordinate's penalty by its variance there.
    """

    def __init__(self, features: Tensor, values: Floats, trainings: Bools, c: float) -> None:
        present = torch.from_numpy(trainings).to(features)
        self._all_rows = torch.ones_like(present[:1])
        scaled = Scaler.fit(features[None], self._all_rows)(features[None])
        targets = torch.from_numpy(values).to(features.device).expand(len(present), 1, -1)
        training = Training(scaled, present, as_labels(targets, present))
        shares = present / present.sum(dim=1, keepdim=True)
        variances = shares @ scaled[0].square() - (shares @ scaled[0]).square()
        is_constant = variances < _LEAST_VARIANCE
        self._penalties = variances.masked_fill(is_constant, 1)  # any penalty keeps these at 0
        self._merit = training.mean_difference()[:, 0].abs() * self._penalties.rsqrt()
        self._columns = scaled[0].T.contiguous()
        self._labels = training.labels.transpose(0, 1)
        self._costs = c * training.balanced_weights().transpose(0, 1)

    def scores(self, random_sets: Ints) -> Floats:
        """[trainings, sets, rows]: first on each training's own top K, then on these sets."""
        top = self._merit.topk(random_sets.shape[1]).indices
        sets = torch.cat([top, torch.from_numpy(random_sets).to(top.device)])
        size = max(1, BATCH_ELEMENTS[sets.device.type] // (sets.shape[1] * self._columns.shape[1]))
        batches = [range(len(sets))[start : start + size] for start in range(0, len(sets), size)]
        parts = backing_off(batches, lambda chosen: self._fit(sets[chosen]), ONE_FIT)
        logits = torch.cat([part for _, part in parts]).transpose(0, 1)
        own = logits[:, : len(top)].diagonal().T
        return torch.cat([own[:, None], logits[:, len(top) :]], dim=1).cpu().numpy()

    def _fit(self, sets: Tensor) -> Tensor:
        features = self._columns[sets].mT
        labels, penalties = self._labels.expand(len(sets), -1, -1), self._penalties[:, sets]
        present = self._all_rows.expand(len(sets), -1)
        (fit,) = solve_logistic(
            features, present, labels, [self._costs], penalties=penalties.transpose(0, 1)
        )
        return fit.scores(features)


def source_grade(auroc: float, gap: float) -> str:
    """The grade of the write-up that proposed this baseline, for comparison only."""
    for grade, min_auroc, min_gap in (("A", 0.8, 0.2), ("B", 0.7, 0.1), ("C", 0.55, 0.05)):
        if auroc >= min_auroc and gap >= min_gap:
            return grade
    return "D"
