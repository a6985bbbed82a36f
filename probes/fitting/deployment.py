"""One probe fitted for use, with thresholds chosen on rows that it never saw."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from probegate.probes.arrays import Bools, Floats
from probegate.probes.data.activations import Features, token_view
from probegate.probes.data.sample import Sample
from probegate.probes.deferred import torch
from probegate.probes.fitting.held_out import fit_unscaled
from probegate.probes.fitting.probes import LinearProbe
from probegate.probes.fitting.tokens import TokenLayer
from probegate.probes.statistics.metrics import auroc

ERROR_RATE = 0.05
_TRAINING_SHARE = 0.7


@dataclass(frozen=True)
class RawProbe:
    """Its logit is `activations @ weight + bias`, with no scaling to be done."""

    weight: Floats
    bias: float
    query: Floats | None = None  # of a token probe that pools by attention


def fit_raw(features: Floats, labels: Floats, probe: LinearProbe) -> RawProbe:
    """`probe` has one value of C."""
    values, present = torch.from_numpy(features)[None], torch.ones(1, len(features))
    weight, bias = fit_unscaled(values, present, torch.from_numpy(labels)[None, None], probe)
    return RawProbe(weight[0, 0, 0].numpy(), float(bias))


def fit_for_use(
    view: Features, sample: Sample, probe: LinearProbe, seed: int
) -> tuple[RawProbe, dict[str, Any]]:
    """The probe, and what its file says of its thresholds and its score."""
    labels, training = sample.targets[0], sample.training_rows(_TRAINING_SHARE, seed)
    if tokens := token_view(view):
        layer = TokenLayer(tokens, torch.device("cpu"))
        one = layer.fit(torch.from_numpy(labels)[None], training[None], probe)[0, 0, 0]
        query = one.query.numpy() if one.pool == "attention" else None
        fitted, scores = RawProbe(one.weight.numpy(), float(one.bias), query), layer.scores(one)
        logits = scores.numpy()[~training]
    else:
        features = np.asarray(view)
        fitted = fit_raw(features[training], labels[training], probe)
        logits = features[~training] @ fitted.weight + fitted.bias
    truth = labels[~training]
    # The thresholds' guarantee needs independent rows: one from each group.
    single = np.unique(sample.groups[~training], return_index=True)[1]
    low, high = thresholds(logits[single], truth[single] == 1)
    return fitted, {
        "negative_below": low,
        "positive_above": high,
        "error_rate": ERROR_RATE,
        "training_rows": int(training.sum()),
        "held_out_rows": len(truth),
        "held_out_auroc": float(auroc(logits[None], truth[None], np.zeros(len(truth), int))),
    }


def thresholds(logits: Floats, is_positive: Bools) -> tuple[float | None, float | None]:
    """Logits below which a row counts as negative, and above which as positive.

    Each is a conformal bound, so that a new row of the other class crosses it at most 5% of the
    time. With under 19 rows of that class there is no such bound, and it is None.
    """

    def bound(values: Floats) -> float:
        rank = int(ERROR_RATE * (len(values) + 1) + 1e-9)
        return float(np.sort(values)[rank - 1]) if rank else -np.inf

    low, high = bound(logits[is_positive]), -bound(-logits[~is_positive])
    low, high = min(low, high), max(low, high)  # a gap between the classes is left undecided
    return low if np.isfinite(low) else None, high if np.isfinite(high) else None
