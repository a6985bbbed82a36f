"""A probe with a threshold, both chosen without the rows that they are tested on."""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from probegate.probes.arrays import Bools, Floats, random_stream
from probegate.probes.data.splits import UNSCORED
from probegate.probes.errors import TooLittleData
from probegate.probes.fitting.sweep import ProbeSetup, scored_by
from probegate.probes.statistics.intervals import TAIL, Interval, score_interval
from probegate.probes.statistics.metrics import auroc


@dataclass(frozen=True)
class Alarms:
    """For one random row of each group. Scores are in spreads of their fold's control rows."""

    positives: Floats
    controls: Floats
    caught: Bools
    false_alarms: Bools
    positive_units: int  # the groups, or the regions where the sample has those
    control_units: int
    thresholds: list[float]  # for each tested fold, on the scale of its probe

    @property
    def auroc(self) -> Interval:
        scores, sizes = (
            np.r_[self.controls, self.positives],
            [len(self.controls), len(self.positives)],
        )
        labels = np.repeat([0.0, 1.0], sizes)
        estimate = float(auroc(scores[None], labels[None], np.zeros(len(scores), np.int64)))
        bounds = score_interval(estimate, self.positive_units, self.control_units, TAIL)
        return Interval(estimate, *bounds)


def without_control(setup: ProbeSetup, is_control: Bools) -> ProbeSetup:
    setup.sample.subset(np.flatnonzero(~is_control)).require_units()
    trainings = setup.split.trainings & ~is_control
    return replace(setup, split=replace(setup.split, trainings=trainings))


def raise_alarms(
    setup: ProbeSetup, sweep: Floats, is_control: Bools, recall: float, false_positives: float
) -> Alarms:
    """Each fold's view, C and threshold come from held-out scores of the other folds."""
    split, sample = setup.split, setup.sample
    positives, controls = (
        _one_for_each(setup, rows) for rows in (sample.targets[0] == 1, is_control)
    )
    candidates = sweep.reshape(-1, *sweep.shape[2:])
    outer, thresholds = scored_by(candidates, split.outer)[:, 0], []
    scaled, raised = np.zeros(len(is_control)), np.zeros(len(is_control), bool)
    for fold, inner in zip(split.tested_folds, split.inner, strict=True):
        scores, known = scored_by(candidates, inner)[:, 0], inner != UNSCORED
        high, low = scores[:, known & positives], scores[:, known & controls]
        if min(high.shape[1], low.shape[1]) < 2:
            raise TooLittleData("There are too few positive or control groups to set a threshold.")
        lowest, highest = np.quantile(low, 1 - false_positives, 1), np.quantile(high, 1 - recall, 1)
        errors = [_quantile_error(low, false_positives), _quantile_error(high, recall)]
        # The room between the two limits, in their standard errors; each side gets its share.
        # Where there is none, the limit on false alarms is kept.
        room = (highest - lowest) / np.maximum(sum(errors), 1e-30)
        best, tested = int(room.argmax()), split.folds == fold
        thresholds.append(float(lowest[best] + max(room[best], 0) * errors[0][best]))
        raised[tested] = outer[best, tested] > thresholds[-1]
        # From quantiles, since one wild row would set the scale of all folds but its own.
        bottom, middle, top = np.quantile(low[best], [0.1, 0.5, 0.9])
        scaled[tested] = (outer[best, tested] - middle) / max(top - bottom, 1e-9)
    units = [len(np.unique(sample.wholes[rows])) for rows in (positives, controls)]
    sides = scaled[positives], scaled[controls]
    return Alarms(*sides, raised[positives], raised[controls], units[0], units[1], thresholds)


def _one_for_each(setup: ProbeSetup, rows: Bools) -> Bools:
    """A random one of these rows for each group."""
    chosen = setup.sample.one_of_each_group(rows, random_stream(setup.seed, "alarms"))
    return np.isin(np.arange(len(rows)), chosen)


def _quantile_error(scores: Floats, share: float) -> Floats:
    density = np.exp(-(scipy.special.ndtri(share) ** 2) / 2)
    return np.asarray(scores.std(axis=1) * np.sqrt(share * (1 - share) / scores.shape[1]) / density)
