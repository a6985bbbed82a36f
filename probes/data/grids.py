"""Rows of cells under a header: CSV, TSV and the sheets of a workbook."""

import csv
from collections.abc import Iterator, Sequence
from typing import Any

from probegate.probes import limits
from probegate.probes.data.rows import Kept, Row, Table, collect, find_column, is_blank, no_column
from probegate.probes.errors import StudyError
from probegate.probes.files import DataFile

_HEADER_SEARCH_ROWS = 20

Grid = Iterator[tuple[str, list[Any]]]  # each row's place and cells, blank rows left out


class WrongShape(StudyError):
    """The rows do not form the wanted table, under this delimiter or on this sheet."""

    def __init__(self, message: str, header_width: int, header_found: bool) -> None:
        super().__init__(message)
        self.header_width = header_width
        self.header_found = header_found


def likeliest(problems: Sequence[WrongShape]) -> WrongShape:
    return max(problems, key=lambda problem: (problem.header_found, problem.header_width))


def read_delimited(file: DataFile, columns: Sequence[str], kept: Kept) -> Table:
    """The delimiter is the first one under which the header and every row make sense."""
    csv.field_size_limit(max(csv.field_size_limit(), 4 * limits.PROMPT_CHARACTERS))
    problems = []
    for delimiter in "\t,;" if file.format == "tsv" else ",;\t":
        try:
            return collect(
                file.name, under_header(file.name, _split(file, delimiter), columns), kept
            )
        except WrongShape as problem:
            if problem.header_found and problem.header_width > 1:
                raise
            problems.append(problem)
    raise likeliest(problems)


def _split(file: DataFile, delimiter: str) -> Grid:
    reader = csv.reader(file.lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if not all(map(is_blank, cells)):
                yield f"{file.name}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        problem = (
            f"a quotation mark is out of place ({error}). Put the cell in double quotes, and "
            "double each quote inside it."
        )
        if "field limit" in str(error):
            problem = f"a quote is not closed, or a cell is over {limits.PROMPT_CHARACTERS:,} long"
        is_found = line > 1 and delimiter in next(file.lines())
        raise WrongShape(f"{file.name}, line {line}: {problem}", 0, is_found) from error


def under_header(name: str, grid: Grid, columns: Sequence[str]) -> Iterator[Row]:
    header, indices = _find_header(name, grid, columns)
    for place, cells in grid:
        if not all(map(is_blank, cells[len(header) :])):
            raise WrongShape(
                f"{place}: {len(cells)} cells under a header of {len(header)}. Name every column, "
                "and put double quotes around a cell that holds the delimiter.",
                len(header),
                header_found=True,
            )
        if cells == header:
            raise StudyError(f"{place}: the header is repeated here; remove it")
        if cells[0] == "```" and all(map(is_blank, cells[1:])):
            raise StudyError(f"{place}: a Markdown fence; remove it")
        padded = cells + [None] * (len(header) - len(cells))
        yield Row(place, {column: padded[i] for column, i in indices.items()})


def _find_header(name: str, grid: Grid, columns: Sequence[str]) -> tuple[list[Any], dict[str, int]]:
    """The first row that names every wanted column; titles and notes above it are not data."""
    closest: tuple[int, list[Any], list[str]] = (-1, [], list(columns))
    for _, (_, cells) in zip(range(_HEADER_SEARCH_ROWS), grid, strict=False):
        found = {column: find_column(column, cells, name) for column in columns}
        indices = {column: index for column, index in found.items() if index is not None}
        if len(indices) == len(found):
            return cells, indices
        if len(indices) > closest[0]:
            closest = (len(indices), cells, [column for column in found if column not in indices])
    n_found, header, missing = closest
    problem = f"{name} has no rows" if n_found < 0 else no_column(name, missing[0], header)
    raise WrongShape(problem, len(header), header_found=False)
