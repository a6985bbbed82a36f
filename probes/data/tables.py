"""Turns a data file into the wanted columns, with every cell as it was saved."""

from collections.abc import Sequence

from probegate.probes.data import grids, records
from probegate.probes.data.rows import Kept, Table
from probegate.probes.errors import StudyError
from probegate.probes.files import DataFile


def _read_workbook(file: DataFile, columns: Sequence[str], kept: Kept) -> Table:
    from probegate.probes.data.workbooks import read_workbook  # openpyxl is slow to import

    return read_workbook(file, columns, kept)


_READERS = {
    "csv": grids.read_delimited,
    "tsv": grids.read_delimited,
    "xlsx": _read_workbook,
    "json": records.read_json,
    "jsonl": records.read_json_lines,
    "ndjson": records.read_json_lines,
    "parquet": records.read_parquet,
    "arrow": records.read_arrow,
    "txt": records.read_lines,
}


def read_table(file: DataFile, columns: Sequence[str], kept: Kept = None) -> Table:
    if file.format not in _READERS:
        raise StudyError(
            f"{file.name}: cannot read files of type {file.format!r}. Use one of "
            f"{', '.join(_READERS)}; each may also be gzipped (.gz)."
        )
    return _READERS[file.format](file, columns, kept)
