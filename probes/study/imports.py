"""Which of the user's own modules a Python file imports, found without running any of them."""

import ast
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from probegate.probes.errors import StudyError

_CONFIGS = ("pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")
_DOTTED = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*")


def project_folders(folder: Path) -> list[Path]:
    """The folder and those above it, up to the repository's root if it lies in one."""
    above = [folder.resolve(), *folder.resolve().parents]
    roots = (depth for depth, each in enumerate(above) if (each / ".git").exists())
    return above[: next(roots, len(above)) + 1]


def pytest_entries(folder: Path) -> list[Path]:
    """What pytest loads for a study here: each conftest.py, and the plugins that -p names."""
    entries = []
    for each in project_folders(folder):
        entries += [each / "conftest.py"] * (each / "conftest.py").is_file()
        texts = [(each / n).read_text("utf-8", "replace") for n in _CONFIGS if (each / n).is_file()]
        if configs := [text for text in texts if "pytest" in text or not text.strip()]:
            for name in re.findall(r"""(?<![\w-])-p["',\s]*([A-Za-z_][\w.]*)""", "".join(configs)):
                entries += _files_of(name, [each, each / "src"])
            break
    return entries


def imported_by(files: Iterable[Path]) -> set[Path]:
    """The files, and every module outside the installed libraries that they lead to."""
    found, waiting = set(), [file.resolve() for file in files]
    while waiting:
        if (file := waiting.pop()) not in found and file.is_file():
            found.add(file)
            if not is_installed(file):
                waiting += _imports_of(file)
    return found


def is_installed(path: Path) -> bool:
    roots = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    return "site-packages" in path.parts or any(path.is_relative_to(root) for root in roots)


def source_hash(file: Path) -> str:
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def hashes_of(files: Iterable[Path]) -> dict[Path, str]:
    return {file: source_hash(file) for file in files if not is_installed(file)}


def require_current(hashes: dict[Path, str]) -> None:
    """A module that was edited after its import still runs its old code, under the new hash."""
    names = {path.name for path in hashes}
    for module in list(sys.modules.values()) if hashes else []:
        spec = getattr(module, "__dict__", {}).get("__spec__")  # each import has its own
        if (origin := getattr(spec, "origin", None)) and origin.rpartition(os.sep)[2] in names:
            now = hashes.get(Path(origin).resolve())
            if now and vars(spec).setdefault("probegate_hash", now) != now:
                raise StudyError(
                    f"{Path(origin).name} was edited after it was imported. Reload it with "
                    "importlib.reload, or restart Python."
                )


@contextmanager
def importing_beside(file: Path) -> Iterator[None]:
    """Lets a file import its neighbours, though another study's may have had the same names."""
    folder = file.resolve().parent
    for path in (path for path in imported_by([file]) if path.is_relative_to(folder)):
        name = ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
        known = getattr(sys.modules.get(name), "__file__", None)
        if known and not is_installed(Path(known)) and Path(known).resolve() != path:
            del sys.modules[name]
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def registers_checks(file: Path) -> bool:
    nodes = list(_nodes(file))
    aliases = {
        node.asname or node.name
        for node in nodes
        if isinstance(node, ast.alias) and node.name == "probegate"
    }
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id=owner), attr="check") if owner in aliases:
                return True
            case ast.ImportFrom(module="probegate", names=names):
                if any(alias.name in ("check", "*") for alias in names):
                    return True
    return False


def _nodes(file: Path) -> Iterator[ast.AST]:
    try:
        return ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):  # importing it will say so
        return iter(())


def _imports_of(file: Path) -> Iterator[Path]:
    nearby = [root for each in project_folders(file.parent) for root in (each, each / "src")]
    roots = nearby + [Path(each).resolve() for each in sys.path]
    roots = [root for root in dict.fromkeys(roots) if root.is_dir() and not is_installed(root)]
    for node in _nodes(file):
        match node:
            case ast.Import(names=names):
                for alias in names:
                    yield from _files_of(alias.name, roots)
            case ast.ImportFrom(module=module, names=names, level=level):
                among = list(file.parents[level - 1 : level]) if level else roots
                for alias in names:
                    yield from _files_of(f"{module or ''}.{alias.name}".lstrip("."), among)
            case ast.Constant(value=str(name)) if _DOTTED.fullmatch(name):
                # As given to import_module or pytest_plugins. A word must not match a far file.
                yield from _files_of(name, nearby[:2])


def _files_of(name: str, roots: Iterable[Path]) -> list[Path]:
    """Of the module and the packages above it, under the first root that has any."""
    parts = name.split(".")
    for root in roots if parts[0] != "probegate" else []:
        stems = [root.joinpath(*parts[: count + 1]) for count in range(len(parts))]
        files = [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py"))]
        if found := [file.resolve() for file in files if len(name) < 200 and file.is_file()]:
            return found
    return []
