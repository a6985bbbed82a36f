"""The files of a report folder. A manifest of hashes tells them from the user's own."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from probegate.probes.atomic import write_atomically
from probegate.probes.errors import StudyError
from probegate.probes.verdicts import ClaimResult, Report
from probegate.reports.wording import study_keys

if TYPE_CHECKING:
    from probegate.reports.pictures import Drawing

JSON_NAME, LATEX_NAME = "report.json", "claims.tex"
_MANIFEST, _LOCK = ".probegate-files", ".probegate-lock"
_OWN_FILE = re.compile(r"(figures|probes|directions)/[\w.-]+")
# How each text begins. A manifest of 0.2.0 has no hashes, and does not list these.
_TEXTS = {
    JSON_NAME: rb'\{\s*"schema": 1,\s*"green"',
    LATEX_NAME: rb"% Written by probegate",
    "report.html": rb"(?s).{,400}<title>probegate: ",
    "report.md": rb"## probegate\. ",
}


def remove_reports(folder: Path) -> None:
    """Removes what `write_reports` wrote, then raises if a file of the user's is in the way."""
    manifest = folder / _MANIFEST
    try:
        lines = manifest.read_text(encoding="utf-8").splitlines()
    except FileNotFoundError:
        lines = None
    listed = dict(line.partition(" ")[::2] for line in lines or [])
    for name in [] if lines is None else [*_TEXTS, *filter(_OWN_FILE.fullmatch, listed)]:
        try:
            content = (folder / name).read_bytes()
        except FileNotFoundError:  # as when another worker was quicker
            continue
        if any(listed.values()):
            is_ours = listed.get(name) == _hash(content)
        else:
            is_ours = re.match(_TEXTS.get(name, b""), content) is not None
        if is_ours:
            (folder / name).unlink(missing_ok=True)
    manifest.unlink(missing_ok=True)
    _require_free(folder, _TEXTS)


def _require_free(folder: Path, names: Iterable[str]) -> None:
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise StudyError(
            f"the report would replace {', '.join(taken)}, which probegate did not write or which "
            "was edited since. Move it away, or choose another folder for the report."
        )


def _hash(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()  # git may convert lines


def write_reports(
    report: Report,
    folder: Path,
    probes: list[Any],
    charts: list[dict[str, Any]],
    drawing: "Drawing",
) -> None:
    """Both lists are in the claims' order. Only the exported probes of passing claims are kept."""
    # Imported here because removing an old report must not wait for them.
    from probegate.reports.html import render_html
    from probegate.reports.latex import render_latex
    from probegate.reports.markdown import render_markdown
    from probegate.reports.pictures import draw_all

    pictures, overlays = draw_all(report, charts, drawing)
    keys, files = study_keys(report, r"[^\w-]", "_"), dict[str, bytes]()
    figures = {f"{keys[study]}.{claim}.variants": each for (study, claim), each in overlays.items()}
    for claim, drawn, probe in zip(report.claims, pictures, probes, strict=True):
        stem = f"{keys[claim.study]}.{claim.key.replace('/', '.')}"
        for check, each in drawn.items():
            figures |= {f"{stem}.{check}" + f".{n + 1}" * (n > 0): p for n, p in enumerate(each)}
        if claim.green and claim.expect == "pass" and probe:
            files |= _probe_files(f"{probe.get('folder', 'probes')}/{stem}", probe, claim)
    for name, picture in figures.items():
        files |= {f"figures/{name}.png": picture.png, f"figures/{name}.pdf": picture.pdf}
    texts = {
        "report.html": render_html(report, pictures, overlays),
        "report.md": render_markdown(report),
        LATEX_NAME: render_latex(report),
        JSON_NAME: json.dumps(report.to_dict(), indent=1) + "\n",  # last: it vouches for the rest
    }
    files |= {name: text.encode() for name, text in texts.items()}
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):  # two runs may end at once, and must not mix their files
        remove_reports(folder)
        _require_free(folder, files)
        manifest = "".join(f"{name} {_hash(content)}\n" for name, content in files.items())
        for name, content in ({_MANIFEST: manifest.encode()} | files).items():
            write_atomically(folder / name, content)


def _probe_files(stem: str, probe: dict[str, Any], claim: ClaimResult) -> dict[str, bytes]:
    import numpy as np
    from safetensors.numpy import save

    tensors = {
        name: np.array(values, dtype=np.float32) for name, values in probe["tensors"].items()
    }
    description = probe["description"] | {"claim": claim.to_dict()}
    keys = ("layer", "position", "component", "pool")  # they stay with the weights
    site = {key: description[key] for key in keys if key in description}
    return {
        f"{stem}.safetensors": save(tensors, {"probegate_site": json.dumps(site)}),
        f"{stem}.json": json.dumps(description, indent=1).encode(),
    }
