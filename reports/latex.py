"""Macros that give a paper its numbers, and stop the build for a claim that is not green."""

import re
import unicodedata
from collections import Counter
from typing import Any, cast

from probegate.probes.records import Controlled, Curve
from probegate.probes.verdicts import ClaimResult, Report
from probegate.reports import wording

_PREAMBLE = r"""% Written by probegate, which notices any edit. \input this in the preamble.
%   \claimvalue{study/claim}{name}    a figure of a supported claim
%   \refutedvalue{study/claim}{name}  a figure of a claim that is recorded as refuted
%   \claimstable  \reproducibilitytable  \variantstable (if a study has variants)
\edef\probegaterestore{\catcode64=\the\catcode64\relax}\makeatletter
\def\pg@set#1#2{\expandafter\def\csname pg@\detokenize{#1}\endcsname{#2}}
\def\pg@get#1#2#3{\ifcsname pg@\detokenize{#1:#2:#3}\endcsname
  \csname pg@\detokenize{#1:#2:#3}\expandafter\endcsname\else\pg@stop{#1}{#2}{#3}\fi}
% The \read is fatal in every interaction mode, so no PDF with a hole in it is left.
\protected\def\pg@stop#1#2#3{\PackageError{probegate}{Claim \detokenize{#2} gives no #1
  figure \detokenize{#3}. Its status: \ifcsname pg@\detokenize{status:#2}\endcsname
  \csname pg@\detokenize{status:#2}\endcsname\else not in the report\fi}{See report.html.}%
  \batchmode\read-1 to\pg@never}
\protected\def\pg@char#1#2{\ifdefined\Umathchar#2\else[U+#1]\fi}
\def\claimvalue{\pg@get{supported}}
\def\refutedvalue{\pg@get{refuted}}
"""
_ESCAPES = {character: rf"\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "{''}",
    "`": "{`}",
    "[": "{[}",
    "*": "{*}",
    "-": "{-}",
    "α": r"\ensuremath{\alpha}",
    "Δ": r"\ensuremath{\Delta}",
    "±": r"\ensuremath{\pm}",
    "≤": r"\ensuremath{\leq}",
}
_TYPESET_ANYWHERE = "‘’“”–—…ßæøÆØ"
_PLAIN_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u0327"


def render_latex(report: Report) -> str:
    lines = [_PREAMBLE.rstrip()]
    owners = Counter(claim.key for claim in report.claims)
    keys = wording.study_keys(report, r"[^\w/.-]", "-")
    if any(study.get("model_option") for study in report.provenance):
        lines.append(
            r"\PackageWarningNoLine{probegate}{These figures are from a --probe-model run}"
        )
    for claim in report.claims:
        full_name = f"{keys[claim.study]}/{claim.key}"
        figures = _figures(claim) if claim.green else {}
        standing = "supported" if claim.expect == "pass" else "refuted"
        for name in [full_name] + [claim.key] * (owners[claim.key] == 1):
            lines.append(rf"\pg@set{{status:{name}}}{{{wording.status(claim)}}}")
            lines += [rf"\pg@set{{{standing}:{name}:{key}}}{{{v}}}" for key, v in figures.items()]
    results = [
        [
            claim.tested + f" (In the author's words: “{claim.statement}”)" * bool(claim.statement),
            wording.status(claim).capitalize(),
            f"{claim.reason} {wording.registration(claim)}" if claim.green else "Not backed.",
        ]
        for claim in report.claims
    ]
    rows = [list(row) for study in report.provenance for row in wording.reproducibility(study)]
    lines.append(
        _table("claimstable", [0.38, 0.12, 0.38], [["Tested", "Verdict", "Evidence"], *results])
    )
    if compared := wording.variants_table(report):
        lines.append(_table("variantstable", [0.15, 0.12, 0.23, 0.35], compared))
    lines.append(_table("reproducibilitytable", [0.2, 0.72], [["Item", "Value"], *rows]))
    return "\n".join([*lines, r"\probegaterestore", ""])


def _figures(claim: ClaimResult) -> dict[str, str]:
    """Every number as `check.name`, and the deciding check's under its bare name too."""
    numbers: dict[str, Any] = {}
    for check in claim.checks:
        found = _numbers(check.evidence)
        numbers |= {f"{check.name}.{name}": value for name, value in found.items()}
        numbers |= found if check.name == claim.deciding_check else {}
    numbers |= _numbers({"p_value": claim.p_value, "p_holm": claim.p_holm})
    figures = {name: _number(v) for name, v in numbers.items() if re.fullmatch(r"[\w.]+", name)}
    return figures | {"statement": _text(claim.statement), "tested": _text(claim.tested)}


def _numbers(evidence: dict[str, Any]) -> dict[str, Any]:
    numbers = {}
    for name, value in evidence.items():
        if isinstance(value, int | float) and not isinstance(value, bool):
            numbers[name] = value
        elif name.endswith("interval") and isinstance(value, list) and len(value) == 2:
            stem = name.removesuffix("interval")
            numbers |= _numbers({f"{stem}lower": value[0], f"{stem}upper": value[1]})
    if "positive_control" in (controlled := cast(Controlled, evidence)):
        control = controlled["positive_control"]
        numbers |= {f"positive_control.{key}": v for key, v in _numbers(dict(control)).items()}
    if Curve.__required_keys__ <= (curve := cast(Curve, evidence)).keys():
        series = {"auroc": curve["auroc"], "lower": curve["lower"], "upper": curve["upper"]}
        for name, values in (series | {"accuracy": curve.get("accuracy", [])}).items():
            by_layer = zip(curve["layers"], values, strict=False)
            numbers |= {f"{name}.{layer}": figure for layer, figure in by_layer}
    return numbers


def _number(value: float) -> str:
    if isinstance(value, int):
        return str(value)
    # A small p-value must not be rounded to zero.
    text = f"{value:.6f}".rstrip("0") if 1e-6 <= abs(value) < 1e-3 else f"{value:.3f}"
    return rf"\ensuremath{{{text}}}" if value < 0 else text


def _table(macro: str, widths: list[float], rows: list[list[str]]) -> str:
    columns = "".join(rf"p{{{width}\linewidth}}" for width in widths)
    head, *body = (
        " & ".join(rf"\raggedright {_text(cell)}" for cell in row) + r" \tabularnewline"
        for row in rows
    )
    lines = [rf"\def\{macro}{{\begin{{tabular}}{{{columns}}}\hline", head + r"\hline", *body]
    return "\n".join([*lines, r"\hline\end{tabular}}"])


def _text(text: str) -> str:
    return "".join(
        map(_character, unicodedata.normalize("NFC", wording.printable(" ".join(text.split()))))
    )


def _character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    base, *accents = list(unicodedata.normalize("NFD", character))
    is_latin = character < "\u0100" and base.isascii() and set(accents) <= set(_PLAIN_ACCENTS)
    if is_latin or character in _TYPESET_ANYWHERE:
        return character
    return rf"\pg@char{{{ord(character):04X}}}{{{character}}}"  # pdfLaTeX would stop at it
