"""The positive control: how much of an effect planted in these very features a probe recovers."""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from probegate.probes.arrays import Floats, random_stream
from probegate.probes.data.activations import Features, View, token_view
from probegate.probes.deferred import torch
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.fitting.tokens import TokenLayer, TokenProbes
from probegate.probes.statistics.metrics import auroc
from probegate.probes.statistics.permutation import Relabelling

# Correlations of a planted label with its direction; with even classes, AUROCs from 0.64 to 1.
_STRENGTHS = np.array([0.3, 0.5, 0.7, 0.85, 0.95, 0.999])
_REPEATS = 12
_PLANTS = len(_STRENGTHS) * _REPEATS
_LEADING = 128  # principal components that are looked at


@dataclass(frozen=True)
class Recovery:
    """Two rising series: the AUROCs of planted effects, and those that the probe reached."""

    planted: Floats
    recovered: Floats

    @classmethod
    def of(cls, planted: Floats, recovered: Floats) -> "Recovery":
        """Smooths noisy measurements in the direction that credits the probe with less."""
        order = np.argsort(planted)
        steps = 1e-9 * np.arange(len(order) + 2)
        sizes = planted[order].clip(0.501, 0.999)
        found = np.minimum.accumulate(recovered[order].clip(0.5, sizes)[::-1])[::-1]
        perfect = 0.5 + 0.5 * (found[-1] - 0.5) / (sizes[-1] - 0.5)
        return cls(np.r_[0.5, sizes, 1] + steps, np.r_[0.5, found, perfect] + steps)

    @property
    def is_of_constant(self) -> bool:
        return len(self.planted) == 2

    def read_at(self, size: float) -> float:
        return float(np.interp(size, self.planted, self.recovered))

    def ceiling(self, scores: Floats) -> Floats:
        """The size of the effect that the probe would read at each of these scores."""
        return np.where(scores > 0.5, np.interp(scores, self.recovered, self.planted), scores)


def measure_recovery(setup: ProbeSetup, view: Features, signal: Floats | None = None) -> Recovery:
    """The labels are dealt anew, so that they follow a direction more or less closely.

    The classes, groups and folds stay as they are. `signal` is one value for each row to follow,
    in place of directions drawn from the view's covariance.
    """
    setup, rows = setup.hardest_pair()
    values, tokens = np.asarray(view)[rows], token_view(view)
    view = replace(tokens, rows=tokens.rows[rows]) if tokens else values
    if (values == values[0]).all():  # nothing can hide in a constant
        return Recovery(np.array([0.5, 1.0]), np.array([0.5, 1.0]))
    rng = random_stream(setup.seed, "positive control")
    if signal is not None:
        signals = np.tile(signal[rows], (_PLANTS, 1))
    else:
        scaled = standardised(values)
        directions = _drawn_directions(scaled, rng, setup.probe.k * setup.probe.is_sparse)
        signals = directions @ scaled.T
        if isinstance(view, View) and view.site.pool != "mean":
            signals = _in_single_tokens(TokenLayer(view, setup.device), values, directions)
    strengths = _STRENGTHS.repeat(_REPEATS)[:, None]
    noise = np.sqrt(1 - strengths**2) * rng.standard_normal(signals.shape)
    keys = strengths * np.array([_normal_scores(values) for values in signals]) + noise
    targets = Relabelling(setup.sample, setup.split.folds).following(keys)
    planted = auroc(signals[:, None], targets, setup.scored_folds)
    (recovered,) = setup.aurocs([view], targets)
    by_strength = (values.reshape(-1, _REPEATS).mean(1) for values in (planted, recovered.mean(0)))
    return Recovery.of(*by_strength)


def _in_single_tokens(layer: TokenLayer, means: Floats, directions: Floats) -> Floats:
    """[plants, rows]: each row's highest token along each direction, which a mean would hide."""
    varies, weight = (means != means[0]).any(axis=0), np.zeros((_PLANTS, means.shape[1]), "f4")
    weight[:, varies] = directions / means[:, varies].std(axis=0)
    weights = torch.from_numpy(weight).to(layer.device)
    return layer.scores(TokenProbes("max", weights, 0 * weights[:, 0], weights)).cpu().numpy()


def _drawn_directions(values: Floats, rng: np.random.Generator, k: int) -> Floats:
    """[plants, width]: random directions, on k coordinates if the probe is sparse.

    The classes then differ by the covariance times that direction. Left so, a few leading
    components would carry every effect, and make it easier to find than real ones are. So each
    component that stands out of the noise is turned down to the noise's upper edge.
    """
    count, width = values.shape
    directions = rng.standard_normal((_PLANTS, width), np.float32)
    if k:
        directions *= rng.permuted(np.tile(np.arange(width) < k, (_PLANTS, 1)), axis=1)
        return directions
    basis = rng.standard_normal((width, min(_LEADING, width, count)), np.float32)
    for _ in range(2):
        basis = np.linalg.qr(values.T @ (values @ basis)).Q
    along = values @ basis
    variances, rotation = np.linalg.eigh(along.T @ along / count)
    edge = (1 + np.sqrt(width / count)) ** 2  # Marchenko and Pastur's
    excess, components = 1 - np.sqrt(edge / variances.clip(min=edge)), basis @ rotation
    directions -= (directions @ components * excess) @ components.T
    return directions


def standardised(view: Floats) -> Floats:
    """Of the coordinates that vary."""
    values = view[:, (view != view[0]).any(axis=0)].astype(np.float64)
    return np.asarray((values - values.mean(axis=0)) / values.std(axis=0), dtype=np.float32)


def _normal_scores(values: Floats) -> Floats:
    ordered = np.sort(values)
    ranks = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, side="right")
    scores: Floats = scipy.special.ndtri(ranks / (2 * len(values)))
    return scores / max(scores.std(), 1e-9)
