"""Many small answers in one entry, for questions that are cheap but need a slow import."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from probegate.probes.errors import StudyError
from probegate.probes.store import entries
from probegate.probes.store.keys import digest

_MOST_CHARACTERS = 16_000_000  # a run that asks for more hardly notices an import


class Memo:
    """Answers come back as JSON gives them, the first time too. With no file, none is kept."""

    def __init__(self, file: Path | None) -> None:
        self._file, self._is_changed = file, False
        self._answers: dict[str, str] = {}
        if file and entries.is_intact(file):
            entries.mark_as_used(file)
            self._answers = json.loads(entries.read(file)["answers"].tobytes())
        self._size = sum(map(len, self._answers.values()))

    def ask(self, question: Sequence[Any], answer: Callable[[], Any]) -> Any:
        if self._size > _MOST_CHARACTERS:
            return answer()
        if (key := digest(*question)) not in self._answers:
            self._answers[key], self._is_changed = json.dumps(answer(), default=dict), True
            self._size += len(self._answers[key])
        return json.loads(self._answers[key])

    def save(self, store: Callable[[Path, bytes], None]) -> None:
        """A full one starts afresh. A cache that cannot be written costs only the import."""
        if self._file and self._is_changed:
            kept = json.dumps(self._answers if self._size <= _MOST_CHARACTERS else {}).encode()
            with suppress(StudyError):
                store(self._file, entries.packed({"answers": np.frombuffer(kept, np.uint8)}))
            self._is_changed = False
