"""Activations that were collected elsewhere, read one layer at a time."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from glob import glob
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from safetensors import SafetensorError, safe_open

from probegate.probes.arrays import Floats
from probegate.probes.data.activations import Activations, ActivationSource
from probegate.probes.data.dataset import Dataset
from probegate.probes.errors import StudyError
from probegate.probes.store.keys import digest

_SUFFIXES = (".npy", ".safetensors", ".npz")
_NEGATIVE = re.compile(r"(?<![^\W_])-\d")
_LAYER = re.compile(r"(?:layers?|blocks?|(?<![a-z])[lh])[-_. ]?(\d+)(?![a-z\d])", re.IGNORECASE)


@dataclass(frozen=True)
class _Stored:
    name: str
    shape: tuple[int, ...]
    read: Callable[[Any], Floats]


def open_activations(
    address: str, folder: Path, dataset: Dataset, hash_of: Callable[[Path], str]
) -> ActivationSource:
    """`address` is a file, a folder with a file for each layer, or a glob pattern."""
    files = activation_files(address, folder)
    try:
        arrays = [array for file in files for array in _arrays_in(file)]
    except (OSError, ValueError, EOFError, SafetensorError, BadZipFile) as error:
        raise StudyError(f"{address}: not a plain numeric array file: {error}") from error
    return _source(arrays, address, [(file.name, hash_of(file)) for file in files], dataset)


def activations_in_memory(array: Floats, name: str, dataset: Dataset) -> ActivationSource:
    return _source([_plain("", array)], name, array, dataset)


def _source(
    arrays: list[_Stored], address: str, content: Any, dataset: Dataset
) -> ActivationSource:
    layers, used = _layers(arrays, address), [row.row_in_files for row in dataset.examples]
    n_rows, width = arrays[0].shape[-2:]
    if n_rows != dataset.rows_in_files and (n_rows != len(used) or dataset.is_sampled):
        raise StudyError(
            f"{address} has {n_rows} rows (shape {list(arrays[0].shape)}, read as "
            f"[layers, rows, width]), but the data has {dataset.rows_in_files}"
        )
    rows = slice(None) if n_rows == len(used) else np.array(used)
    readers: dict[int, Callable[[], Floats]] = {
        number: partial(lambda read: read()[rows], read) for number, read in layers.items()
    }
    found = Activations(readers, digest(content, n_rows == len(used) or used), address)
    return ActivationSource(sorted(layers), width, lambda reading: found)


def activation_files(address: str, folder: Path) -> list[Path]:
    path = folder / Path(address).expanduser()
    if path.is_dir():
        files = [file for file in path.glob("[!.]*") if file.suffix in _SUFFIXES]
        files = [file for file in files if file.suffix != ".npz"] or files
    else:
        matches = [path] if path.exists() else glob(address, root_dir=folder)  # noqa: PTH207
        files = [folder / match for match in matches]
    if not files:
        raise StudyError(f"no .npy, .npz or .safetensors file at {address}")
    for file in files:
        if file.suffix not in _SUFFIXES:
            raise StudyError(f"{file.name}: activations must be .npy, .npz or .safetensors")
    return sorted(files)


def _arrays_in(file: Path) -> list[_Stored]:
    if file.suffix == ".npy":
        return [_plain(file.stem, np.lib.format.open_memmap(file, mode="r"))]
    if file.suffix == ".npz":
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            return [_plain(_name(file, key, archive.files), archive[key]) for key in archive.files]

    def read(name: str, index: Any) -> Floats:
        with safe_open(file, framework="pt") as tensors:  # numpy has no bfloat16
            values: Floats = tensors.get_slice(name)[index].float().numpy()
            return values

    with safe_open(file, framework="pt") as tensors:
        shapes = {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118
    return [
        _Stored(_name(file, key, list(shapes)), shape, partial(read, key))
        for key, shape in shapes.items()
    ]


def _plain(name: str, array: Any) -> _Stored:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub":
        raise ValueError(f"it holds {getattr(array, 'dtype', 'something else')}")
    return _Stored(name, array.shape, array.__getitem__)


def _name(file: Path, key: str, keys: list[str]) -> str:
    """Whichever of the two tells the layer."""
    is_key = len(keys) > 1 or (
        (_LAYER.search(key) or _NEGATIVE.search(key)) and not re.search(r"\d", file.stem)
    )
    return key if is_key else file.stem


def _layers(arrays: list[_Stored], address: str) -> dict[int, Callable[[], Floats]]:
    shapes = {array.shape for array in arrays}
    shape = next(iter(shapes), ())
    if len(shapes) != 1 or 0 in shape or len(shape) not in ((2, 3) if len(arrays) == 1 else (2,)):
        raise StudyError(
            f"{address}: expected one array of [layers, rows, width], or one of [rows, width] "
            f"for each layer, but found shapes {sorted(map(list, shapes))}"
        )
    if len(shape) == 3:
        return {number: partial(arrays[0].read, number) for number in range(shape[0])}
    numbers = layer_numbers([array.name for array in arrays], address)
    return {
        number: partial(array.read, slice(None))
        for number, array in zip(numbers, arrays, strict=True)
    }


def layer_numbers(names: list[str], address: str) -> list[int]:
    for name in filter(_NEGATIVE.search, names):
        raise StudyError(
            f"{address}: {name} counts layers from the end, which does not say how deep it "
            "lies. Name each array for its layer counted from 0, as in layer_12."
        )
    if len(names) == 1:
        return [int(named[1]) if (named := _LAYER.search(names[0])) else 0]
    # The layer is the one number that differs between the names.
    numbers = [[int(digits) for digits in re.findall(r"\d+", name)] for name in names]
    varying = [column for column in zip(*numbers, strict=False) if len(set(column)) > 1]
    if len(varying) != 1 or len(set(varying[0])) != len(names):
        found = ", ".join(names[:4])
        raise StudyError(f"{address}: name each array for its layer, as in layer_12; found {found}")
    return list(varying[0])
