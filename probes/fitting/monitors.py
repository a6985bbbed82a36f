"""A probe with a threshold, both chosen without the rows that they are tested on."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from probegate.probes.arrays import Bools, Floats, random_stream
from probegate.probes.data.splits import UNSCORED
from probegate.probes.errors import TooLittleData
from probegate.probes.fitting.sweep import ProbeSetup, scored_by


@dataclass(frozen=True)
class Alarms:
    """One random row of each group, as its score's excess over its threshold, in spreads."""

    positives: Floats
    controls: Floats
    thresholds: list[float]  # for each tested fold, on the scale of its probe


def without_control(setup: ProbeSetup, is_control: Bools) -> ProbeSetup:
    setup.sample.subset(np.flatnonzero(~is_control)).require_units()
    trainings = setup.split.trainings & ~is_control
    return replace(setup, split=replace(setup.split, trainings=trainings))


def raise_alarms(
    setup: ProbeSetup, sweep: Floats, is_control: Bools, recall: float, false_positives: float
) -> Alarms:
    """Each fold's threshold comes from held-out scores of the other folds."""
    split, chosen, is_positive = setup.split, setup.select(sweep), setup.sample.targets[0] == 1
    excess, thresholds = np.full(len(is_positive), np.nan), []
    choices = zip(split.tested_folds, split.inner, chosen.views, chosen.settings, strict=True)
    for fold, inner, view, setting in choices:
        scores, known = scored_by(sweep[view, setting], inner)[0], inner != UNSCORED
        high, low = scores[known & is_positive], scores[known & is_control]
        if min(len(high), len(low)) < 2:
            raise TooLittleData("There are too few positive or control rows to set a threshold.")
        thresholds.append(_between(high, low, recall, false_positives))
        tested = split.folds == fold
        excess[tested] = (chosen.scores[0, tested] - thresholds[-1]) / max(low.std(), 1e-9)
    order = random_stream(setup.seed, "alarms").permutation(len(excess))

    def one_for_each_group(rows: Bools) -> Floats:
        own = order[(rows & ~np.isnan(excess))[order]]
        return np.asarray(excess[own[np.unique(setup.sample.groups[own], return_index=True)[1]]])

    return Alarms(one_for_each_group(is_positive), one_for_each_group(is_control), thresholds)


def _between(high: Floats, low: Floats, recall: float, false_positives: float) -> float:
    """Between the highest threshold that gives the recall and the lowest that gives few alarms.

    Each side's share of the room follows how uncertain its quantile is.
    """
    upper, lower = np.quantile(high, 1 - recall), np.quantile(low, 1 - false_positives)
    errors = [_quantile_error(high, recall), _quantile_error(low, false_positives)]
    return float(lower + (upper - lower) * errors[1] / max(sum(errors), 1e-30))


def _quantile_error(scores: Floats, share: float) -> float:
    density = np.exp(-(ndtri(share) ** 2) / 2)
    return float(scores.std() * np.sqrt(share * (1 - share) / len(scores)) / density)
