"""Progress of stages that turn out to be long: a bar on a terminal, and one line in a log."""

import sys
import time
from typing import TYPE_CHECKING, Any, TextIO

from tqdm import tqdm

# The pytest plugin points this at the real terminal, past output capture.
stream: TextIO | None = None
logged: set[str] = set()  # the stages of this study that have had their line
_QUIET_SECONDS = {True: 2.0, False: 10.0}  # on a terminal, and in a log

_Base = tqdm[Any] if TYPE_CHECKING else tqdm


class Progress(_Base):  # type: ignore[misc, valid-type]
    """It takes tqdm's arguments, so that the hub's client and transformers can use it too."""

    def __init__(self, *args: Any, **keys: Any) -> None:
        target = stream or sys.stderr
        self._is_terminal = target.isatty()
        delay = _QUIET_SECONDS[self._is_terminal]
        self._shown_from = time.monotonic() + delay
        keys.pop("name", None)
        super().__init__(*args, **keys | {"file": target, "leave": False, "delay": delay})

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if time.monotonic() < self._shown_from:
            return False
        if self._is_terminal:
            return bool(super().display(msg, pos))
        if msg is None and self.desc not in logged:
            logged.add(self.desc)
            print(f"\nprobegate: working on {self.desc}", file=self.fp, flush=True)
        return False
