"""A linear probe that the user trained elsewhere, read from its weights."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from probegate.probes.arrays import Floats
from probegate.probes.errors import StudyError

SITE_KEYS = {"position": "last", "component": "residual", "pool": "mean"}


def load_weights(address: str, folder: Path, width: int, what: str) -> Floats:
    """The one vector of this width in a .npy or .safetensors file. A lone bias is passed over."""
    path = folder / Path(address).expanduser()
    try:
        if path.suffix == ".npy":
            arrays = [np.asarray(np.lib.format.open_memmap(path, mode="r"))]
        else:
            tensors = load_file(path).values()
            arrays = [tensor.double().numpy() for tensor in tensors if tensor.numel() > 1]
    except OSError as error:
        raise StudyError(f"cannot read {what} {address}: {error.strerror or error}") from error
    except (ValueError, EOFError, SafetensorError) as error:
        raise StudyError(f"{what} {address} is not a plain numeric array: {error}") from error
    if [np.atleast_1d(array.squeeze()).shape for array in arrays] != [(width,)]:
        shapes = " and ".join(str(list(array.shape)) for array in arrays)
        raise StudyError(
            f"{what} {address} has shape {shapes}, but must be one vector of width {width}, "
            "that of the residual stream"
        )
    vector = np.array(arrays[0]).ravel()
    if vector.dtype.kind not in "fiu" or not np.isfinite(vector).all() or not vector.any():
        raise StudyError(f"{what} {address} must hold finite numbers, not all of them zero")
    return vector.astype(np.float64)


def exported_site(address: str, folder: Path) -> dict[str, Any] | None:
    """The `layer` and the site of a probe that probegate exported, or None for other weights."""
    path = folder / Path(address).expanduser()
    if path.suffix != ".safetensors":
        return None
    with safe_open(path, framework="pt") as tensors:
        site = (tensors.metadata() or {}).get("probegate_site")
    with suppress(OSError, ValueError):  # before 0.3.0, only the file beside it told
        match json.loads(site or path.with_suffix(".json").read_bytes()):
            case {"layer": layer, "position": _} as found:
                return {"layer": layer} | {k: found.get(k, v) for k, v in SITE_KEYS.items()}
    return None
