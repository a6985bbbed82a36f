"""The code that decides a verdict: probegate's rules, own checks, and what they import."""

import hashlib
import inspect
import os
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from probegate import checks, fixtures, probes
from probegate.checks.own_checks import own_checks_in
from probegate.input_files import label_function_file
from probegate.probes.study.imports import (
    imported_by,
    is_installed,
    pytest_entries,
    registers_checks,
)
from probegate.probes.study.loading import LoadedStudy

_INSTALLED = "installed module "


@cache
def rules_version() -> str:
    roots = [Path(package.__path__[0]) for package in (checks, fixtures, probes)]
    hashes = [_hash(file) for root in roots for file in root.rglob("*.py")]
    return hashlib.sha256(str(sorted(hashes)).encode()).hexdigest()[:32]


def users_code(file: LoadedStudy) -> dict[str, str]:
    """Hashes by path from the study's folder, or by name for an installed check."""
    entries, hashes = [*filter(None, [label_function_file(file)])], {}
    entries += [Path(inspect.getfile(module)) for module in file.extensions]
    for check in own_checks_in(file.folder):
        entries += check.files
        if is_installed(check.files[1]):
            hashes[_INSTALLED + check.function.__module__] = _hash(check.files[1])
    local = sorted(path for path in imported_by(entries) if not is_installed(path))
    return hashes | {_name(path, file): _hash(path) for path in local}


def changes_in_code(recorded: dict[str, str], file: LoadedStudy) -> Iterator[str]:
    for name, old in recorded.items():
        path = _path(name, file)
        if path is None or not path.is_file():
            yield f"{name} is gone"
        elif _hash(path) != old:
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


def _hash(file: Path) -> str:
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
