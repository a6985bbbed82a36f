"""Checks that users register, and the studies that each applies to."""

import inspect
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType

from probegate.probes.study.claims import Check
from probegate.probes.study.extensions import EXTENSION_PREFIX
from probegate.probes.study.imports import (
    hashes_of,
    imported_by,
    is_installed,
    pytest_entries,
    require_current,
)
from probegate.probes.study.loading import LoadedStudy

_PYTEST = ("_pytest", "pluggy")  # what called them has not registered the check


@dataclass(frozen=True)
class OwnCheck:
    function: Check
    kinds: tuple[str, ...]
    files: tuple[Path, ...]  # where it is registered, where it is written, and what led there
    conftest: Path | None  # the one that was being loaded, if any
    extension: str | None  # likewise
    module: str  # whose running registered it; __main__ for a script or a notebook
    run: CodeType | None  # tells one running of that module, or one cell, from the next

    def applies_to(self, file: LoadedStudy) -> bool:
        """A module runs once however many conftests import it, so those are looked for too."""
        if self.extension is not None:
            own = [Path(inspect.getfile(module)) for module in file.extensions]
            is_imported = self.module != self.extension and self.files[0] in imported_by(own)
            return is_imported or self.extension in [module.__name__ for module in file.extensions]
        if self.conftest is None or file.folder.resolve().is_relative_to(self.conftest.parent):
            return True
        return self.files[0] in imported_by(pytest_entries(file.folder))

    def replaces(self, old: "OwnCheck") -> bool:
        """A reload replaces a module's checks, and a cell that is run again those of their name."""
        if self.module != old.module:
            return False
        if self.run is old.run:
            return _definition(self) == _definition(old)
        return self.module != "__main__" or self.function.__name__ == old.function.__name__


def _definition(check: OwnCheck) -> object:
    function = inspect.unwrap(check.function)
    captured = repr([inspect.getclosurevars(function).nonlocals, function.__defaults__])
    return check.kinds, check.function.__name__, function.__code__, captured


registered: list[OwnCheck] = []


def register(function: Check, kinds: tuple[str, ...]) -> None:
    """To be called by the decorator itself."""
    frames = (each.frame for each in inspect.stack(0)[2:])
    stack = list(takewhile(lambda frame: not _module_of(frame).startswith(_PYTEST), frames))
    path = {frame: Path(frame.f_code.co_filename).resolve() for frame in stack}
    modules = {f: _module_of(f) for f in stack if f.f_code.co_name == "<module>"}
    conftest = next((each for each in path.values() if each.name == "conftest.py"), None)
    extension = next((n for n in modules.values() if n.startswith(EXTENSION_PREFIX)), None)
    callers = [path[f] for f in modules if modules[f] != "__main__" and not is_installed(path[f])]
    written = Path(inspect.getsourcefile(inspect.unwrap(function)) or path[stack[0]]).resolve()
    files = (path[stack[0]], written, *callers, *filter(None, [conftest]))
    module, run = next(((modules[frame], frame.f_code) for frame in modules), ("__main__", None))
    check = OwnCheck(function, kinds, files, conftest, extension, module, run)
    require_current(hashes_of(imported_by(files)))
    registered[:] = [*(old for old in registered if not check.replaces(old)), check]


def _module_of(frame: FrameType) -> str:
    """Its name, and its file too where modules may share the name, as conftests do."""
    name = str(frame.f_globals.get("__name__"))
    is_unique = name == "__main__" or name.startswith(EXTENSION_PREFIX)
    return name if is_unique else f"{name} {frame.f_code.co_filename}"


def own_checks_of(file: LoadedStudy) -> list[OwnCheck]:
    return [check for check in registered if check.applies_to(file)]
