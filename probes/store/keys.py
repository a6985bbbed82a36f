"""Cache keys, made from a measurement's arguments and the code that it depends on."""

import ast
import hashlib
import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np

from probegate import probes
from probegate.probes.study.imports import imported_by

_ROOT = Path(probes.__file__).parent
_DISTRIBUTIONS = {"sklearn": "scikit-learn"}


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=_identity).encode()).hexdigest()[:32]


def _identity(value: Any) -> Any:
    """An object with a `fingerprint` stands for data that is too costly to hash again."""
    if isinstance(value, np.ndarray | np.generic):
        return [value.dtype.str, value.shape, hashlib.sha256(value.ravel().data).hexdigest()]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.device):
        return value.type
    if isinstance(value, Path | range | bytes | date | time | timedelta | Decimal | UUID):
        return repr(value)
    if inspect.ismethod(value):
        return [_code_of(value.__func__), value.__self__]
    if inspect.isfunction(value) and not value.__closure__:
        return _code_of(value)
    if hasattr(value, "fingerprint"):
        return [_code_of(value.__class__), value.fingerprint]
    if is_dataclass(value):
        return [_code_of(value.__class__), *(getattr(value, each.name) for each in fields(value))]
    raise TypeError(f"{value!r} cannot be part of a cache key")


@cache
def _code_of(definition: Any) -> str:
    return digest(definition.__qualname__, code_version(Path(inspect.getfile(definition))))


def code_version(file: Path) -> str:
    """Of a module, the source that it imports in turn, and the libraries that any of them use."""
    waiting, found = [file] if file.is_relative_to(_ROOT) else list(imported_by([file])), {}
    while waiting:
        if (path := waiting.pop()) not in found:
            found[path], imported = _read(path.read_bytes())
            waiting += imported
    return digest(sorted(found.values()))


@cache
def _read(source: bytes) -> tuple[str, list[Path]]:
    """A hash that ignores comments, docstrings and layout, and the files of ours it imports."""
    names = list(_imports(tree := ast.parse(source)))
    libraries = {_version(name.partition(".")[0]) for name in names}
    ours = [name.split(".")[2:] for name in names if name.startswith(f"{probes.__name__}.")]
    imported = [_ROOT.joinpath(*parts).with_suffix(".py") for parts in ours]
    for node in ast.walk(tree):
        match node:
            case ast.Expr(value=ast.Constant() as docstring):
                docstring.value = ""
    return digest(ast.dump(tree), sorted(libraries)), [path for path in imported if path.is_file()]


def _imports(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]


@cache
def _version(library: str) -> str:
    with suppress(PackageNotFoundError):
        return f"{library} {version(_DISTRIBUTIONS.get(library, library))}"
    return library
