"""Results for single rows, which one process or several compute a batch at a time."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from probegate.probes.arrays import Arrays, Batches, gathered
from probegate.probes.progress import Progress
from probegate.probes.store import entries
from probegate.probes.store.keys import digest

_RUNS_PER_SHARE = 4  # neighbours share work, so rows are dealt in runs


@dataclass(frozen=True)
class Worker:
    rank: int
    count: int
    store: Callable[[Path, bytes], None]
    computed: Counter[str] = field(default_factory=Counter)  # rows, by their unit


class RowTable:
    """Only rows that were never seen are computed."""

    def __init__(self, folder: Path, worker: Worker) -> None:
        self._folder, self._worker = folder, worker
        self._places: dict[str, tuple[Path, int]] = {}
        self._seen: set[Path] = set()

    def fill(
        self, keys: Sequence[str], compute: Callable[[list[int]], Batches], stage: str, unit: str
    ) -> "RowTable":
        """`compute` is given the missing rows, and numbers its batches' rows within that list."""

        def work(missing: list[int]) -> Iterable[int]:
            for rows, arrays in compute(missing):
                self.add([keys[missing[row]] for row in rows], arrays)
                yield len(rows)

        self.share_out(keys, work, stage, unit)
        return self

    def share_out(
        self,
        keys: Sequence[str],
        work: Callable[[list[int]], Iterable[int]],
        stage: str,
        unit: str,
        others: Sequence["RowTable"] = (),
    ) -> None:
        """`work` stores the given rows here and in the `others`, and counts each batch of them.

        A process starts with its own share. It then takes each other share's lock in turn, so it
        waits for a process that is at work, and stands in for one that is absent or has died.
        """
        rank, count, tables = self._worker.rank, self._worker.count, [self, *others]
        runs = np.array_split(np.array(_firsts(keys), dtype=int), _RUNS_PER_SHARE * count)

        def lacking(share: int) -> list[int]:
            known = [table.refreshed()._places for table in tables]
            rows = np.concatenate(runs[share::count]).tolist()
            return [row for row in rows if any(keys[row] not in places for places in known)]

        for share in filter(lacking, [*range(rank, count), *range(rank)]):
            with entries.locked(self._folder.with_name(f"{self._folder.name}-{share}")):
                if missing := lacking(share):
                    with Progress(desc=stage, total=len(missing), unit=unit) as progress:
                        for done in work(missing):
                            progress.update(done)
                    self._worker.computed[unit] += len(missing)

    def refreshed(self) -> "RowTable":
        """With what other runs have stored by now."""
        entries.mark_as_used(self._folder)
        for file in sorted(set(self._folder.glob("*.npz")) - self._seen):
            if entries.is_intact(file):
                self._index(file, entries.read(file, ["keys"])["keys"].astype(str).tolist())
        return self

    def add(self, keys: Sequence[str], arrays: Arrays) -> None:
        if rows := self.missing(keys):
            new_keys = [keys[row] for row in rows]
            columns = {name: values[rows] for name, values in arrays.items()}
            content = entries.packed({"keys": np.array(new_keys, dtype=bytes)} | columns)
            file = self._folder / f"{hashlib.sha256(content).hexdigest()[:32]}.npz"
            self._worker.store(file, content)
            self._index(file, new_keys)

    def read(self, keys: Sequence[str], names: list[str] | None = None) -> Arrays:
        return gathered(self.stream(keys, names))

    def stream(self, keys: Sequence[str], names: list[str] | None = None) -> Batches:
        """One stored batch at a time. Their arrays may differ in shape."""
        wanted: dict[Path, list[tuple[int, int]]] = {}
        for row, key in enumerate(keys):
            file, index = self._places[key]
            wanted.setdefault(file, []).append((row, index))
        for file, places in wanted.items():
            (rows, indices), stored = np.transpose(places), entries.read(file, names)
            yield rows, {name: stored[name][indices] for name in stored if name != "keys"}

    def fingerprint(self, keys: Sequence[str]) -> str:
        """Of the stored values themselves, since each file is named for its content."""
        return digest([(self._places[key][0].stem, self._places[key][1]) for key in keys])

    def missing(self, keys: Sequence[str]) -> list[int]:
        """The first position of each key that is not stored."""
        return [row for row in _firsts(keys) if keys[row] not in self._places]

    def _index(self, file: Path, keys: Iterable[str]) -> None:
        self._seen.add(file)
        for index, key in enumerate(keys):
            self._places.setdefault(key, (file, index))


def _firsts(keys: Sequence[str]) -> list[int]:
    return sorted({key: row for row, key in reversed(list(enumerate(keys)))}.values())
