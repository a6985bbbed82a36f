"""Hashes of the files that a study reads, beside its data and its model."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from probegate.probes.data.stored_activations import activation_files
from probegate.probes.errors import StudyError
from probegate.probes.files import file_hash
from probegate.probes.fitting.given import vector_files
from probegate.probes.labels.behaviours import FUNCTION_REFERENCE, module_beside
from probegate.probes.study.loading import LoadedStudy
from probegate.probes.study.registration import lock_path


def other_file_hashes(
    file: LoadedStudy, hash_of: Callable[[Path], str] = file_hash
) -> dict[str, str]:
    """Activations, vectors, a label function and the lock. Files that are absent are left out."""
    return {name: hash_of(path) for name, path in _other_files(file) if path.is_file()}


def _other_files(file: LoadedStudy) -> Iterator[tuple[str, Path]]:
    study, folder = file.study, file.folder
    if file.path is not None:
        yield lock_path(file.path).name, lock_path(file.path)
    if name := study.labels.corrections:
        yield name, folder / Path(name).expanduser()
    arrays = [study.activations.path] if study.activations else []
    for address in arrays + [
        name for claim in study.claims.values() for name in claim.input_files()
    ]:
        paths = vector_files(address, folder)
        with suppress(StudyError):  # they may be activations
            paths = sorted({*activation_files(address, folder), *filter(Path.is_file, paths)})
        yield from ((address if len(paths) == 1 else f"{address}: {p.name}", p) for p in paths)
    if path := label_function_file(file):
        yield f"{str(study.labels.behaviour).partition(':')[0]}.py", path


def label_function_file(file: LoadedStudy) -> Path | None:
    if not (reference := FUNCTION_REFERENCE.fullmatch(file.study.labels.behaviour or "")):
        return None
    path = module_beside(reference[1], file.folder)
    return (
        Path(origin) if not path.is_file() and (origin := _installed_origin(reference[1])) else path
    )


def _installed_origin(module: str) -> str | None:
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec else None
