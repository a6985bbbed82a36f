"""A sheet on which a person checks labels, and what is read back from it."""

import csv
import io
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from probegate.probes.data.rows import is_blank
from probegate.probes.data.tables import read_table
from probegate.probes.errors import StudyError, nearest
from probegate.probes.files import DataFile
from probegate.probes.store.keys import digest

COLUMNS = ("id", "why", "place", "prompt", "answer", "label", "your_label")
SAMPLED, DISPUTED, AMBIGUOUS = "sample", "probe disagrees", "ambiguous"


def row_id(prompt: str, completion: str) -> str:
    """A correction holds only for the very answer that was checked."""
    return f"row-{digest(prompt, completion)[:12]}"


def sheet(rows: Iterable[Sequence[str]]) -> bytes:
    """With a byte order mark, and with no cell that a spreadsheet would run as a formula."""
    text = io.StringIO()
    safe = (["'" * cell.lstrip().startswith(tuple("=+-@")) + cell for cell in row] for row in rows)
    csv.writer(text).writerows([COLUMNS, *safe])
    return text.getvalue().encode("utf-8-sig")


@dataclass(frozen=True)
class Review:
    labels: dict[str, str | None]  # a person's, by row id; None is ambiguous
    sampled: frozenset[str]  # the ids of the seeded sample, checked or not
    answers: dict[str, str]  # whole, by the row's place

    def id_of(self, prompt: str, completion: str, place: str) -> str:
        """The sheet's id for this row, though the answer may now be cut sooner or later."""
        whole = self.answers.get(place, "")
        text, known = whole if whole.startswith(completion) else completion, self.labels
        ids = (row_id(prompt, text[:end]) for end in range(len(text), 0, -1))
        found = (name for name in ids if name in known or name in self.sampled)
        return next(found, row_id(prompt, completion))


def read_review(file: DataFile, classes: Sequence[str]) -> Review:
    labels, sampled, known = dict[str, str | None](), set(), [*classes, AMBIGUOUS]
    for row in read_table(file, ["id", "why", "your_label"], None).rows:
        name, why, label = (
            str(row.cells[key]).strip().casefold() for key in ("id", "why", "your_label")
        )
        if why not in (reasons := [SAMPLED, DISPUTED]) and not is_blank(row.cells["why"]):
            raise StudyError(f"{row.place}: why is {why[:40]!r}. {nearest(why, reasons)}")
        sampled |= {name} if why == SAMPLED else set()
        if is_blank(row.cells["your_label"]):
            continue
        if label not in known:
            raise StudyError(f"{row.place}: your_label is {label[:40]!r}. {nearest(label, known)}")
        given = None if label == AMBIGUOUS else label
        if labels.setdefault(name, given) != given:
            raise StudyError(f"{row.place}: this row is on the sheet twice, with different labels")
    answers: dict[str, str] = {}
    with suppress(StudyError):  # these columns may have been deleted
        shown = read_table(file, ["place", "answer"], None).rows
        answers = {str(row.cells["place"]): str(row.cells["answer"]) for row in shown}
    return Review(labels, frozenset(sampled), answers)
