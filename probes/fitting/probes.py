"""The probes that a claim can name. Each is fitted on standardised, class-balanced rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from probegate.probes.fitting.linear import LinearFit
from probegate.probes.fitting.logistic import solve_logistic
from probegate.probes.fitting.mlp import HIDDEN_UNITS, fit_mlp
from probegate.probes.fitting.sparse import solve_sparse_logistic

# A permutation test is exact for any statistic that treats real and permuted labels alike, so
# its thousands of fits stop after a fixed number of steps, when their ranking has settled.
_ROUGH_L2_STEPS = 5
_ROUGH_L1_STEPS = 60
_ROUGH_MLP_STEPS = 50
_GATHER_ELEMENTS = 1 << 24


class Fit(Protocol):
    def scores(self, points: Tensor) -> Tensor:
        """[problems, fits, points], positive where the positive class is the likelier."""


@dataclass(frozen=True)
class Training:
    features: Tensor  # [problems, rows, width], standardised
    present: Tensor  # [problems, rows], 0 on padding
    labels: Tensor  # [problems, fits, rows], from 0 to 1

    def balanced_weights(self) -> Tensor:
        present = self.present[:, None]
        rate = (self.labels * present).sum(2, keepdim=True) / present.sum(2, keepdim=True)
        rate = rate.clamp(1e-6, 1 - 1e-6)
        return torch.lerp(0.5 / (1 - rate), 0.5 / rate, self.labels).mul_(present)

    def mean_difference(self) -> Tensor:
        """[problems, fits, width]: the positive class's mean minus the other's."""
        signed = self.balanced_weights() * (2 * self.labels - 1)
        return signed @ self.features * (2 / self.present.sum(1))[:, None, None]


@dataclass(frozen=True)
class Probe:
    kind: str = "logistic"
    C: tuple[float, ...] = (1.0,)
    k: int = 10

    @property
    def units(self) -> int:
        """How many values a fit computes for each row."""
        return HIDDEN_UNITS if self.kind == "mlp" else 1

    def fit(self, training: Training, rough: bool = False) -> Sequence[Fit]:
        """One fit for each value of C."""
        if self.kind != "mlp":
            return self.fit_linear(training, rough)
        problem = training.features, training.labels, training.balanced_weights()
        return [fit_mlp(*problem, c, _ROUGH_MLP_STEPS if rough else None) for c in self.C]

    def fit_linear(self, training: Training, rough: bool = False) -> list[LinearFit]:
        if self.kind == "top_k":
            return self._fit_top_k(training, rough)
        weights = training.balanced_weights()
        if self.kind == "mass_mean":
            difference = training.mean_difference()
            midpoint = weights @ training.features / weights.sum(2, keepdim=True)
            return [LinearFit(difference, -(difference * midpoint).sum(2))] * len(self.C)
        if self.kind == "l1":
            steps = _ROUGH_L1_STEPS if rough else None
            return [
                solve_sparse_logistic(training.features, training.labels, c * weights, steps)
                for c in self.C
            ]
        steps, costs = _ROUGH_L2_STEPS if rough else None, [c * weights for c in self.C]
        return solve_logistic(training.features, training.present, training.labels, costs, steps)

    def _fit_top_k(self, training: Training, rough: bool) -> list[LinearFit]:
        """Every label vector picks its own coordinates, and so becomes a problem of its own."""
        difference = training.mean_difference()
        n_problems, n_fits, width = difference.shape
        chosen = difference.abs().topk(min(self.k, width)).indices.flatten(0, 1)
        owner = torch.arange(n_problems, device=chosen.device).repeat_interleave(n_fits)
        labels = training.labels.flatten(0, 1)[:, None]
        coef = difference.new_zeros(len(self.C), len(chosen), width)
        intercept = difference.new_zeros(len(self.C), len(chosen))
        size = max(1, _GATHER_ELEMENTS // (chosen.shape[1] * labels.shape[2]))
        for start in range(0, len(chosen), size):
            part = slice(start, start + size)
            features = training.features.mT[owner[part, None], chosen[part]].mT
            narrowed = Training(features, training.present[owner[part]], labels[part])
            for setting, fit in enumerate(Probe("logistic", self.C).fit_linear(narrowed, rough)):
                coef[setting, part].scatter_(1, chosen[part], fit.coef[:, 0].float())
                intercept[setting, part] = fit.intercept[:, 0].float()
        return [
            LinearFit(weights.view(n_problems, n_fits, width), bias.view(n_problems, n_fits))
            for weights, bias in zip(coef, intercept, strict=True)
        ]
