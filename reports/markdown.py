"""A summary for a pull request or a CI job."""

import re

from probegate.probes.verdicts import Report
from probegate.reports import wording


def render_markdown(report: Report) -> str:
    lines = [f"## probegate. {_text(wording.headline(report))}", ""]
    lines += [_text(wording.deselected(report)), ""] * bool(report.deselected)
    summaries = [
        [
            f"{claim.study} / {claim.key}",
            wording.status(claim),
            claim.statement,
            claim.tested,
            f"{claim.reason} {wording.registration(claim)}",
        ]
        for claim in report.claims
    ]
    header = ["claim", "verdict", "author's wording (not checked)", "what was tested", "evidence"]
    lines += _table(header, summaries)
    if compared := wording.variants_table(report):
        lines += ["### Variants", "", *_table(compared[0], compared[1:])]
    for claim in report.claims:
        rows = [
            [
                check.name,
                check.verdict,
                check.reason + f" Next: {check.advice}" * bool(check.advice and not claim.green),
            ]
            for check in claim.checks
        ]
        lines += [f"### {_text(claim.study)} / {_text(claim.key)}: {wording.status(claim)}", ""]
        lines += _table(["check", "verdict", "evidence"], rows)
    for study in report.provenance:
        lines += [f"### How {_text(wording.run_name(study))} was run", ""]
        lines += _table(["", ""], [list(row) for row in wording.reproducibility(study)])
    return "\n".join(lines)


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    cells = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return [f"| {' | '.join(row)} |" for row in cells] + [""]


def _text(text: str) -> str:
    """No markup, maths, link or mention survives, and a pasted cell starts no formula."""
    line = wording.printable(" ".join(text.split()))
    line = line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    line = re.sub(r"[\\`*_\[\]|~$!#]|^[=+\-]", r"\\\g<0>", line)
    # GitHub links these even when they are escaped; a word joiner is invisible, and stops it.
    return re.sub(r"@|:(?=//)|www(?=\.)", "\\g<0>&#8288;", line)
