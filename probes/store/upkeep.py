"""What the cache holds, and the removal of what is no longer used."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from filelock import FileLock, Timeout

from probegate.probes.atomic import PARTIAL_SUFFIX
from probegate.probes.errors import StudyError
from probegate.probes.store.entries import LOCK_SUFFIX, RUN_PREFIX, RUNS, Kind, is_entry, locked

# The folder is the user's choice, and may hold their files too, even under such names.
_DIGEST = re.compile(r"[0-9a-f]{32}(\.npz)?")
_DAY = 24 * 3600


@dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    files: list[Path]
    size: int
    idle_days: float


def entries(root: Path) -> list[Entry]:
    found = []
    for kind in get_args(Kind):
        for path in _named_by_digest(root / kind):
            inside = _named_by_digest(path) if path.is_dir() else [path]
            if files := list(filter(is_entry, inside)):
                idle = (time.time() - path.stat().st_mtime) / _DAY
                size = sum(file.stat().st_size for file in files)
                found.append(Entry(kind, path, files, size, idle))
    return found


def total(found: list[Entry]) -> str:
    megabytes = sum(entry.size for entry in found) / 1e6
    return f"{megabytes:,.1f} MB in {len(found):,} {'entry' if len(found) == 1 else 'entries'}"


def prune(root: Path, days: float) -> list[Entry]:
    """Removes the entries that no run has used for so long, and what killed runs left behind."""
    if not root.is_dir():
        return []
    with locked(root / RUNS):
        for lock in (root / RUNS).glob(f"*{LOCK_SUFFIX}"):
            try:
                with FileLock(lock, blocking=False):
                    pass
            except Timeout:
                raise StudyError(f"a run is using {root}; prune it once that has ended") from None
        idle = [entry for entry in entries(root) if entry.idle_days >= days]
        for file in [*_leftovers(root), *(file for entry in idle for file in entry.files)]:
            file.unlink(missing_ok=True)
        for entry in idle:
            with suppress(OSError):  # it was a file, or holds something of the user's
                entry.path.rmdir()
        for scratch in (root / RUNS).glob(RUN_PREFIX + "?" * 32):
            shutil.rmtree(scratch)
    return idle


def _leftovers(root: Path) -> Iterator[Path]:
    for folder in (root / name for name in (RUNS, *get_args(Kind))):
        yield from folder.glob(f"*{LOCK_SUFFIX}")
        for each in [folder, *_named_by_digest(folder)]:
            yield from each.glob(f".*{PARTIAL_SUFFIX}")


def _named_by_digest(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _DIGEST.fullmatch(path.name)]
