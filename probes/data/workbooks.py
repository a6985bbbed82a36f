"""An .xlsx workbook, read as the CSV file that its one fitting sheet would be saved as."""

import io
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from probegate.probes import limits
from probegate.probes.data.grids import Grid, WrongShape, likeliest, under_header
from probegate.probes.data.rows import Kept, Row, Table, collect, is_blank
from probegate.probes.errors import StudyError
from probegate.probes.files import DataFile, require_size


@dataclass(frozen=True)
class _Lost:
    """A cell whose text the spreadsheet has not kept. It is an error in a wanted column only."""

    cause: str


def read_workbook(file: DataFile, columns: Sequence[str], kept: Kept) -> Table:
    try:
        with zipfile.ZipFile(io.BytesIO(file.content)) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        require_size(file.name, unpacked, limits.DOCUMENT_BYTES, "save the sheet as CSV")
        with warnings.catch_warnings(action="ignore"):  # about styles and such, which go unread
            return _only_fitting_sheet(file, columns, kept)
    except StudyError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise StudyError(
            f"{file.name}: not a readable .xlsx workbook, or one with a password ({error})"
        ) from error


def _only_fitting_sheet(file: DataFile, columns: Sequence[str], kept: Kept) -> Table:
    # One pass sees the values that were saved, and the other which cells are formulas.
    books = [
        openpyxl.load_workbook(io.BytesIO(file.content), read_only=True, data_only=values)
        for values in (True, False)
    ]
    tables, problems = {}, []
    for values, formulas in zip(*(book.worksheets for book in books), strict=True):
        name = f"{file.name}, sheet {values.title!r}"
        try:
            rows = under_header(name, _grid(name, values, formulas), columns)
            tables[values.title] = collect(name, _intact(rows), kept)
        except WrongShape as problem:
            if problem.header_found:
                raise
            problems.append(problem)
    if len(tables) > 1:
        raise StudyError(
            f"{file.name}: the sheets {', '.join(map(repr, tables))} all have these columns. Save "
            "each one that is meant as a file of its own."
        )
    if not tables:
        raise likeliest(problems)
    return next(iter(tables.values()))


def _grid(name: str, values: Any, formulas: Any) -> Grid:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs record too few rows, which would drop the rest
    for number, pair in enumerate(zip(values.rows, formulas.rows, strict=True), start=1):
        cells = list(map(_as_saved, *pair))
        if not all(map(is_blank, cells)):
            yield f"{name}, row {number}", cells


def _as_saved(cell: Any, formula: Any) -> Any:
    value = cell.value
    if cell.data_type == "e":
        return _Lost(f"shows the error {value}")
    if value is None:
        is_unsaved = formula.data_type == "f" and cell.data_type == "n"
        return _Lost("is a formula with no saved result") if is_unsaved else None
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n").lstrip(" ")
    if isinstance(value, bool):
        return str(value).upper()
    return (
        str(value) if isinstance(value, int | float) else _Lost(f"became a date or time, {value}")
    )


def _intact(rows: Iterator[Row]) -> Iterator[Row]:
    for row in rows:
        for column, cell in row.cells.items():
            if isinstance(cell, _Lost):
                raise StudyError(
                    f"{row.place}: column {column!r} {cell.cause}. Format the cell as text, and "
                    "enter it again."
                )
        yield row
