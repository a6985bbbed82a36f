"""Intervals over prompts, which are independent because each comes from its own group."""

import math

import numpy as np
import scipy

from probegate.probes.arrays import Bools, Floats
from probegate.probes.statistics.intervals import Interval


def rate_interval(events: Bools, tail: float, units: int | None = None) -> Interval:
    """Clopper and Pearson's exact interval. The events may count as fewer independent `units`."""
    n = units or len(events)
    hits = int(events.sum()) * n / len(events)
    lower = scipy.special.betaincinv(hits, n - hits + 1, tail) if hits else 0
    upper = scipy.special.betaincinv(hits + 1, n - hits, 1 - tail) if hits < n else 1
    return Interval(hits / n, float(lower), float(upper))


def paired_rate_interval(events: Bools, controls: Bools, tail: float) -> Interval:
    """The difference of two rates on the same prompts, from the two kinds of discordant pair.

    Their exact intervals are combined by the method of variance estimates recovery.
    """
    gain, loss = rate_interval(events & ~controls, tail), rate_interval(controls & ~events, tail)
    odds = gain.estimate * loss.estimate / max((1 - gain.estimate) * (1 - loss.estimate), 1e-12)

    def combined(first: float, second: float) -> float:
        return float(np.sqrt(first**2 + second**2 + 2 * np.sqrt(odds) * first * second))

    estimate = gain.estimate - loss.estimate
    below = combined(gain.estimate - gain.lower, loss.upper - loss.estimate)
    above = combined(gain.upper - gain.estimate, loss.estimate - loss.lower)
    return Interval(estimate, estimate - below, estimate + above)


def mean_interval(values: Floats, tail: float) -> Interval:
    """Student's t interval."""
    mean, n = float(values.mean()), len(values)
    half_width = float(scipy.special.stdtrit(n - 1, 1 - tail) * values.std(ddof=1) / np.sqrt(n))
    return Interval(mean, mean - half_width, mean + half_width)


def fewest_units(rate: float, tail: float) -> int:
    """How many it takes to show that a rate is below this one, even if no event is seen."""
    return math.ceil(math.log(tail) / math.log(1 - rate))
