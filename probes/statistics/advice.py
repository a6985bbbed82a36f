"""What would settle a verdict, given why it is open."""

import math

from probegate.probes.data.sample import Sample
from probegate.probes.statistics.intervals import TAIL, Interval, z_score
from probegate.probes.statistics.permutation import NO_SIGN

_POWER = 0.8
_HOPELESS_FACTOR = 50


def growth_to_settle(interval: Interval, threshold: float) -> float:
    """The factor on independent units that gives 80% power, if the estimate is the truth."""
    distance = abs(interval.estimate - threshold)
    towards = interval.lower if interval.estimate > threshold else interval.upper
    half_width = abs(interval.estimate - towards) * (1 + z_score(1 - _POWER) / z_score(TAIL))
    return (half_width / distance) ** 2 if distance else math.inf


def more_data_advice(
    interval: Interval, threshold: float, units: int, what: str, is_ceiling: bool = False
) -> str:
    factor = growth_to_settle(interval, threshold)
    if factor > _HOPELESS_FACTOR:
        return (
            f"The estimate is so close to {threshold:g} that over {_HOPELESS_FACTOR} times as many "
            f"{what} would be needed to settle it."
        )
    extra = max(5, math.ceil(units * (factor - 1) / 5) * 5)
    way = "" if (interval.estimate > threshold) != is_ceiling else ", against the claim"
    return (
        f"About {extra} more {what}, beside the {units} there are, would probably settle it{way}."
    )


def more_examples_advice(sample: Sample, interval: Interval, threshold: float) -> str:
    what = "independent examples of the rarer class (and others in proportion)"
    return more_data_advice(interval, threshold, sample.rarer_units, what) + sample.hint


def against_random_advice(p: float) -> str:
    if p > NO_SIGN:
        return (
            "Random directions do about as much, so the effect is not this direction's own. "
            "Try another layer or direction, or drop the claim."
        )
    return "Some random directions do nearly as much. More random_directions would say how many."
