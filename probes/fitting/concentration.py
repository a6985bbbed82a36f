"""Whether a few coordinates stand out more than they would in any other basis."""

from dataclasses import dataclass

import numpy as np
from typing_extensions import TypedDict

from probegate.probes.arrays import Floats, random_stream
from probegate.probes.data.activations import Features
from probegate.probes.fitting.positive_control import standardised
from probegate.probes.statistics.permutation import p_value

_SIGNIFICANCE = 0.01
_LEAST_ODDS = 2  # coordinates of unequal spread alone make a dense direction a little uneven
_ROTATIONS = 999


class RotationEvidence(TypedDict):
    share_of_difference: float
    share_after_rotation: float
    rotation_p: float


@dataclass(frozen=True)
class Concentration:
    """The top K coordinates' share of the squared class difference, as it is and when rotated."""

    share: float
    rotated_share: float
    p_value: float

    @property
    def stands_out(self) -> bool:
        share, rotated = self.share, self.rotated_share
        is_large = share * (1 - rotated) >= _LEAST_ODDS * rotated * (1 - share)
        return is_large and self.p_value <= _SIGNIFICANCE

    def evidence(self) -> RotationEvidence:
        return RotationEvidence(
            share_of_difference=self.share,
            share_after_rotation=self.rotated_share,
            rotation_p=self.p_value,
        )

    def __str__(self) -> str:
        return (
            f"They hold {self.share:.0%} of the class difference, against {self.rotated_share:.0%} "
            f"after a random rotation (p = {self.p_value:.2g})."
        )


def measure_concentration(view: Features, targets: Floats, k: int, seed: int) -> Concentration:
    """Of the output that is least concentrated. Coordinates that never vary do not count.

    The difference is each coordinate's t statistic. A random rotation turns any vector into a
    uniformly random one, so those are drawn directly.
    """
    values = standardised(np.asarray(view))
    if values.shape[1] <= k:
        return Concentration(1.0, 1.0, 1.0)
    ranks = np.array([np.searchsorted(np.sort(output), output) for output in targets])
    explained = (standardised(ranks.T).T @ values / len(values)) ** 2
    rotated = random_stream(seed, "rotations").standard_normal((_ROTATIONS, values.shape[1]))

    def top_share(squares: Floats) -> Floats:
        top = np.partition(squares, -k, axis=1)[:, -k:]
        return np.asarray(top.sum(axis=1) / squares.sum(axis=1).clip(min=1e-30))

    share = float(top_share(explained / (1 - explained).clip(min=1e-6)).min())
    null = top_share(rotated**2)
    return Concentration(share, float(null.mean()), p_value(share, null))
