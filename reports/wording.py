"""The words and number formats that every report shares."""

import re
import zlib
from collections import Counter
from typing import Any

from probegate.probes.records import Provenance, ReviewRecord
from probegate.probes.verdicts import ClaimResult, Report, Verdict

_MEANINGS = {
    Verdict.PASS: "The evidence supports what was tested.",
    Verdict.FAIL: "The evidence contradicts what was tested.",
    Verdict.INCONCLUSIVE: "The data cannot tell whether this holds.",
    Verdict.INVALID: "This was not validly measured.",
}
AUTHORS_WORDING = "The author's wording, which no check reads"


def printable(text: str) -> str:
    """Users' text cannot move a cursor, colour a screen or reverse a line."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def status(claim: ClaimResult) -> str:
    """Never a bare "pass" for a claim that is recorded as refuted."""
    if claim.expect == "pass":
        return claim.verdict.upper()
    if claim.verdict is Verdict.FAIL:
        return "REFUTED, as expected" if claim.green else "NOT REFUTED"
    return f"{claim.verdict.upper()}, but expected to fail"


def meaning(claim: ClaimResult) -> str:
    if claim.expect == "fail" and not claim.green and claim.verdict is not Verdict.INVALID:
        return "The study records this claim as refuted, but the evidence does not refute it."
    return _MEANINGS[claim.verdict]


def headline(report: Report) -> str:
    total, red = len(report.claims), sum(not claim.green for claim in report.claims)
    others = {study.get("model_option") for study in report.provenance} - {None}
    caveat = "".join(f", on {name} and NOT on the study's own model" for name in others)
    if not report.green:
        return f"Red: {red} of {total} claims not as declared{caveat}"
    refuted = sum(claim.expect == "fail" for claim in report.claims)
    refutations = f", {refuted} refuted as declared" * (refuted > 0)
    return f"Green: {total - refuted} supported{refutations}{caveat}"


def run_name(study: Provenance) -> str:
    return study["study"] + (f" ({variant})" if (variant := study.get("variant")) else "")


def variants_table(report: Report) -> list[list[str]]:
    """With its header. A red entry keeps its figures, so that no variant can be left out."""
    entries = [claim for claim in report.claims if claim.variant]
    first = list(dict.fromkeys((claim.study, claim.id) for claim in entries))
    rows = [
        [f"{c.study} / {c.id}", str(c.variant), status(c) + " (RED)" * (not c.green), _result(c)]
        for c in sorted(entries, key=lambda claim: first.index((claim.study, claim.id)))
    ]
    return [["Claim", "Variant", "Verdict", "Evidence"], *rows] if rows else []


def _result(claim: ClaimResult) -> str:
    deciding = next(check for check in claim.checks if check.name == claim.deciding_check)
    return " ".join(dict.fromkeys([deciding.reason, claim.reason]))


def deselected(report: Report) -> str:
    return f"Found, but not selected for this run: {', '.join(report.deselected)}."


def study_keys(report: Report, unfit: str, stand_in: str) -> dict[str, str]:
    """Each study's name without the `unfit` characters. No two are alike, even but for case."""
    keys = {claim.study: re.sub(unfit, stand_in, claim.study) for claim in report.claims}
    counts = Counter(key.casefold() for key in keys.values())
    return {
        name: key
        if counts[key.casefold()] == 1 or key == name == name.casefold()
        else f"{key}-{zlib.crc32(name.encode(errors='replace')):08x}"
        for name, key in keys.items()
    }


def registration(claim: ClaimResult) -> str:
    if claim.registration is None:
        return ""
    changes = "; ".join(claim.registration.changes)
    since = f"CHANGED since: {changes}" if changes else "unchanged since"
    return f"Locked on {claim.registration.locked[:10]}, and {since}."


def brief(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key!r}: {brief(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list):
        return "[" + ", ".join(map(brief, value)) + "]"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "none" if value is None else repr(value) if isinstance(value, str) else str(value)


def _review(found: ReviewRecord) -> str:
    text = f"{found['checked']} of the {found['sampled']} sampled rows were checked"
    if bounds := found["agreement_interval"]:
        text += f", and the labeller agreed on {found['agreement']:.3f} "
        text += f"[{bounds[0]:.3f}, {bounds[1]:.3f}]"
    return (
        f"{text}. {found['corrected']} labels were corrected, {found['corrected_outside_sample']} "
        f"of them where the probe had disputed them; {found['stale']} checked rows are not in this "
        "run."
    )


def reproducibility(study: Provenance) -> list[tuple[str, str]]:
    """What is needed to repeat a study, as rows of a table."""
    rows = [("Study", f"{study['study_file'] or 'a dict'} (SHA-256 {study['study_sha256'][:12]})")]
    rows += [("Variant", str(study.get("variant")))] * bool(study.get("variant"))
    if model := study.get("model"):
        revision = model["revision"] or f"local, files {model['weights_id'][:12]}"
        rows += [("Model", model["name"]), ("Revision", revision), ("Dtype", model["dtype"])]
        if quantisation := model.get("quantisation"):
            rows.append(("Quantisation", brief(quantisation)))
        if model["chat_template_applied"] and (date := study["settings"]["model"].get("date")):
            rows.append(("Date given to the template", date))
        if study.get("model_option"):
            rows.append(("In place of", f"{study['settings']['model']['name']}, by --probe-model"))
        if placed := study.get("device_map"):
            rows.append(("Weights", "; ".join(f"{on}: {parts}" for on, parts in placed.items())))
        if base := model.get("base"):
            rows.append(("Adapter of", f"{base['name']} ({base['revision'] or 'local'})"))
    for file in study.get("data", []):
        size = f"{file['rows_used']:,} of {file['rows']:,} rows"
        rows.append(("Data", f"{file['path']}, {size} (SHA-256 {file['sha256'][:12]})"))
    rows += [
        ("File", f"{name} (SHA-256 {sha[:12]})") for name, sha in study.get("files", {}).items()
    ]
    code = {name: sha for name, sha in study.get("code", {}).items() if name not in study["files"]}
    rows += [("Code", f"{name} (SHA-256 {sha[:12]})") for name, sha in code.items()]
    if labels := study.get("labels"):
        counts = ", ".join(f"{count:,} {name}" for name, count in labels["counts"].items())
        rows.append(
            ("Labels", f"{counts}; greedy, up to {labels['decoding']['max_new_tokens']} tokens")
        )
        if review := labels.get("review"):
            rows.append(("Checked labels", _review(review)))
    rows += [("Seed", str(study["seed"])), ("Run at", study["started"])]
    if git := study["git"]:
        rows.append(("Git commit", git["commit"] + " with changes" * git["uncommitted_changes"]))
    if hardware := study.get("hardware"):
        rows.append(
            (
                "Hardware",
                f"{hardware['device']} ({hardware['name']}), {hardware['threads']} threads",
            )
        )
    rows.append(("Versions", ", ".join(f"{name} {v}" for name, v in study["versions"].items())))
    if dropped := study.get("dropped_claims"):
        rows.append(("Locked, then dropped", ", ".join(dropped)))
    return rows
