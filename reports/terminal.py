"""Verdicts as text for a terminal."""

import io
import shutil
import textwrap
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from probegate.probes.verdicts import CheckResult, ClaimResult, Report, Verdict
from probegate.reports.wording import (
    AUTHORS_WORDING,
    brief,
    deselected,
    printable,
    registration,
    run_name,
    status,
)

_COLOURS = {
    Verdict.PASS: "green",
    Verdict.INCONCLUSIVE: "yellow",
    Verdict.FAIL: "red",
    Verdict.INVALID: "magenta",
}
_LONGEST_VALUE = 240


def render_summary(report: Report, colour: bool = False) -> str:
    output = io.StringIO()
    width = min(max(shutil.get_terminal_size((100, 24)).columns, 60), 140)
    console = Console(
        file=output, width=width, force_terminal=colour, highlight=False, force_jupyter=False
    )
    shown: set[tuple[str, str | None, str, str]] = set()
    for claim in report.claims:
        console.print(_heading(claim))
        console.print(Text(printable(f"Tested: {claim.tested}")))
        if claim.statement:
            console.print(Text(printable(f"{AUTHORS_WORDING}: “{claim.statement}”")))
        if claim.registration:
            console.print(Text(printable(registration(claim))))
        table = Table(box=None, show_header=False)
        table.add_column(no_wrap=True)
        table.add_column(no_wrap=True)
        table.add_column(overflow="fold")
        repeated = []
        for check in claim.checks:
            # A claim's own result is always shown; what an earlier line already said is not.
            key = (claim.study, claim.variant, check.verdict, check.reason)
            if key in shown and not (check.name == claim.deciding_check and check.evidence):
                repeated.append(check)
                continue
            shown.add(key)
            verdict = Text(check.verdict, _COLOURS[check.verdict])
            table.add_row(Text(check.name), verdict, Text(printable(check.reason)))
        if repeated:
            verdicts = ", ".join(dict.fromkeys(check.verdict for check in repeated))
            table.add_row(f"{len(repeated)} more", verdicts, "As above.")
        console.print(table, "")
    for study in report.provenance:
        if labels := study.get("labels"):
            counts = ", ".join(f"{count} {name}" for name, count in labels["counts"].items())
            rates = ", ".join(
                f"{name} {row['rate']:.0%}" for name, row in labels["by_source"].items()
            )
            line = f"{run_name(study)} labels: {counts}. Share of {labels['positive']}: {rates}."
            console.print(Text(printable(line)))
    if report.deselected:
        console.print(Text(printable(deselected(report))))
    return "".join(line.rstrip() + "\n" for line in output.getvalue().splitlines())


def _heading(claim: ClaimResult) -> Text:
    style = "green" if claim.green else "red"
    name = printable(f"{claim.study} / {claim.key} ({claim.kind}): ")
    return Text.assemble((name, "bold"), (status(claim), f"bold {style}"))


def explain_check(result: CheckResult) -> str:
    """What a red check prints: its numbers, its rule and what to do next."""
    parts = [f"{result.verdict.upper()}: {result.reason}", f"Rule: {result.rule}"]
    if result.advice:
        parts.append(f"Next: {result.advice}")
    parts += [f"  {name}: {_brief(value)}" for name, value in result.evidence.items()]
    return "\n".join(
        textwrap.fill(printable(part), 100, subsequent_indent="    ") for part in parts
    )


def _brief(value: Any) -> str:
    is_table = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    text = brief(value)
    return "(see report.html)" if is_table or len(text) > _LONGEST_VALUE else text
