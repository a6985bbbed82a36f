"""Work that does not fit in memory is tried again in smaller parts."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from probegate.probes.errors import StudyError

T = TypeVar("T")
ONE_PROMPT = (
    "a single prompt: shorten the longest, or set max_memory under [model] to leave more free"
)
ONE_FIT = "a single fit: use fewer rows, or set max_memory under [model] to leave more free"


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
                # On a CPU, torch raises a bare RuntimeError.
                is_known = isinstance(error, MemoryError | torch.OutOfMemoryError)
                if not is_known and "can't allocate memory" not in str(error):
                    raise
                limit = len(rows) // 2
            else:
                left = left[len(rows) :]
                yield rows, result
                continue
            if limit == 0:
                raise StudyError(f"there is not enough memory for {least}. Finished work is kept.")
            torch.cuda.empty_cache()  # only here, once the traceback has let go of its tensors


def free_the_cards() -> None:
    """Torch keeps what a freed model held, and the next one would then be offloaded."""
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()
