"""Vectors that the user made elsewhere: a probe's weights, or directions to steer with."""

import json
import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from probegate.probes.arrays import Floats
from probegate.probes.data.stored_activations import layer_numbers
from probegate.probes.deferred import torch
from probegate.probes.errors import StudyError, nearest
from probegate.probes.study.claims import VECTOR_SUFFIXES, VectorFile

SITE_KEYS = {"position": "last", "component": "residual", "pool": "mean"}
_MODULE_PATH = re.compile(r"\b(layers|blocks|h)\.\d")
_OWN_VECTOR = re.compile(r"weight|layer_\d+")  # in a file that probegate exported


def vector_files(address: str, folder: Path) -> list[Path]:
    """A file, or those in a folder, or those that match a pattern."""
    path = folder / Path(address).expanduser()
    matches = path.glob("[!.]*") if path.is_dir() else path.parent.glob(path.name)
    found = sorted(file for file in matches if file.suffix in VECTOR_SUFFIXES)
    return [path] if path.is_file() or not found else found


def load_weights(address: str, folder: Path, width: int, what: str) -> Floats:
    """The one vector of this width in a file. A lone bias is passed over."""
    name, arrays = f"{what} {address}", _read(VectorFile(path=address), folder, what)
    if [_shape(array) for array in arrays.values()] != [(width,)]:
        raise _wrong_shape(name, arrays, width)
    return _checked(next(iter(arrays.values())), name).ravel()


def load_directions(
    file: VectorFile, folder: Path, width: int, layers: Sequence[int], rank: int
) -> dict[int, Floats]:
    """[rank, width] for each of the model's layers that the file has a direction for."""
    name, arrays = f"the direction {file.path}", _read(file, folder, "the direction")
    wanted = (width,) if rank == 1 else (rank, width)
    if file.row is not None:
        arrays = {key: _row_of(array, key, file.row, width, name) for key, array in arrays.items()}
    shapes, first = {_shape(array) for array in arrays.values()}, next(iter(arrays.values()), None)
    if len(arrays) == 1 and shapes == {(len(layers), *wanted)}:
        rows = enumerate(first.reshape(len(layers), -1, width))  # type: ignore[union-attr]
        return {layer: _checked(row, name) for layer, row in rows if row.any()}
    is_by_block = list(arrays) == list(map(str, layers[:-1])) and len(arrays) > 1
    if is_by_block or (len(arrays) == 1 and shapes == {(len(layers) - 1, *wanted)}):
        raise StudyError(
            f"{name} has a vector for each block, and does not say whether that enters the block "
            f"or leaves it. Pick one with row or key, or save {len(layers)}: one for each of "
            f"layers 0 to {layers[-1]}, with zeros where you have none."
        )
    if shapes != {wanted}:
        raise _wrong_shape(name, arrays, width, rank, ". Pick one with key or row")
    if len(arrays) > 1:
        numbered = zip(_layers_named(list(arrays), name), arrays.values(), strict=True)
        return {layer: _checked(array, name) for layer, array in numbered if array.any()}
    site = exported_site(file.path, folder)
    return dict.fromkeys(
        np.ravel(site["layer"]).tolist() if site else layers, _checked(first, name)
    )


def _layers_named(names: list[str], owner: str) -> list[int]:
    """A module's path counts blocks from 0, and stands for what the block gives out."""
    if not all(
        re.search(r"(?i)layer|block|(?<![a-z])[lh][._]?\d|(^|[ .])\d+ ?$", n) for n in names
    ):
        raise StudyError(
            f"{owner} holds {', '.join(names[:4])}, which name no layers. Pick one with key."
        )
    is_output = [bool(_MODULE_PATH.search(name)) and "resid_pre" not in name for name in names]
    return [int(n) for n in np.add(layer_numbers(names, owner), is_output)]


