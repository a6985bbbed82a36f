"""Fits probes on some rows and scores the others. All scaling is learnt from the former."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np

from probegate.probes.arrays import Bools, Floats
from probegate.probes.data.activations import Features
from probegate.probes.deferred import Tensor, torch
from probegate.probes.fitting.probes import LinearProbe, Probe, Training
from probegate.probes.memory import ONE_FIT, backing_off

# Problems are fitted together up to this many elements in one operand: on a CPU, enough to hide
# Python's overhead while staying in cache.
BATCH_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 26}


@dataclass(frozen=True)
class Scaler:
    origin: Tensor  # one of the rows: subtracting it first leaves a constant column exactly zero
    mean: Tensor
    scale: Tensor  # the reciprocal of the standard deviation, or 0 for a constant column

    @classmethod
    def fit(cls, features: Tensor, present: Tensor) -> Scaler:
        """`features` is [problems, rows, width], padded with copies of its first row."""
        origin = features[:, :1]
        shifted = features - origin
        count = present.sum(dim=1)[:, None, None]
        mean = shifted.sum(dim=1, keepdim=True) / count
        centred = shifted.sub_(mean).mul_(present[..., None])
        # Squares of raw values can leave the range of float32.
        peak = centred.abs().amax(dim=1, keepdim=True)
        spread = peak * (centred.div_(peak).square_().sum(dim=1, keepdim=True) / count).sqrt()
        return cls(origin, mean, torch.where(peak > 1e-30, 1 / spread, 0))

    def __call__(self, features: Tensor) -> Tensor:
        return (features - self.origin).sub_(self.mean).mul_(self.scale)


def held_out_scores(
    views: Iterable[Features],
    targets: Floats,
    trainings: Bools,
    probe: Probe,
    device: torch.device,
    rough: bool = False,
) -> Iterator[Floats]:
    """For each view [rows, width], scores as [settings, trainings, *targets.shape].

    `targets` is [..., rows]. A training's own rows get no score (NaN). Views, such as layers or
    sets of coordinates, have one width, and are read only when their turn comes.
    """
    columns = torch.from_numpy(targets).to(device).reshape(-1, targets.shape[-1])
    train_rows, present = padded_rows(trainings, device)
    test_rows, _ = padded_rows(~trainings, device)
    labels = as_labels(columns[:, train_rows].transpose(0, 1), present)
    tensors = (torch.from_numpy(np.asarray(view)).to(device) for view in views)
    problems = ((view, index) for view in tensors for index in range(len(trainings)))
    finished: list[Tensor] = []

    def fitted(batch: list[tuple[Tensor, int]], chosen: list[int]) -> Tensor:
        part = [batch[place] for place in chosen]
        which = [index for _, index in part]
        features = torch.stack([view[train_rows[index]] for view, index in part])
        points = torch.stack([view[test_rows[index]] for view, index in part])
        scaler = Scaler.fit(features, present[which])
        fits = probe.fit(Training(scaler(features), present[which], labels[which]), rough)
        points = scaler(points)
        return torch.stack([fit.scores(points) for fit in fits], dim=1)

    for first in problems:
        elements = train_rows.shape[1] * max(first[0].shape[1], len(columns) * probe.units)
        batch = list(chain([first], islice(problems, BATCH_ELEMENTS[device.type] // elements)))
        for _, done in backing_off([range(len(batch))], partial(fitted, batch), ONE_FIT):
            finished += done.unbind()
        while len(finished) >= len(trainings):
            scores = labels.new_full((len(probe.C), len(trainings), *columns.shape), torch.nan)
            for index, rows in enumerate(test_rows):
                scores[:, index].index_copy_(2, rows, finished.pop(0))
            yield scores.reshape(*scores.shape[:2], *targets.shape).cpu().numpy()


def fit_unscaled(
    features: Tensor, present: Tensor, labels: Tensor, probe: LinearProbe, rough: bool = False
) -> tuple[Tensor, Tensor]:
    """Weights [problems, settings, fits, width] and biases, for features as they are."""
    scaler = Scaler.fit(features, present)
    fits = probe.fit(Training(scaler(features), present, labels), rough)
    weights = torch.stack([fit.coef.float() * scaler.scale for fit in fits], dim=1)
    centre = (scaler.origin.double() + scaler.mean).mT[:, None]
    biases = (
        torch.stack([fit.intercept for fit in fits], dim=1) - (weights.double() @ centre)[..., 0]
    )
    return weights, biases.float()


def padded_rows(masks: Bools, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each mask's row numbers, padded to one length with its first, and which are not padding."""
    counts = masks.sum(axis=1, keepdims=True)
    rows = np.argsort(~masks, axis=1, kind="stable")[:, : counts.max()]
    present = np.arange(rows.shape[1]) < counts
    padded = torch.from_numpy(np.where(present, rows, rows[:, :1]))
    return padded.to(device), torch.from_numpy(present).to(device, torch.float32)


def as_labels(values: Tensor, present: Tensor) -> Tensor:
    """Continuous targets become their rank among the training rows: a soft label from 0 to 1."""
    if ((values == 0) | (values == 1)).all():
        return values.float().contiguous()
    values = values.contiguous()
    ordered = values.masked_fill(present[:, None] == 0, torch.inf).sort(dim=2).values
    ranks = torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)
    return (ranks / (2 * present.sum(dim=1))[:, None, None]).float()
