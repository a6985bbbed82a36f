"""Turns a data file into the wanted columns, with every cell as it was saved."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from probegate.probes.data.files import MAX_BYTES, DataFile
from probegate.probes.errors import StudyError, nearest

_HEADER_SEARCH_ROWS = 20
Grid = Iterator[tuple[int, list[Any]]]  # each row's line number and cells


@dataclass(frozen=True)
class Row:
    place: str  # for messages: "prompts.csv, line 7"
    cells: dict[str, Any]


class _WrongShape(StudyError):
    """The rows do not form the wanted table under the delimiter that was tried."""

    def __init__(self, message: str, header_width: int, header_found: bool) -> None:
        super().__init__(message)
        self.header_width = header_width
        self.header_found = header_found


def read_table(file: DataFile, columns: Sequence[str]) -> list[Row]:
    """Column names match whatever their case or the spaces around them."""
    match file.format:
        case "csv" | "tsv":
            rows = _delimited(file, columns)
        case "json":
            rows = _records(file, _json_document(file), columns, "record")
        case "jsonl" | "ndjson":
            rows = _records(file, _json_lines(file), columns, "line")
        case "parquet":
            rows = _records(file, _parquet(file), columns, "row")
        case "txt":
            rows = _records(file, _lines(file), columns, "line")
        case other:
            raise StudyError(
                f"{file.name}: cannot read files of type {other!r}. Use .csv, .tsv, .json, "
                ".jsonl, .parquet or .txt; each may also be gzipped (.gz)."
            )
    if not rows:
        raise StudyError(f"{file.name} has no rows")
    return rows


def is_blank(cell: Any) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


def _fold(name: Any) -> str:
    return " ".join(str(name).replace("_", " ").split()).casefold()


def _find_column(name: str, header: Sequence[Any], place: str) -> int | None:
    matches = [i for i, cell in enumerate(header) if cell == name] or [
        i for i, cell in enumerate(header) if _fold(cell) == _fold(name)
    ]
    if len(matches) > 1:
        raise StudyError(f"{place}: {len(matches)} columns are named {name!r}")
    return matches[0] if matches else None


def _no_column(place: str, name: str, header: Sequence[Any]) -> str:
    return f"{place}: no column {name!r}. {nearest(name, [str(cell)[:40] for cell in header])}"


def _delimited(file: DataFile, columns: Sequence[str]) -> list[Row]:
    """The delimiter is the first one under which the header and every row make sense."""
    text = file.text()
    csv.field_size_limit(MAX_BYTES)
    problems = []
    for delimiter in "\t,;" if file.format == "tsv" else ",;\t":
        try:
            return _under_header(file, _split(file, text, delimiter), columns)
        except _WrongShape as problem:
            if problem.header_found and problem.header_width > 1:
                raise
            problems.append(problem)
    raise max(problems, key=lambda problem: (problem.header_found, problem.header_width))


def _split(file: DataFile, text: str, delimiter: str) -> Grid:
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if not all(map(is_blank, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _WrongShape(
            f"{file.name}, line {line}: a quotation mark is out of place ({error}). Put the cell "
            "in double quotes, and double each quote inside it.",
            header_width=0,
            header_found=line > 1 and delimiter in text.partition("\n")[0],
        ) from error


def _under_header(file: DataFile, grid: Grid, columns: Sequence[str]) -> list[Row]:
    header, indices = _find_header(file, grid, columns)
    rows = []
    for line, cells in grid:
        place = f"{file.name}, line {line}"
        if not all(map(is_blank, cells[len(header) :])):
            raise _WrongShape(
                f"{place}: {len(cells)} cells under a header of {len(header)}. Put double quotes "
                "around a cell that holds the delimiter.",
                len(header),
                header_found=True,
            )
        if cells == header:
            raise StudyError(f"{place}: the header is repeated here; remove it")
        padded = cells + [None] * (len(header) - len(cells))
        rows.append(Row(place, {name: padded[i] for name, i in indices.items()}))
    return rows


def _find_header(
    file: DataFile, grid: Grid, columns: Sequence[str]
) -> tuple[list[Any], dict[str, int]]:
    """The first row that names every wanted column; titles and notes above it are not data."""
    likeliest: tuple[int, list[Any], list[str]] = (-1, [], list(columns))
    for _, (_, cells) in zip(range(_HEADER_SEARCH_ROWS), grid, strict=False):
        found = {name: _find_column(name, cells, file.name) for name in columns}
        indices = {name: index for name, index in found.items() if index is not None}
        if len(indices) == len(found):
            return cells, indices
        if len(indices) > likeliest[0]:
            likeliest = (len(indices), cells, [name for name in found if name not in indices])
    n_found, header, missing = likeliest
    if n_found < 0:
        raise StudyError(f"{file.name} has no rows")
    raise _WrongShape(_no_column(file.name, missing[0], header), len(header), header_found=False)


def _records(
    file: DataFile, records: Sequence[tuple[int, Any]], columns: Sequence[str], unit: str
) -> list[Row]:
    rows = []
    for number, record in records:
        place = f"{file.name}, {unit} {number}"
        if not isinstance(record, dict):  # a bare prompt
            if len(columns) > 1:
                raise StudyError(f"{place}: a bare prompt, with no column {columns[1]!r}")
            rows.append(Row(place, {columns[0]: record}))
            continue
        keys, values = list(record), list(record.values())
        cells = {}
        for name in columns:
            if (index := _find_column(name, keys, place)) is None:
                raise StudyError(_no_column(place, name, keys))
            cells[name] = values[index]
        rows.append(Row(place, cells))
    return rows


def _lines(file: DataFile) -> list[tuple[int, str]]:
    # Not str.splitlines, which also breaks at characters that may stand inside a prompt.
    numbered = enumerate(io.StringIO(file.text(), newline=None), start=1)
    return [(number, line.strip()) for number, line in numbered if line.strip()]


def _parse_json(file: DataFile, text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise StudyError(f"{file.name}, line {line}: not valid JSON: {error.msg}") from error


def _json_lines(file: DataFile) -> list[tuple[int, Any]]:
    return [(number, _parse_json(file, line, number)) for number, line in _lines(file)]


def _json_document(file: DataFile) -> list[tuple[int, Any]]:
    with suppress(StudyError):  # `datasets` and pandas save JSON Lines under the name .json
        if len(records := _json_lines(file)) > 1:
            return records
    document = _parse_json(file, file.text())
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        if len(lists) == 1:
            document = lists[0]
    if not isinstance(document, list):
        raise StudyError(f"{file.name}: expected one list of records, one record for each row")
    return list(enumerate(document, start=1))


def _parquet(file: DataFile) -> list[tuple[int, Any]]:
    import pyarrow.parquet  # slow to import

    try:
        table = pyarrow.parquet.ParquetFile(io.BytesIO(file.content)).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise StudyError(f"{file.name}: not a readable Parquet file: {error}") from error
    return list(enumerate(table.to_pylist(), start=1))
