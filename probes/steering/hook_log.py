"""Reads the record that hooks keep of what they did."""

from collections.abc import Sequence

import numpy as np

from probegate.probes.arrays import Arrays

MAX_ROUNDING_LOSS = 0.25


def hook_faults(logs: Sequence[Arrays]) -> list[str]:
    """`intended`, where a log has it, is the norm of the change that each trial asked for."""
    faults = []
    if wrong := sum(int((log["fired"] != log["expected"]).sum()) for log in logs):
        faults.append(f"The hook did not fire the expected number of times in {wrong} trials.")
    lost = [
        log["intended"][log["lost"] > MAX_ROUNDING_LOSS * log["intended"]]
        for log in logs
        if "intended" in log and "lost" in log
    ]
    if len(sizes := np.concatenate([[], *lost])):
        faults.append(
            f"A change of norm {sizes.max():.3g} was lost to rounding in {len(sizes)} trials: "
            'use larger alphas, or dtype = "float32".'
        )
    return faults


def amplitude(log: Arrays) -> dict[str, float]:
    """The amplitude diagnostic for a set of trials: medians of the hook's count and the norms."""
    names = {"fired": "hook_fired", "before": "norm_before", "after": "norm_after"}
    names |= {"change": "norm_of_change"}
    return {shown: float(np.median(log[name])) for name, shown in names.items() if name in log}
