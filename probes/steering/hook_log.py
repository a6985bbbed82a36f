"""Reads the record that hooks keep of what they did."""

import numpy as np
from typing_extensions import TypedDict

from probegate.probes.arrays import Arrays, Floats
from probegate.probes.errors import BrokenMeasurement

MAX_ROUNDING_LOSS = 0.25


class Amplitude(TypedDict, total=False):
    hook_fired: float
    norm_before: float
    norm_after: float
    norm_of_change: float


def require_sound_hooks(log: Arrays, intended: Floats | None) -> None:
    """`intended` is the norm of the change that each trial asked for."""
    if wrong := int((log["fired"] != log["expected"]).sum()):
        raise BrokenMeasurement(
            f"The hook did not fire the expected number of times in {wrong} trials."
        )
    if intended is None or "lost" not in log:
        return
    if len(sizes := intended[log["lost"] > MAX_ROUNDING_LOSS * intended]):
        raise BrokenMeasurement(
            f"A change of norm {sizes.max():.3g} was lost to rounding in {len(sizes)} trials: "
            'use larger alphas, or dtype = "float32".'
        )


def amplitude(log: Arrays) -> Amplitude:
    """The amplitude diagnostic for a set of trials: medians of the hook's count and the norms."""
    fired, *norms = (
        float(np.median(log[k])) for k in ("fired", "before", "after", "change") if k in log
    )
    if not norms:  # an ablation has no one site
        return Amplitude(hook_fired=fired)
    return Amplitude(
        hook_fired=fired, norm_before=norms[0], norm_after=norms[1], norm_of_change=norms[2]
    )
