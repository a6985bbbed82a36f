"""The capacity sweep: the top K coordinates against random sets of K."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from probegate.probes.arrays import Arrays, Ints, random_stream
from probegate.probes.data.activations import Activations
from probegate.probes.fitting.held_out import held_out_scores
from probegate.probes.fitting.probes import Probe
from probegate.probes.fitting.sweep import Probing

SIZES = (5, 10, 20, 50, 100, 200)
RANDOM_SETS = 50


def capacity_sizes(width: int) -> list[int]:
    return [k for k in SIZES if k < width] or [max(1, width // 2)]


def capacity_sweep(
    probing: Probing,
    activations: Activations,
    choices: Sequence[tuple[int, float]],
    sizes: Sequence[int],
) -> Arrays:
    """Held-out scores `top` [sizes, outputs, rows] and `random` [sizes, sets, outputs, rows].

    Each tested fold is scored at the layer and C that were chosen for it, without it.
    """
    targets, split = probing.sample.targets, probing.split
    rng = random_stream(probing.seed, "random features")
    sets: list[list[Ints]] = [
        [rng.choice(activations.width, k, replace=False) for _ in range(RANDOM_SETS)] for k in sizes
    ]
    top = np.zeros((len(sizes), *targets.shape), dtype=np.float32)
    random = np.zeros((len(sizes), RANDOM_SETS, *targets.shape), dtype=np.float32)
    for index, (layer, c) in enumerate(choices):
        features = activations.layer(layer, probing.sample.rows)
        training, tested = split.trainings[index, None], split.outer == index
        logistic = Probe("logistic", (c,))
        for size, k in enumerate(sizes):
            top_k = replace(logistic, kind="top_k", k=k)
            (scores,) = held_out_scores([features], targets, training, top_k, probing.device)
            top[size][:, tested] = scores[0, 0][:, tested]
            views = (features[:, columns] for columns in sets[size])
            by_set = held_out_scores(views, targets, training, logistic, probing.device)
            random[size][..., tested] = np.stack(list(by_set))[:, 0, 0][..., tested]
    return {"top": top, "random": random}


def source_grade(auroc: float, gap: float) -> str:
    """The grade of the write-up that proposed this baseline, for comparison only."""
    for grade, min_auroc, min_gap in (("A", 0.8, 0.2), ("B", 0.7, 0.1), ("C", 0.55, 0.05)):
        if auroc >= min_auroc and gap >= min_gap:
            return grade
    return "D"
