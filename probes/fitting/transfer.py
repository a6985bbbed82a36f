"""Leave one source out: a probe is chosen and fitted without a source, then scored on it."""

from dataclasses import dataclass, replace

import numpy as np

from probegate.probes.arrays import Bools, Floats
from probegate.probes.data.sample import Sample
from probegate.probes.fitting.held_out import held_out_scores
from probegate.probes.fitting.sweep import Probing

_LEAST_UNITS = 10
_BORROWED_SHARE = 0.3


@dataclass(frozen=True)
class Transfer:
    training: Bools
    tested: Bools
    borrowed: int  # tested rows that come from other sources


def leave_out(sample: Sample, in_source: Bools, seed: int) -> Transfer:
    """A source that all but lacks a class is ranked against held-out rows of it from elsewhere.

    Groups that reach into the tested rows, such as prompts that two sources share, do not train.
    """
    spare = sample.deal([_BORROWED_SHARE, 1 - _BORROWED_SHARE], seed) == 0
    tested = in_source.copy()
    for label in range(len(sample.classes)):
        of_class = sample.class_of_row == label
        if len(np.unique(sample.groups[of_class & in_source])) < _LEAST_UNITS:
            tested |= of_class & spare
    training = ~np.isin(sample.groups, sample.groups[tested])
    return Transfer(training, tested, int((tested & ~in_source).sum()))


def transfer_scores(probing: Probing, features: Floats, c: float, training: Bools) -> Floats:
    """[outputs, rows], NaN on the training rows."""
    probe, targets = replace(probing.probe, C=(c,)), probing.sample.targets
    (scores,) = held_out_scores([features], targets, training[None], probe, probing.device)
    return np.asarray(scores[0, 0])
