"""Files with a record for each row: JSON, JSON Lines, Parquet and plain lines."""

import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from probegate.probes import limits
from probegate.probes.data.rows import (
    Kept,
    Row,
    Table,
    collect,
    find_column,
    no_column,
    require_few_enough,
)
from probegate.probes.errors import StudyError
from probegate.probes.files import DataFile, require_size

_BATCH_ROWS = 256


def read_lines(file: DataFile, columns: Sequence[str], kept: Kept) -> Table:
    return collect(file.name, _rows(file.name, _lines(file), columns, "line"), kept)


def read_json_lines(file: DataFile, columns: Sequence[str], kept: Kept) -> Table:
    records = ((number, _parse(file, line, number)) for number, line in _lines(file))
    return collect(file.name, _rows(file.name, records, columns, "line"), kept)


def read_json(file: DataFile, columns: Sequence[str], kept: Kept) -> Table:
    if file.records is None and _is_json_lines(
        file
    ):  # `datasets` and pandas save those under the name .json
        return read_json_lines(file, columns, kept)
    require_size(file.name, len(file.content), limits.DOCUMENT_BYTES, "save it as JSON Lines")
    document = _parse(file, "".join(file.lines()))
    if file.records is not None:
        document = _cell(document, file.records, file.name)
    numbered = enumerate(_records_in(document, columns, file.name), start=1)
    return collect(file.name, _rows(file.name, numbered, columns, "record"), kept)


def _records_in(document: Any, columns: Sequence[str], name: str) -> list[Any]:
    """A list of records, or a table in any of the forms in which pandas saves one."""
    lists = (
        [key for key in document if _is_list(document[key])] if isinstance(document, dict) else []
    )
    match document:
        case list():
            return document
        case {"columns": list(header), "data": list(rows)} if all(map(_is_list, rows)):
            return [dict(zip(header, row, strict=False)) for row in rows]
        case dict() if found := _top_columns(columns, list(document), name):
            return _from_columns({key: document[key] for key in found}, name)
        case dict() if len(lists) > 1:
            raise StudyError(
                f"{name} holds several lists, {lists[:9]}. Name the one with the rows, as in "
                f"records = {json.dumps(lists[0])}; if they are columns, check the columns' names."
            )
        case dict() if lists:
            return list(document[lists[0]])
        case dict() if all(isinstance(value, dict) for value in document.values()):
            is_by_column = all(key.isdigit() for row in document.values() for key in row)
            return _from_columns(document, name) if is_by_column else list(document.values())
    raise StudyError(f"{name}: expected one list of records, one record for each row")


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _from_columns(columns: dict[str, Any], name: str) -> list[Any]:
    cells = [dict(enumerate(each)) if _is_list(each) else each for each in columns.values()]
    if not all(isinstance(each, dict) and each.keys() == cells[0].keys() for each in cells):
        raise StudyError(f"{name}: the columns {list(columns)[:9]} do not have the same rows")
    return [
        dict(zip(columns, (each[row] for each in cells), strict=True))
        for row in next(iter(cells), [])
    ]


def read_parquet(file: DataFile, columns: Sequence[str], kept: Kept) -> Table:
    import pyarrow.parquet  # slow to import

    try:
        stored = pyarrow.parquet.ParquetFile(io.BytesIO(file.content))
        in_file, header = stored.metadata.num_rows, stored.schema_arrow.names
        require_few_enough(file.name, in_file if kept is None else min(in_file, len(kept)), in_file)
        batches = stored.iter_batches(
            _BATCH_ROWS, columns=_top_columns(columns, header, file.name) or None
        )
        last = None if kept is None else kept.stop if isinstance(kept, range) else max(kept) + 1
        numbered = enumerate(islice(_unbatched(batches, file.name), last), start=1)
        return Table(
            collect(file.name, _rows(file.name, numbered, columns, "row"), kept).rows, in_file
        )
    except (pyarrow.ArrowException, OSError) as error:
        raise StudyError(f"{file.name}: not a readable Parquet file: {error}") from error


def read_arrow(file: DataFile, columns: Sequence[str], kept: Kept) -> Table:
    """One stream after another, as the shards of a `datasets` folder are."""
    import pyarrow

    def batches() -> Iterator[Any]:
        stream = pyarrow.BufferReader(file.content)
        while stream.tell() < len(file.content):
            yield from pyarrow.ipc.open_stream(stream)

    try:
        numbered = enumerate(_unbatched(batches(), file.name), start=1)
        return collect(file.name, _rows(file.name, numbered, columns, "row"), kept)
    except (pyarrow.ArrowException, OSError) as error:
        raise StudyError(f"{file.name}: not a readable Arrow stream: {error}") from error


def _unbatched(batches: Iterable[Any], name: str) -> Iterator[Any]:
    size = 0
    for batch in batches:
        require_size(name, size := size + batch.nbytes, limits.FILE_BYTES, "set limit")
        yield from batch.to_pylist()


def read_objects(name: str, table: Any, columns: Sequence[str], kept: Kept) -> Table:
    """A pandas or Arrow table, a `datasets.Dataset`, or a list of dicts or of prompts."""
    if hasattr(table, "notna") and hasattr(table, "columns"):
        if not table.columns.is_unique:
            raise StudyError(f"{name}: two columns have the same name")
        table = table.astype(object).where(table.notna(), None).to_dict("records")
    elif hasattr(table, "to_batches"):
        table = _unbatched(table.to_batches(_BATCH_ROWS), name)
    elif isinstance(table, str | Mapping) or not hasattr(table, "__len__"):
        raise StudyError(f"{name}: rows takes a table or a list, not a {type(table).__name__}")
    found = collect(name, _rows(name, enumerate(table, start=1), columns, "row"), kept)
    for row in found.rows:  # pandas holds a list of messages as an array
        row.cells.update({k: v.tolist() for k, v in row.cells.items() if hasattr(v, "tolist")})
    return found


def _rows(
    name: str, records: Iterable[tuple[int, Any]], columns: Sequence[str], unit: str
) -> Iterator[Row]:
    for number, record in records:
        place = f"{name}, {unit} {number}"
        if isinstance(record, dict):
            yield Row(place, {column: _cell(record, column, place) for column in columns})
        elif len(columns) == 1:  # a bare prompt
            yield Row(place, {columns[0]: record})
        else:
            raise StudyError(f"{place}: a bare prompt, with no column {columns[1]!r}")


def _cell(record: Any, column: str, place: str) -> Any:
    """Dots reach into nested records and lists, unless a key holds the dots itself."""
    if isinstance(record, list):
        record = {str(index): item for index, item in enumerate(record)}
    if not isinstance(record, dict):
        raise StudyError(f"{place}: there is no record here in which to look for {column!r}")
    if (key := _key_for(column, list(record), place)) is None:
        raise StudyError(no_column(place, column.partition(".")[0], list(record)))
    is_whole = find_column(column, [key], place) is not None
    return (
        record[key] if is_whole else _cell(record[key], column.partition(".")[2], f"{place}, {key}")
    )


def _key_for(column: str, keys: Sequence[Any], place: str) -> Any:
    found = (find_column(name, keys, place) for name in (column, column.partition(".")[0]))
    return next((keys[index] for index in found if index is not None), None)


def _top_columns(columns: Sequence[str], keys: Sequence[Any], place: str) -> list[str]:
    """The keys that hold these columns; or none, unless all are there."""
    found = [_key_for(column, keys, place) for column in columns]
    return [] if None in found else sorted(set(found))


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
