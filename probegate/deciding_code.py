"""The code that decides a verdict: probegate's rules, own checks, and what they import."""

import hashlib
import inspect
import os
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from probegate import checks, fixtures, probes
from probegate.checks.own_checks import own_checks_of
from probegate.input_files import label_function_file
from probegate.probes.study.imports import (
    hashes_of,
    imported_by,
    is_installed,
    pytest_entries,
    registers_checks,
    source_hash,
)
from probegate.probes.study.loading import LoadedStudy

_INSTALLED = "installed module "


@cache
def rules_version() -> str:
    roots = [Path(package.__path__[0]) for package in (checks, fixtures, probes)]
    hashes = [source_hash(file) for root in roots for file in root.rglob("*.py")]
    return hashlib.sha256(str(sorted(hashes)).encode()).hexdigest()[:32]


def users_files(file: LoadedStudy) -> dict[Path, str]:
    """The local ones, with their hashes."""
    entries = [path for check in own_checks_of(file) for path in check.files]
    entries += [Path(inspect.getfile(module)) for module in file.extensions]
    return hashes_of(sorted(imported_by([*entries, *filter(None, [label_function_file(file)])])))


def users_code(file: LoadedStudy, local: dict[Path, str]) -> dict[str, str]:
    """Hashes by path from the study's folder, or by name for an installed check."""
    installed = [check for check in own_checks_of(file) if is_installed(check.files[1])]
    hashes = {
        _INSTALLED + each.function.__module__: source_hash(each.files[1]) for each in installed
    }
    return hashes | {_name(path, file): value for path, value in local.items()}


def changes_in_code(recorded: dict[str, str], file: LoadedStudy) -> Iterator[str]:
    for name, old in recorded.items():
        path = _path(name, file)
        if path is None or not path.is_file():
            yield f"{name} is gone"
        elif source_hash(path) != old:
            yield f"{name} has changed"
    for path in sorted(imported_by(pytest_entries(file.folder))):
        if _name(path, file) not in recorded and registers_checks(path):
            yield f"{_name(path, file)} has checks that the report has not met"


def _name(path: Path, file: LoadedStudy) -> str:
    return Path(os.path.relpath(path, file.folder.resolve())).as_posix()


def _path(name: str, file: LoadedStudy) -> Path | None:
    if not name.startswith(_INSTALLED):
        return file.folder.resolve() / name
    top, *rest = name.removeprefix(_INSTALLED).split(".")
    if (spec := find_spec(top)) is None or spec.origin is None:  # a top level is not imported
        return None
    if not rest:
        return Path(spec.origin)
    stem = Path(spec.origin).parent.joinpath(*rest)
    return stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
