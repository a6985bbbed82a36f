"""Which of the user's own modules a Python file imports, found without running any of them."""

import ast
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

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
