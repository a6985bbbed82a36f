"""The probes that a claim can name. Each is fitted on standardised, class-balanced rows."""

import inspect
import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import ClassVar, Protocol

from probegate.probes.deferred import Tensor, torch
from probegate.probes.errors import StudyError
from probegate.probes.fitting.linear import LinearFit
from probegate.probes.fitting.logistic import solve_logistic
from probegate.probes.fitting.mlp import HIDDEN_UNITS, fit_mlp
from probegate.probes.fitting.sparse import solve_sparse_logistic
from probegate.probes.store.keys import code_version, digest
from probegate.probes.study.claims import Claim, SteeringClaim
from probegate.probes.study.extensions import defined_in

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
class Probe(ABC):
    name: ClassVar[str]  # in a study file
    description: ClassVar[str]  # in the sentence that says what was tested; it may name {k}
    tunes_C: ClassVar[bool] = True  # otherwise C is 1, unless the claim sets it
    is_sparse: ClassVar[bool] = False  # its positive control then plants sparse effects
    units: ClassVar[int] = 1  # how many values a fit computes for each row
    C: tuple[float, ...] = (1.0,)
    k: int = 10
    origin: str = ""  # for the cache: what tells a probe of the user's from any other

    @abstractmethod
    def fit(self, training: Training, rough: bool = False) -> Sequence[Fit]:
        """One fit for each value of C. A rough one may stop after a fixed number of steps."""


class LinearProbe(Probe):
    """One that can give a direction to steer with, and can be exported."""

    @abstractmethod
    def fit(self, training: Training, rough: bool = False) -> Sequence[LinearFit]: ...


class Logistic(LinearProbe):
    name, description = "logistic", "a logistic probe"

    def fit(self, training: Training, rough: bool = False) -> list[LinearFit]:
        weights = training.balanced_weights()
        steps, costs = _ROUGH_L2_STEPS if rough else None, [c * weights for c in self.C]
        return solve_logistic(training.features, training.present, training.labels, costs, steps)


class SparseLogistic(LinearProbe):
    name, description, is_sparse = "l1", "a sparse (L1) logistic probe", True

    def fit(self, training: Training, rough: bool = False) -> list[LinearFit]:
        weights, steps = training.balanced_weights(), _ROUGH_L1_STEPS if rough else None
        problem = training.features, training.labels
        return [solve_sparse_logistic(*problem, c * weights, steps) for c in self.C]


class TopK(LinearProbe):
    name, description, is_sparse = "top_k", "a probe on {k} chosen coordinates", True

    def fit(self, training: Training, rough: bool = False) -> list[LinearFit]:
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
            for setting, fit in enumerate(Logistic(self.C).fit(narrowed, rough)):
                coef[setting, part].scatter_(1, chosen[part], fit.coef[:, 0].float())
                intercept[setting, part] = fit.intercept[:, 0].float()
        return [
            LinearFit(weights.view(n_problems, n_fits, width), bias.view(n_problems, n_fits))
            for weights, bias in zip(coef, intercept, strict=True)
        ]


class MassMean(LinearProbe):
    name, description, tunes_C = "mass_mean", "a mass-mean probe", False

    def fit(self, training: Training, rough: bool = False) -> list[LinearFit]:
        difference, weights = training.mean_difference(), training.balanced_weights()
        midpoint = weights @ training.features / weights.sum(2, keepdim=True)
        return [LinearFit(difference, -(difference * midpoint).sum(2))] * len(self.C)


class Mlp(Probe):
    name, description, tunes_C, units = "mlp", "a small MLP probe", False, HIDDEN_UNITS

    def fit(self, training: Training, rough: bool = False) -> Sequence[Fit]:
        problem = training.features, training.labels, training.balanced_weights()
        return [fit_mlp(*problem, c, _ROUGH_MLP_STEPS if rough else None) for c in self.C]


def probe_for(claim: Claim, extensions: Sequence[ModuleType]) -> Probe:
    """Weights from a file are judged beside a fresh logistic probe."""
    base = LinearProbe if isinstance(claim, SteeringClaim) or claim.site_at(0).pool else Probe
    modules = [sys.modules[__name__], *extensions]
    known = defined_in(modules, base, lambda probe: getattr(probe, "name", None))
    if claim.probe not in known and not claim.has_given_probe:
        weights = ", or the path of weights in a .npy or .safetensors file" * claim.takes_weights
        raise StudyError(f"use {', '.join(map(json.dumps, known))}{weights}")
    chosen: type[Probe] = known.get(claim.probe, Logistic)
    costs = claim.C if chosen.tunes_C or "C" in claim.model_fields_set else (1.0,)
    if chosen in vars(modules[0]).values():
        return chosen(costs, claim.k)
    code = [code_version(Path(inspect.getfile(module))) for module in extensions]
    return chosen(costs, claim.k, digest(chosen.name, code))
