"""Progress bars for stages that turn out to be long."""

import sys
from typing import Any, TextIO

from tqdm import tqdm

# The pytest plugin points this at the real terminal, past output capture.
stream: TextIO | None = None


def progress_bar(stage: str, total: int, unit: str) -> "tqdm[Any]":
    target = stream or sys.stderr
    interactive = target.isatty()
    return tqdm(
        desc=stage,
        total=total,
        unit=unit,
        file=target,
        leave=False,
        delay=2 if interactive else 10,
        mininterval=0.2 if interactive else 30,
    )
