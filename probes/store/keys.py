"""Cache keys, made from a measurement's arguments and the code that it depends on."""

import ast
import hashlib
import inspect
import json
import sys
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
    parts, names = [], list[str]()
    waiting: list[object] = [ast.parse(source)]
    while waiting:
        match node := waiting.pop():
            case list():
                waiting += node
                parts.append(f"[{len(node)}")
            case ast.Expr(value=ast.Constant()):
                parts.append("docstring")
            case ast.AST():
                waiting += [getattr(node, name, None) for name in node._fields]
                parts.append(type(node).__name__)
                names += _imports(node) if isinstance(node, (ast.Import, ast.ImportFrom)) else ()
            case _:
                parts.append(repr(node))
    libraries = {_version(name.partition(".")[0]) for name in names}
    ours = [name.split(".")[2:] for name in names if name.startswith(f"{probes.__name__}.")]
    imported = [_ROOT.joinpath(*each).with_suffix(".py") for each in ours]
    return digest(parts, sorted(libraries)), [path for path in imported if path.is_file()]


def _imports(node: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module, *(f"{node.module}.{a.name}" for a in node.names)] if node.module else []


@cache
def _version(library: str) -> str:
    with suppress(PackageNotFoundError):
        return f"{library} {version(_DISTRIBUTIONS.get(library, library))}"
    return library
