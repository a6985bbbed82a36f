from collections.abc import Callable, Sequence
from typing import TypedDict

import numpy as np

from probegate.probes.data.activations import ActivationSource
from probegate.probes.fitting.capacity import RANDOM_SETS, Capacity, capacity_sizes, source_grade
from probegate.probes.fitting.concentration import Concentration
from probegate.probes.fitting.readers import Contrast
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.records import Chart, Numbers, Series
from probegate.probes.statistics.intervals import TAIL
from probegate.probes.verdicts import Finding

SMALL_SAMPLE_UNITS = 30
_GRADED_SIZE = 10


class CapacityEvidence(TypedDict):
    k: list[int]
    top_k_auroc: Numbers
    random_k_auroc: Numbers
    random_k_95th_percentile: Numbers
    gap: Numbers
    gap_interval: list[list[float]]
    random_sets: int
    rarer_class_units: int
    signal: str
    source_grade: str


def test_random_features(
    activation_source: ActivationSource,
    setup: ProbeSetup,
    overall: Contrast,
    capacity: Callable[[Sequence[int]], Capacity],
    concentration: Callable[[int], Concentration],
) -> Finding:
    """For K from 5 to 200, the top K coordinates by in-fold mean difference are compared with 50
    random sets of K. With fewer than 30 independent units in the rarer class, some K must beat
    the random sets by a paired interval that allows for the number of Ks. With more units, a
    match passes too. The signal is called concentrated only if the top K also stand out more than
    they do after random rotations."""
    sizes, units = capacity_sizes(activation_source.width), setup.sample.rarer_units
    scores, bootstrap = capacity(sizes), overall.bootstrap
    top, random = setup.auroc(scores.top), setup.auroc(scores.random)
    gaps = [
        bootstrap.difference(bootstrap.draws(best) - bootstrap.draws(sets), TAIL / len(sizes))
        for best, sets in zip(scores.top, scores.random, strict=True)
    ]
    widest = int(np.argmax([gap.lower for gap in gaps]))
    graded = int(np.abs(np.array(sizes) - _GRADED_SIZE).argmin())
    beats_random = gaps[widest].lower > 0
    rotation = concentration(sizes[widest]) if beats_random else None
    signal = "distributed" if beats_random or units >= SMALL_SAMPLE_UNITS else "undetermined"
    if rotation and rotation.stands_out:
        signal = "concentrated"
    evidence: CapacityEvidence = {
        "k": sizes,
        "top_k_auroc": top,
        "random_k_auroc": random.mean(axis=1),
        "random_k_95th_percentile": np.quantile(random, 0.95, axis=1),
        "gap": [gap.estimate for gap in gaps],
        "gap_interval": [gap.bounds for gap in gaps],
        "random_sets": RANDOM_SETS,
        "rarer_class_units": units,
        "signal": signal,
        "source_grade": source_grade(top[graded], gaps[graded].estimate),
    }
    chart = _figure(evidence)
    comparison = f"top-{sizes[widest]} minus random-{sizes[widest]} is {gaps[widest]}"
    if rotation:
        reason = f"Chosen coordinates beat random ones: {comparison}. {rotation}"
        reason += f" The signal is {signal}."
        return Finding("pass", reason, {**evidence, **rotation.evidence()}, chart=chart)
    if units >= SMALL_SAMPLE_UNITS:
        reason = f"Random coordinates do as well, so any signal is distributed: {comparison}."
        return Finding("pass", reason, evidence, chart=chart)
    reason = (
        f"Random coordinates match the probe ({comparison}). With {units} units in the rarer "
        "class, capacity, a confound and distributed signal look alike."
    )
    advice = f"Add at least {SMALL_SAMPLE_UNITS - units} independent examples of the rarer class."
    return Finding("inconclusive", reason, evidence, advice, chart)


def _figure(found: CapacityEvidence) -> Chart:
    sizes, highest = found["k"], found["random_k_95th_percentile"]
    series = [
        Series("top K", sizes, found["top_k_auroc"]),
        Series("random K, mean", sizes, found["random_k_auroc"], "s--", "second"),
        Series("random K, 95th percentile", sizes, highest, "^:", "quiet"),
    ]
    about = "Chosen coordinates against random ones, as their number grows."
    return Chart(about, "K, the number of coordinates", "held-out score", series, log_x=True)