def _read(file: VectorFile, folder: Path, what: str) -> dict[str, Any]:
    """Arrays or tensors by name, without single numbers."""
    paths, found = vector_files(file.path, folder), {}
    try:
        for path in paths:
            arrays = {k: v for k, v in _named(_load(path), "") if np.prod(v.shape) > 1}
            if file.key is not None and file.key not in arrays:
                raise StudyError(
                    f"{path.name} has no key {file.key!r}. {nearest(file.key, arrays)}"
                )
            is_own = exported_site(str(path), folder) is not None
            for key, array in arrays.items():
                if key == file.key or (
                    file.key is None and (not is_own or _OWN_VECTOR.fullmatch(key))
                ):
                    found[f"{path.stem} {key}" if len(paths) > 1 else key] = array
    except StudyError:
        raise
    except OSError as error:
        raise StudyError(f"cannot read {what} {file.path}: {error.strerror or error}") from error
    except pickle.UnpicklingError as error:
        raise StudyError(
            f"{what} {file.path} is damaged, or holds more than tensors, such as numpy arrays. "
            "Reading those could run code. Save a tensor or a dict of tensors with torch.save."
        ) from error
    except (ValueError, EOFError, RuntimeError, LookupError, SafetensorError) as error:
        raise StudyError(f"{what} {file.path} is not a plain numeric array: {error}") from error
    return found


def _load(path: Path) -> Any:
    if path.suffix == ".npy":
        return np.lib.format.open_memmap(path, mode="r")
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file  # it imports torch

        return load_file(path)
    return torch.load(path, map_location="cpu", weights_only=True)


def _named(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, np.ndarray | torch.Tensor):
        yield name, value.to_dense() if isinstance(value, torch.Tensor) else value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named(item, f"{name}.{key}".lstrip("."))
    elif isinstance(value, list | tuple) and value and all(map(torch.is_tensor, value)):
        yield name, torch.stack(list(value))


def _shape(array: Any) -> tuple[int, ...]:
    return tuple(size for size in array.shape if size != 1)


def _row_of(array: Any, key: str, row: int, width: int, name: str) -> Any:
    """A decoder that was saved as a linear layer has its features in columns."""
    array = array.squeeze()
    is_linear = array.ndim == 2 and (array.shape[1] != width or key.endswith("decoder.weight"))
    rows = array.T if is_linear and array.shape[0] == width else array
    if rows.ndim > 1 and row >= len(rows):
        raise StudyError(f"{name} has no row {row}; its rows are 0 to {len(rows) - 1}")
    if rows.ndim < 2:
        raise StudyError(f"{name} holds a single vector, which has no rows. Name a matrix with key")
    return rows[row]


def _checked(array: Any, name: str) -> Floats:
    values = array.detach().double().numpy() if torch.is_tensor(array) else np.array(array)
    values = np.atleast_2d(values.squeeze())
    if values.dtype.kind not in "fiu" or not (
        np.isfinite(values).all() and values.any(axis=1).all()
    ):
        raise StudyError(f"{name} must hold finite numbers, not all of them zero")
    return np.asarray(values, np.float64)


def _wrong_shape(
    name: str, arrays: dict[str, Any], width: int, rank: int = 1, advice: str = ""
) -> StudyError:
    shapes = [f"{list(array.shape)}{f' ({key})' * bool(key)}" for key, array in arrays.items()]
    count = "one vector" if rank == 1 else f"{rank} vectors"
    if not shapes:
        return StudyError(f"{name} holds no tensor, or list of tensors")
    return StudyError(
        f"{name} has shape {' and '.join(shapes[:6])}, but must be {count} of width "
        f"{width}, that of the residual stream{advice}"
    )


def exported_site(address: str, folder: Path) -> dict[str, Any] | None:
    """The `layer` and the site of what probegate exported, or None for other weights."""
    path = folder / Path(address).expanduser()
    if path.suffix != ".safetensors" or not path.is_file():
        return None
    with safe_open(path, framework="pt") as tensors:
        site = (tensors.metadata() or {}).get("probegate_site")
    with suppress(OSError, ValueError):  # before 0.3.0, only the file beside it told
        match json.loads(site or path.with_suffix(".json").read_bytes()):
            case {"layer": layer, "position": _} as found:
                return {"layer": layer} | {k: found.get(k, v) for k, v in SITE_KEYS.items()}
    return None
