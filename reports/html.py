"""One self-contained page, from which a reviewer can judge every claim."""

import base64
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from probegate.probes.records import ShadedRow, Shading
from probegate.probes.verdicts import Report
from probegate.reports import wording
from probegate.reports.pictures import Picture

_DRAWN_ONLY = {"null_histogram", *Shading.__annotations__}
_INTERVAL_OR_SHORT = 2


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[Any]]


def render_html(
    report: Report,
    pictures: list[dict[str, list[Picture]]],
    overlays: dict[tuple[str, str], Picture],
) -> str:
    environment = Environment(
        loader=PackageLoader("probegate.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "brief": wording.brief,
        "text": wording.printable,
        "base64": lambda content: base64.b64encode(content).decode(),
    }
    template = environment.get_template("report.html.jinja")
    return template.render(
        report=report,
        pictures=pictures,
        overlays=overlays,
        wording=wording,
        arrange=_arrange,
        shades=_shades,
    )


def _shades(rows: list[ShadedRow]) -> list[list[tuple[str, float, float]]]:
    """Each token with its score, and with that as a share of the largest score that is shown."""
    largest = max(abs(score) for row in rows for score in row["token_scores"]) or 1
    return [
        [
            (token, s, s / largest)
            for token, s in zip(row["tokens"], row["token_scores"], strict=True)
        ]
        for row in rows
    ]


def _arrange(evidence: dict[str, Any]) -> tuple[dict[str, Any], list[Table]]:
    """Single values, and tables made of lists of records or of lists with equal length."""
    singles, tables = {}, []
    columns: dict[int, dict[str, list[Any]]] = {}
    for name, value in evidence.items():
        if name in _DRAWN_ONLY:
            continue
        if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
            header = list(dict.fromkeys(key for row in value for key in row))
            tables.append(Table(header, [[row.get(key) for key in header] for row in value]))
        elif isinstance(value, list) and len(value) > _INTERVAL_OR_SHORT:
            columns.setdefault(len(value), {})[name] = value
        else:
            singles[name] = value
    for group in columns.values():
        if len(group) == 1:
            singles |= group
        else:
            tables.append(Table(list(group), list(map(list, zip(*group.values(), strict=True)))))
    return singles, tables
