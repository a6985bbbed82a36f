"""Files with a record for each row: JSON, JSON Lines, Parquet and plain lines."""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from probegate.probes import limits
from probegate.probes.data.rows import (
    Row,
    Table,
    collect,
    find_column,
    no_column,
    require_few_enough,
)
from probegate.probes.errors import StudyError
from probegate.probes.files import DataFile, require_size

_PARQUET_BATCH_ROWS = 256


def read_lines(file: DataFile, columns: Sequence[str], limit: int | None) -> Table:
    return collect(file.name, _rows(file, _lines(file), columns, "line"), limit)


def read_json_lines(file: DataFile, columns: Sequence[str], limit: int | None) -> Table:
    records = ((number, _parse(file, line, number)) for number, line in _lines(file))
    return collect(file.name, _rows(file, records, columns, "line"), limit)


def read_json(file: DataFile, columns: Sequence[str], limit: int | None) -> Table:
    if _is_json_lines(file):  # `datasets` and pandas save those under the name .json
        return read_json_lines(file, columns, limit)
    require_size(file.name, len(file.content), limits.DOCUMENT_BYTES, "save it as JSON Lines")
    document = _parse(file, "".join(file.lines()))
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        if len(lists) == 1:
            document = lists[0]
    if not isinstance(document, list):
        raise StudyError(f"{file.name}: expected one list of records, one record for each row")
    return collect(file.name, _rows(file, enumerate(document, start=1), columns, "record"), limit)


def read_parquet(file: DataFile, columns: Sequence[str], limit: int | None) -> Table:
    import pyarrow.parquet  # slow to import

    def records(stored: Any) -> Iterator[Any]:
        header, size = stored.schema_arrow.names, 0
        wanted = {header[_column(name, header, file.name)] for name in columns}
        for batch in stored.iter_batches(_PARQUET_BATCH_ROWS, columns=sorted(wanted)):
            size += batch.nbytes
            require_size(file.name, size, limits.FILE_BYTES, "set limit")
            yield from batch.to_pylist()

    try:
        stored = pyarrow.parquet.ParquetFile(io.BytesIO(file.content))
        in_file = stored.metadata.num_rows
        require_few_enough(file.name, min(in_file, limit or in_file), in_file)
        numbered = enumerate(islice(records(stored), limit), start=1)
        return Table(list(_rows(file, numbered, columns, "row")), in_file)
    except (pyarrow.ArrowException, OSError) as error:
        raise StudyError(f"{file.name}: not a readable Parquet file: {error}") from error


def _rows(
    file: DataFile, records: Iterable[tuple[int, Any]], columns: Sequence[str], unit: str
) -> Iterator[Row]:
    for number, record in records:
        place = f"{file.name}, {unit} {number}"
        if isinstance(record, dict):
            keys, values = list(record), list(record.values())
            yield Row(place, {name: values[_column(name, keys, place)] for name in columns})
        elif len(columns) == 1:  # a bare prompt
            yield Row(place, {columns[0]: record})
        else:
            raise StudyError(f"{place}: a bare prompt, with no column {columns[1]!r}")


def _column(name: str, keys: Sequence[Any], place: str) -> int:
    if (index := find_column(name, keys, place)) is None:
        raise StudyError(no_column(place, name, keys))
    return index


def _lines(file: DataFile) -> Iterator[tuple[int, str]]:
    numbered = enumerate(map(str.strip, file.lines()), start=1)
    return ((number, line) for number, line in numbered if line)


def _is_json_lines(file: DataFile) -> bool:
    if len(opening := list(islice(_lines(file), 2))) == 2:
        with suppress(StudyError):
            _parse(file, opening[0][1])
            return True
    return False


def _parse(file: DataFile, text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise StudyError(f"{file.name}, line {line}: not valid JSON: {error.msg}") from error
