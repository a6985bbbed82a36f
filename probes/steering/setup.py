"""Which rows fit a direction, which choose its layer, and which test it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from probegate.probes.arrays import Bools, Floats, Ints, random_stream, unit
from probegate.probes.data.sample import Sample
from probegate.probes.data.splits import UNSCORED
from probegate.probes.errors import TooLittleData
from probegate.probes.statistics.intervals import Bootstrap, Interval
from probegate.probes.steering.directions import rotations
from probegate.probes.store.store import Store

LEAST_PROMPTS = 5
_TRAINING_SHARE = 0.6
_CHOOSING_SHARE = 0.3  # of the training rows
_CHOOSING_PER_CLASS = 12


@dataclass(frozen=True)
class Division:
    """Of the sample's rows. No group has rows both in training and among those that are steered."""

    sample: Sample
    is_training: Bools
    rows: Ints  # to be steered
    seed: int

    @cached_property
    def is_held_out(self) -> Bools:
        return ~np.isin(self.sample.groups, self.sample.groups[self.is_training])

    def for_choosing(self) -> "Division":
        """Within the training rows, so that the steered ones stay fresh."""
        rows, fits = np.flatnonzero(self.is_training), np.zeros_like(self.is_training)
        fits[rows] = self.sample.subset(rows).training_rows(1 - _CHOOSING_SHARE, self.seed)
        inner = replace(self, is_training=fits)
        return inner.steering(self.is_training & ~fits, _CHOOSING_PER_CLASS, "choosing the layer")

    def steering(self, among: Bools, per_class: int, purpose: str) -> "Division":
        """One row of each group is steered, and up to so many of each class."""
        if not self.is_training.any():
            raise TooLittleData("No row is left to fit the direction on.")
        self.sample.subset(np.flatnonzero(self.is_training)).require_units(least=1)
        rows = self.sample.one_of_each_group(among, random_stream(self.seed, "prompts"))
        classes = self.sample.class_of_row[rows]
        chosen = np.concatenate([rows[classes == label][:per_class] for label in (0, 1)])
        if len(chosen) < LEAST_PROMPTS:
            raise TooLittleData(
                f"Only {len(chosen)} independent prompts are held out for {purpose}. About 80 "
                "examples of each class leave the 32 that are usual."
            )
        return replace(self, rows=chosen)


def divide(sample: Sample, may_fit: Bools, may_test: Bools, per_class: int, seed: int) -> Division:
    """A group that could do either is dealt to one side.

    So are all groups if the tested rows lack a class, since both must show that the direction
    reads the label.
    """
    sample.require_units()
    could_test = np.isin(sample.groups, sample.groups[may_test])
    could_test |= np.bincount(sample.class_of_row[may_test], minlength=2).min() < 2 * LEAST_PROMPTS
    is_training = may_fit & (sample.training_rows(_TRAINING_SHARE, seed) | ~could_test)
    division = Division(sample, is_training, np.arange(0), seed)
    return division.steering(may_test & division.is_held_out, per_class, "steering")


@dataclass(frozen=True)
class SteeringSetup:
    """A vector for several layers is theirs laid end to end, and so are the features."""

    division: Division
    layers: tuple[int, ...]
    by_layer: Sequence[Floats]  # the sample at each site
    has_absolute_alphas: bool

    @property
    def width(self) -> int:
        return int(self.by_layer[0].shape[1])

    @cached_property
    def features(self) -> Floats:
        return np.hstack(self.by_layer)

    @cached_property
    def norms(self) -> list[float]:
        own = (features[self.division.is_training] for features in self.by_layer)
        return [float(np.median(np.linalg.norm(features, axis=1))) for features in own]

    @property
    def residual_norm(self) -> float:
        return self.norms[0]

    @property
    def alpha_unit(self) -> float:
        return 1.0 if self.has_absolute_alphas else self.residual_norm

    def joined(self, vectors: Sequence[Floats]) -> Floats:
        """One for each layer. The first gets length 1, and the others lengths in proportion."""
        sizes = [1 if self.has_absolute_alphas else n / self.residual_norm for n in self.norms]
        return np.concatenate([unit(v) * size for v, size in zip(vectors, sizes, strict=True)])

    def random_like(self, vector: Floats, count: int, k: int | None = None) -> Floats:
        return rotations(vector.reshape(-1, self.width), count, self.division.seed, k)

    def auroc_of(self, vector: Floats, resamples: int, tail: float, store: Store) -> Interval:
        """Of each layer's first vector together, on the rows that did not fit it."""
        sample, folds = self.division.sample, np.where(self.division.is_held_out, 0, UNSCORED)
        bootstrap = Bootstrap(sample, folds, resamples, self.division.seed, store=store)
        firsts = vector.reshape(len(self.layers), -1, self.width)[:, 0].ravel()
        return bootstrap.interval(bootstrap.draws((self.features @ firsts)[None]), tail)
