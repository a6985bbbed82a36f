"""A content-addressed store of results, which computes whatever it lacks."""

import json
import shutil
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, get_type_hints

import numpy as np
from filelock import FileLock
from pydantic import ConfigDict, TypeAdapter

from probegate.probes.arrays import Arrays, Batches, Floats
from probegate.probes.errors import StudyError
from probegate.probes.files import Unreachable, download, file_hash
from probegate.probes.store import entries
from probegate.probes.store.entries import RUN_PREFIX, RUNS, Kind, cache_root
from probegate.probes.store.keys import digest
from probegate.probes.store.memo import Memo
from probegate.probes.store.row_table import RowTable, Worker
from probegate.probes.store.stopwatch import Stopwatch

P = ParamSpec("P")
T = TypeVar("T")
_CLOCK_STEP = 2  # seconds, on the coarsest file systems


class Store:
    def __init__(self, root: Path | None = None, process: tuple[int, int] = (0, 1)) -> None:
        """`process` is this one's rank, and the number that share the filling of each table."""
        self.root, self.stopwatch = cache_root(root), Stopwatch()
        self.worker = Worker(*process, self._store)
        self.scratch = self.root / RUNS / f"{RUN_PREFIX}{uuid.uuid4().hex}"
        self._leave: Callable[[], None] | None = None
        self._in_memory: dict[Path, Arrays] = {}
        self._tables: dict[Path, RowTable] = {}
        self._memos: dict[Path, Memo] = {}
        self._hashed: dict[Path, list[int]] = {}

    def close(self) -> None:
        """Lets the cache be pruned again. The end of the process does so too."""
        for memo in self._memos.values():
            memo.save(self._store)
        if self._leave is not None:
            self._leave()

    def _enter(self) -> None:
        if self._leave is None:
            with entries.locked(self.root / RUNS):  # waits for any pruning to end
                lock = entries.acquire(self.scratch)
            self._leave = weakref.finalize(self, _end_run, self.scratch, lock)

    def _entry(self, kind: Kind, key: Sequence[Any]) -> Path:
        self._enter()
        return self.root / kind / digest(*key)

    def temporary(self) -> "Store":
        """One that is removed when this run ends."""
        self._enter()
        inner = Store(self.scratch / "results")
        inner.stopwatch = self.stopwatch
        return inner

    def measure(self, stage: str, function: Callable[P, T], *args: P.args, **keys: P.kwargs) -> T:
        """The result of a pure function, which may hold arrays, numbers, text and dataclasses."""
        form = _form_of(getattr(function, "__func__", function))

        def compute() -> Arrays:
            return _flattened(form.dump_python((function(*args, **keys),), warnings=False))

        with self.stopwatch.stage(stage):
            kind: Kind = "audits" if stage == "audit" else "measurements"
            stored = self.arrays(kind, [function, args, keys], compute)
        tree = json.loads(
            str(stored["tree"]), object_hook=lambda d: stored[d[""]] if "" in d else d
        )
        result: T = form.validate_python(tree)[0]
        return result

    def measure_each(
        self,
        stage: str,
        function: Callable[Concatenate[Sequence[T], P], Iterable[Floats]],
        items: Sequence[T],
        *args: P.args,
        **keys: P.kwargs,
    ) -> Floats:
        """The function gives one array for each item, such as a layer. Each is kept as it comes."""

        def batches(missing: list[int]) -> Batches:
            results = function([items[index] for index in missing], *args, **keys)
            return (([i], {"values": result[None]}) for i, result in enumerate(results))

        table, names = self.table("measurements", function, args, keys), list(map(digest, items))
        with self.stopwatch.stage(stage):
            return table.fill(names, batches, stage, "layer").read(names, ["values"])["values"]

    def arrays(self, kind: Kind, key: Sequence[Any], compute: Callable[[], Arrays]) -> Arrays:
        """The stored result, computed first if need be, by one process only."""
        file = self._entry(kind, key).with_suffix(".npz")
        if file not in self._in_memory:
            with entries.locked(file):
                if not entries.is_intact(file):
                    self._store(file, entries.packed(compute()))
                entries.mark_as_used(file)
                self._in_memory[file] = entries.read(file)
        return self._in_memory[file]

    def table(self, kind: Kind, *key: Any) -> RowTable:
        """The key is the function that gives the rows, and all its arguments but the rows."""
        folder = self._entry(kind, key)
        return self._tables.setdefault(folder, RowTable(folder, self.worker))

    def memo(self, *key: Any) -> Memo:
        """Its new answers are stored when the run closes."""
        if (file := self._entry("tokenizers", key).with_suffix(".npz")) not in self._memos:
            self._memos[file] = Memo(file)
        return self._memos[file]

    def require_room(self, size: int, what: str) -> None:
        self._enter()
        if size > (free := shutil.disk_usage(self.root).free):
            raise StudyError(
                f"{what} would take {size / 1e9:,.1f} GB in the cache, and {free / 1e9:,.1f} GB is "
                "free. Name fewer layers, or choose another folder with --probe-cache."
            )

    def _store(self, file: Path, content: bytes) -> None:
        self.require_unchanged()
        entries.write(file, content)

    def require_unchanged(self) -> None:
        """Weights and activations are read long after they are hashed. What was computed from a
        file that has changed since must be neither stored under the old hash nor reported."""
        for file, status in self._hashed.items():
            if _status(file) != status:
                raise StudyError(f"{file.name} changed during the run. Run again.")

    def file_hash(self, file: Path) -> str:
        """Remembered until the file changes: no program can write without moving its ctime."""
        status = self._hashed.setdefault(file, _status(file))
        is_fresh = time.time() - file.stat().st_ctime < _CLOCK_STEP  # but within one clock step
        compute = cache(lambda: {"sha256": np.array(file_hash(file))})
        with suppress(entries.ReadOnly):
            if not is_fresh:
                return str(self.arrays("file-hashes", [file.resolve(), status], compute)["sha256"])
        return str(compute()["sha256"])

    def download(self, address: str) -> bytes:
        """What the address holds now; or, with no network, what it held the last time."""
        file = self._entry("downloads", [address]).with_suffix(".npz")
        try:
            content = download(address)
        except Unreachable:
            if not entries.is_intact(file):
                raise
            entries.mark_as_used(file)
            return entries.read(file)["content"].tobytes()
        with suppress(entries.ReadOnly):
            self._store(file, entries.packed({"content": np.frombuffer(content, np.uint8)}))
        return content


@cache
def _form_of(function: Callable[..., Any]) -> TypeAdapter[Any]:
    wrapped: Any = tuple.__class_getitem__(
        get_type_hints(function)["return"]
    )  # so it takes a config
    return TypeAdapter(wrapped, config=ConfigDict(arbitrary_types_allowed=True))


def _flattened(tree: Any) -> Arrays:
    """The tree as JSON, with each of its arrays beside it."""
    arrays: Arrays = {}

    def set_aside(array: Any) -> Any:
        arrays[name := str(len(arrays))] = array
        return {"": name} if array.ndim else array.item()

    return {"tree": np.array(json.dumps(tree, default=set_aside))} | arrays


def _status(file: Path) -> list[int]:
    try:
        status = file.stat()
    except FileNotFoundError:
        return []
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _end_run(scratch: Path, lock: FileLock | None) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    if lock is not None:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)
