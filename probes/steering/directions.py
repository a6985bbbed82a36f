"""Unit directions in raw activation space, pointing towards the positive class."""

from pathlib import Path

import numpy as np
import torch

from probegate.probes.arrays import Arrays, Floats
from probegate.probes.errors import BrokenMeasurement, StudyError
from probegate.probes.fitting.held_out import Scaler
from probegate.probes.fitting.probes import Probe, Training


def fit_directions(features: Floats, labels: Floats, probe: Probe) -> Arrays:
    """`probe`, `top_k` and `mean_difference`, not yet of unit length, from training rows."""
    values = torch.from_numpy(features)[None]
    present = torch.ones(1, len(features))
    scaler = Scaler.fit(values, present)
    training = Training(scaler(values), present, torch.from_numpy(labels)[None, None])
    directions = {"mean_difference": features[labels == 1].mean(0) - features[labels == 0].mean(0)}
    for name, kind in (("probe", probe.kind), ("top_k", "top_k")):
        (fit,) = Probe(kind, (max(probe.C),), probe.k).fit(training)
        directions[name] = (fit.coef * scaler.scale)[0, 0].float().numpy()
    if not scaler.scale.any():
        raise BrokenMeasurement("The layer is the same in every prompt, so it has no direction.")
    return directions


def unit(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=-1, keepdims=True)
    if not (lengths > 0).all():
        raise BrokenMeasurement("The fitted direction is zero: the probe found nothing to use.")
    return np.asarray(vectors / lengths, dtype=np.float32)


def random_directions(
    count: int, width: int, rng: np.random.Generator, k: int | None = None
) -> Floats:
    """Dense, or on k random coordinates each."""
    vectors = rng.standard_normal((count, width))
    if k is not None:
        vectors *= rng.permuted(np.tile(np.arange(width) < k, (count, 1)), axis=1)
    return unit(vectors)


def load_direction(address: str, folder: Path, width: int) -> Floats:
    try:
        stored = np.lib.format.open_memmap(folder / Path(address).expanduser(), mode="r")
    except OSError as error:
        raise StudyError(f"cannot read the direction {address}: {error.strerror}") from error
    except (ValueError, EOFError) as error:
        raise StudyError(f"the direction {address} is not a plain .npy array: {error}") from error
    if stored.squeeze().shape != (width,):
        raise StudyError(
            f"the direction {address} has shape {list(stored.shape)}, but the model's residual "
            f"stream has width {width}"
        )
    if stored.dtype.kind not in "fiu" or not np.isfinite(stored).all() or not stored.any():
        raise StudyError(f"the direction {address} must hold finite numbers, not all of them zero")
    return unit(np.array(stored).ravel())
