"""Checks that users register, and the studies that each applies to."""

import inspect
from dataclasses import dataclass
from pathlib import Path

from probegate.probes.study.claims import Check
from probegate.probes.study.imports import imported_by, pytest_entries


@dataclass(frozen=True)
class OwnCheck:
    function: Check
    kinds: tuple[str, ...]
    files: tuple[Path, ...]  # where it is registered, and where it is written
    conftest: Path | None  # the one that was being loaded, if any

    @classmethod
    def of_caller(cls, function: Check, kinds: tuple[str, ...]) -> "OwnCheck":
        """To be called by the decorator itself."""
        stack = [Path(frame.filename).resolve() for frame in inspect.stack(0)[2:]]
        written = Path(inspect.getsourcefile(inspect.unwrap(function)) or stack[0]).resolve()
        conftest = next((file for file in stack if file.name == "conftest.py"), None)
        return cls(function, kinds, (stack[0], written), conftest)

    def applies_in(self, folder: Path) -> bool:
        """A module runs once however many conftests import it, so those are looked for too."""
        if self.conftest is None or folder.resolve().is_relative_to(self.conftest.parent):
            return True
        return self.files[0] in imported_by(pytest_entries(folder))


registered: dict[tuple[Path, str, tuple[str, ...]], OwnCheck] = {}


def own_checks_in(folder: Path) -> list[OwnCheck]:
    return [check for check in registered.values() if check.applies_in(folder)]
