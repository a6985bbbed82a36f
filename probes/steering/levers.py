"""What a steering claim applies at its layers, and the ways in which it is applied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from probegate.probes.arrays import Floats, unit
from probegate.probes.fitting.probes import LinearProbe
from probegate.probes.models.interventions import Eraser, Mode
from probegate.probes.statistics.intervals import Interval
from probegate.probes.steering.directions import fit_directions, orthonormal
from probegate.probes.steering.setup import SteeringSetup
from probegate.probes.steering.subspaces import Leace, fit_leace, widened
from probegate.probes.store.store import Store
from probegate.probes.study.claims import SteeringClaim


@dataclass(frozen=True)
class Dose:
    mode: Mode
    scale: float = 1.0
    alpha: float | None = None  # signed; None where something is removed
    eraser: Eraser | None = None

    def pushing(self, sign: int) -> "Dose":
        if self.alpha is None:
            return self
        return Dose(self.mode, sign * self.scale, sign * self.alpha)

    @property
    def name(self) -> str:
        if self.alpha is not None:
            return f"adding α = {self.alpha:+g}"
        return "erasure" if self.eraser else "ablation"


ABLATION = Dose("ablation")
_CLEAR_COSINE = 0.95


@dataclass
class Lever:
    claim: SteeringClaim
    setup: SteeringSetup
    given: Mapping[int, Floats] | None  # by layer, as [rank, width]
    probe: LinearProbe
    store: Store

    @cached_property
    def _training(self) -> list[tuple[Floats, Floats]]:
        rows, sample = self.setup.division.is_training, self.setup.division.sample
        return [(features[rows], sample.targets[0, rows]) for features in self.setup.by_layer]

    def fitted(self, name: str) -> Floats:
        """A field of `Directions`, at all the layers."""
        measure = self.store.measure
        found = [
            measure("directions", fit_directions, *rows, self.probe) for rows in self._training
        ]
        return self.setup.joined([getattr(each, name) for each in found])

    @cached_property
    def vector(self) -> Floats:
        """[layers, rank, width], flattened."""
        claim, setup = self.claim, self.setup
        if self.given is not None:
            parts = [self.given[layer] for layer in setup.layers]
            return (
                setup.joined([p[0] for p in parts])
                if claim.rank == 1
                else unit(np.array(parts)).ravel()
            )
        if claim.direction == "leace":
            return np.concatenate([each.writer for each in self._leace])
        firsts = self.fitted(str(claim.direction))
        if claim.rank == 1:
            return firsts
        if claim.direction == "mean_difference":
            firsts = self.fitted("clear_difference")
        parts = [
            self.store.measure("directions", widened, first, *rows, claim.rank)
            for first, rows in zip(firsts.reshape(-1, setup.width), self._training, strict=True)
        ]
        return np.ravel(parts)

    @property
    def units(self) -> list[Floats]:
        """For each layer, the unit vectors that it has, as [rank, width]."""
        by_layer = self.vector.reshape(len(self.setup.layers), -1, self.setup.width)
        return [unit(parts[parts.any(axis=1)]) for parts in by_layer]

    @cached_property
    def without_chance(self) -> Floats | None:
        """A mean difference less its sampling noise, if that is much of it."""
        if self.claim.direction != "mean_difference" or self.claim.rank > 1:
            return None
        clear = self.fitted("clear_difference")
        return None if unit(clear) @ unit(self.vector) > _CLEAR_COSINE else clear

    def auroc(self, tail: float) -> Interval:
        """How well it reads the label in rows that did not fit it."""
        eraser = self.removal.eraser
        return self.setup.auroc_of(
            eraser.readers if eraser else self.vector, self.claim.resamples, tail, self.store
        )

    @cached_property
    def _leace(self) -> list[Leace]:
        return [self.store.measure("directions", fit_leace, *rows) for rows in self._training]

    @cached_property
    def removal(self) -> Dose:
        if self.claim.direction != "leace":
            return ABLATION
        readers, centres = zip(*((each.reader, each.centre) for each in self._leace), strict=True)
        return Dose(self.claim.when, eraser=Eraser(np.array(readers), np.array(centres)))

    def additions(self, alphas: Sequence[float], mode: Mode | None = None) -> list[Dose]:
        """None if the claim only removes."""
        unit, mode = self.setup.alpha_unit, mode or self.claim.when
        return [Dose(mode, alpha * unit, alpha) for alpha in alphas if not self.claim.only_removes]

    def with_random(self, count: int) -> Floats:
        """The claim's vector, then controls with the same rank, lengths and angles."""
        return np.vstack([self.vector, self.setup.random_like(self.vector, count)])

    def removed_from(self, features: Floats, vector: Floats) -> Floats:
        """What the removal leaves of [rows, layers * width], layer by layer."""
        width, eraser = self.setup.width, self.removal.eraser
        values, parts = features.reshape(len(features), -1, width), vector.reshape(-1, width)
        if eraser is None:
            basis = orthonormal(parts)
            return np.asarray(values - values @ basis.T @ basis).reshape(features.shape)
        along = (values * eraser.readers).sum(axis=2) - eraser.centres
        return np.asarray(values - along[..., None] * parts, np.float32).reshape(features.shape)
