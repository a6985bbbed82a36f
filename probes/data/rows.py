"""A row of the wanted columns, and how columns are found by name."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from probegate.probes import limits
from probegate.probes.errors import StudyError, nearest

Kept = Collection[int] | None  # the rows of a file that a study uses, from 0; None for all


@dataclass(frozen=True)
class Row:
    place: str  # for messages: "prompts.csv, line 7"
    cells: dict[str, Any]


@dataclass(frozen=True)
class Table:
    rows: list[Row]  # those that are kept
    rows_in_file: int


def collect(name: str, rows: Iterable[Row], wanted: Kept) -> Table:
    """Other rows are only counted, so that a large file needs little memory."""
    kept: list[Row] = []
    count = 0
    for count, row in enumerate(rows, start=1):
        if wanted is None or count - 1 in wanted:
            kept.append(row)
        require_few_enough(name, len(kept), count)
    if not kept:
        raise StudyError(f"{name} has no rows")
    return Table(kept, count)


def require_few_enough(name: str, used: int, in_file: int = 0) -> None:
    if used > limits.STUDY_ROWS:
        raise StudyError(f"{name}: a study holds at most {limits.STUDY_ROWS:,} rows; set limit")
    if in_file > limits.FILE_ROWS:
        raise StudyError(f"{name}: a file holds at most {limits.FILE_ROWS:,} rows; save a sample")


def is_blank(cell: Any) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


def find_column(name: str, header: Sequence[Any], place: str) -> int | None:
    """Names match whatever their case or the spaces around them."""
    matches = [i for i, cell in enumerate(header) if cell == name] or [
        i for i, cell in enumerate(header) if _fold(cell) == _fold(name)
    ]
    if len(matches) > 1:
        raise StudyError(f"{place}: {len(matches)} columns are named {name!r}")
    return matches[0] if matches else None


def no_column(place: str, name: str, header: Sequence[Any]) -> str:
    return f"{place}: no column {name!r}. {nearest(name, [str(cell)[:40] for cell in header])}"


def _fold(name: Any) -> str:
    return " ".join(str(name).replace("_", " ").split()).casefold()
