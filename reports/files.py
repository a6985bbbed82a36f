"""The files of a report folder."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from probegate.probes.verdicts import ClaimResult, Report

JSON_NAME, LATEX_NAME = "report.json", "claims.tex"
_MANIFEST, _LOCK = ".probegate-files", ".probegate-lock"
_OWN_FILE = re.compile(r"(figures|probes)/[\w.-]+")


def remove_reports(folder: Path) -> None:
    """Removes only what `write_reports` wrote, since the folder may hold the user's files."""
    manifest = folder / _MANIFEST
    listed = manifest.read_text(encoding="utf-8").split() if manifest.exists() else []
    own = [JSON_NAME, LATEX_NAME, "report.html", "report.md", *filter(_OWN_FILE.fullmatch, listed)]
    for name in [*own, _MANIFEST]:
        (folder / name).unlink(missing_ok=True)


def write_reports(report: Report, folder: Path, probes: Mapping[tuple[str, str], Any]) -> None:
    """`probes` holds exported probes by study and claim. Only those of passing claims are kept."""
    # Imported here because removing an old report must not wait for matplotlib.
    from probegate.reports.figures import draw_all
    from probegate.reports.html import render_html
    from probegate.reports.latex import render_latex
    from probegate.reports.markdown import render_markdown

    pictures = draw_all(report.claims)
    files: dict[str, bytes] = {}
    for claim, drawn in zip(report.claims, pictures, strict=True):
        stem = re.sub(r"[^\w-]", "_", claim.study) + f".{claim.id}"
        for check, picture in drawn.items():
            files[f"figures/{stem}.{check}.png"] = picture.png
            files[f"figures/{stem}.{check}.pdf"] = picture.pdf
        if (
            claim.green
            and claim.expect == "pass"
            and (probe := probes.get((claim.study, claim.id)))
        ):
            files |= _probe_files(f"probes/{stem}", probe, claim)
    texts = {
        "report.html": render_html(report, pictures),
        "report.md": render_markdown(report),
        LATEX_NAME: render_latex(report),
        JSON_NAME: json.dumps(report.to_dict(), indent=1) + "\n",  # last: it vouches for the rest
    }
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):  # two runs may end at once, and must not mix their files
        remove_reports(folder)
        _write(folder / _MANIFEST, "\n".join(files).encode())
        for name, content in (
            files | {name: text.encode() for name, text in texts.items()}
        ).items():
            _write(folder / name, content)


def _probe_files(stem: str, probe: dict[str, Any], claim: ClaimResult) -> dict[str, bytes]:
    import numpy as np
    from safetensors.numpy import save

    tensors = {
        name: np.array(values, dtype=np.float32) for name, values in probe["tensors"].items()
    }
    description = probe["description"] | {"claim": claim.to_dict()}
    return {
        f"{stem}.safetensors": save(tensors),
        f"{stem}.json": json.dumps(description, indent=1).encode(),
    }


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)
