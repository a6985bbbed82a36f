"""Which rows fit a direction, and which prompts test it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from probegate.probes.arrays import Bools, Floats, Ints, random_stream
from probegate.probes.data.activations import View
from probegate.probes.data.sample import Sample
from probegate.probes.data.splits import UNSCORED
from probegate.probes.errors import TooLittleData
from probegate.probes.statistics.intervals import Bootstrap, Interval
from probegate.probes.steering.directions import random_directions

LEAST_PROMPTS = 5
_TRAINING_SHARE = 0.6


@dataclass(frozen=True)
class SteeringSetup:
    sample: Sample
    features: Floats  # the sample at the site
    is_training: Bools
    rows: Ints  # of the sample, to be steered
    has_absolute_alphas: bool
    seed: int

    @cached_property
    def residual_norm(self) -> float:
        return float(np.median(np.linalg.norm(self.features[self.is_training], axis=1)))

    @property
    def alpha_unit(self) -> float:
        return 1.0 if self.has_absolute_alphas else self.residual_norm

    def random_directions(self, count: int, k: int | None = None) -> Floats:
        return random_directions(count, self.features.shape[1], self.seed, k)

    def auroc_of(self, direction: Floats, resamples: int) -> Interval:
        """On the rows that did not fit it."""
        folds = np.where(self.is_training, UNSCORED, 0)
        bootstrap = Bootstrap(self.sample, folds, resamples, self.seed)
        return bootstrap.interval(bootstrap.draws((self.features @ direction)[None]))


def set_up(sample: Sample, view: View, per_class: int, absolute: bool, seed: int) -> SteeringSetup:
    """One held-out row from each group is steered, and up to so many of each class."""
    sample.require_units()
    is_training = sample.training_rows(_TRAINING_SHARE, seed)
    rows = sample.one_of_each_group(~is_training, random_stream(seed, "prompts"))
    classes = sample.class_of_row[rows]
    chosen = np.concatenate([rows[classes == label][:per_class] for label in (0, 1)])
    if len(chosen) < LEAST_PROMPTS:
        raise TooLittleData(
            f"Only {len(chosen)} independent prompts are held out for steering. About 80 "
            "examples of each class leave the 32 that are usual."
        )
    return SteeringSetup(sample, np.asarray(view), is_training, chosen, absolute, seed)
