"""Work that does not fit in memory is tried again in smaller parts."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import psutil

from probegate.probes.deferred import torch
from probegate.probes.errors import StudyError

T = TypeVar("T")
ONE_PROMPT = (
    "a single prompt: shorten the longest, or set max_memory under [model] to leave more free"
)
ONE_FIT = "a single fit: use fewer rows, or set max_memory under [model] to leave more free"
_CONTAINER_LIMITS = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]


def backing_off(
    batches: Iterable[Sequence[int]], work: Callable[[list[int]], T], least: str = ONE_PROMPT
) -> Iterator[tuple[list[int], T]]:
    """Does the work on each batch. Once memory runs out, on half as many rows at a time."""
    limit = sys.maxsize
    for batch in batches:
        left = list(batch)
        while left:
            rows = left[:limit]
            try:
                result = work(rows)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                limit = len(rows) // 2
            else:
                left = left[len(rows) :]
                yield rows, result
                continue
            if limit == 0:
                raise StudyError(f"there is not enough memory for {least}. Finished work is kept.")
            torch.cuda.empty_cache()  # only here, once the traceback has let go of its tensors


@cache
def total_memory() -> int:
    """In bytes, within any container's limit."""
    total: int = psutil.virtual_memory().total
    for limit in map(Path, _CONTAINER_LIMITS):
        with suppress(OSError, ValueError):  # there is no such limit
            total = min(total, int(limit.read_text()))
    return total


def free_memory() -> int:
    unused = total_memory() - psutil.Process().memory_info().rss
    return int(min(unused, psutil.virtual_memory().available))


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch raises a bare RuntimeError."""
    is_known = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_known or "can't allocate memory" in str(error)


def free_the_cards() -> None:
    """Torch keeps what a freed model held, and the next one would then be offloaded."""
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()
