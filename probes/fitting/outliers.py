"""A few wild values can swamp a coordinate's scale, and so hide its signal from a probe."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from probegate.probes.arrays import Floats
from probegate.probes.data.activations import Activations, Features, View
from probegate.probes.store.keys import digest

_TAIL = 0.05


def _clip(values: Floats) -> Floats:
    """To the range of the middle 90% of each coordinate, and as much again on either side."""
    low, high = np.quantile(values, [_TAIL, 1 - _TAIL], axis=0)
    reach = np.where(high > low, high - low, np.inf)  # a sparse coordinate has no such range
    return np.asarray(values.clip(low - reach, high + reach), np.float32)


def has_outliers(view: Features) -> bool:
    """Whether they make up most of some coordinate's variance."""
    values = np.asarray(view)
    return bool((values.var(axis=0) > 2 * _clip(values).var(axis=0)).any())


def clipped(view: View) -> View:
    """No label is read, so this leaks nothing across folds. Many tokens count by their mean."""
    layer, source = view.site.layer, view.activations
    readers: dict[int, Callable[[], Floats]] = {layer: lambda: _clip(source.layer(layer))}
    found = Activations(readers, digest(_clip, source), source.origin)
    return replace(view, activations=found, site=replace(view.site, pool=None))
