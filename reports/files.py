"""The files of a report folder."""

import json
from pathlib import Path

from probegate.probes.verdicts import Report

JSON_NAME = "report.json"


def remove_reports(folder: Path) -> None:
    """Removes only what `write_reports` writes, since the folder may hold the user's files."""
    (folder / JSON_NAME).unlink(missing_ok=True)


def write_reports(report: Report, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".{JSON_NAME}.partial"
    partial.write_text(json.dumps(report.to_dict(), indent=1) + "\n", encoding="utf-8")
    partial.replace(folder / JSON_NAME)
