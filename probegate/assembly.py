"""Builds the report from what a run selected and what came back."""

import html
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from probegate import reports
from probegate.probes.arrays import Arrays
from probegate.probes.errors import StudyError
from probegate.probes.records import Provenance
from probegate.probes.store.store import Store
from probegate.probes.study.imports import source_hash
from probegate.probes.study.loading import study_name
from probegate.probes.study.privacy import usual_folders, without_paths
from probegate.probes.verdicts import (
    CheckResult,
    ClaimPlan,
    ClaimResult,
    Report,
    Verdict,
    build_report,
    judge_claim,
)
from probegate.reports.files import write_reports
from probegate.reports.pictures import draw_all, draw_anew
from probegate.reports.terminal import render_summary

WHOLE_STUDY = "all"


class DisplayedReport(Report):
    """In a notebook, it shows itself as report.html does."""

    _charts: list[dict[str, Any]]

    def _repr_html_(self) -> str:
        from probegate.reports.html import render_html

        page = html.escape(
            render_html(self, *draw_all(self, self._charts, draw_anew))
        )  # a frame holds its styles
        size = 'style="width: 100%; height: 40rem; border: 0"'
        return f'<iframe title="probegate report" sandbox {size} srcdoc="{page}"></iframe>'

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(render_summary(self))


@dataclass
class _Study:
    plans: list[ClaimPlan]
    results: dict[tuple[str, str], CheckResult] = field(default_factory=dict)
    probes: dict[str, Any] = field(default_factory=dict)
    charts: dict[tuple[str, str], Any] = field(default_factory=dict)
    # By variant, and then by worker.
    provenance: dict[str | None, dict[str | None, Provenance]] = field(default_factory=dict)


class Assembly:
    """Every claim of a study appears in the report, whether or not it ran."""

    def __init__(
        self,
        folder: Path,
        plans: dict[str, list[dict[str, Any]]],
        unusable: Mapping[str, str] | None = None,
        deselected: Iterable[str] = (),
    ) -> None:
        """All are by study file; `unusable` says why each could not run.

        Paths in the report are relative to `folder`.
        """
        self._folder, unusable = folder, unusable or {}
        names = _names([*plans, *unusable])
        left_out = set(deselected) - set(names)
        self._deselected = sorted(map(_names([*names, *left_out]).__getitem__, left_out))
        self._studies = {
            file: _Study([ClaimPlan(**plan | {"study": names[file]}) for plan in study])
            for file, study in sorted(plans.items())
        }
        for file, reason in sorted(unusable.items()):
            self._studies[file] = _unusable(names[file], reason, Path(file).parent)

    def add(self, outcomes: Iterable[dict[str, Any]]) -> None:
        for outcome in outcomes:
            study, result = self._studies[outcome["study_file"]], CheckResult(**outcome["result"])
            study.results[outcome["claim"], result.name] = result
            for record in outcome["provenance"]:
                study.provenance.setdefault(record["variant"], {})[outcome.get("worker")] = record
            study.charts[outcome["claim"], result.name] = outcome["charts"]
            if outcome["probe"] is not None:
                study.probes[outcome["claim"]] = outcome["probe"]

    def claim(self, file: str, name: str) -> ClaimResult:
        study = self._studies[file]
        results = {
            check: result for (claim, check), result in study.results.items() if claim == name
        }
        return judge_claim(next(plan for plan in study.plans if plan.key == name), results)

    def report(self) -> "DisplayedReport":
        studies = self._studies.items()
        claims = [self.claim(file, plan.key) for file, study in studies for plan in study.plans]
        provenance = [
            self._provenance(file, name)
            for file, study in studies
            for name in sorted(study.provenance, key=str)
        ]
        report = DisplayedReport(**dict(build_report(claims, provenance, self._deselected)))
        report._charts = self._charts()
        return report

    def write(self, report: Report, cache: Path | None) -> None:
        studies = self._studies.values()
        probes = [study.probes.get(plan.key) for study in studies for plan in study.plans]
        with closing(store := Store(cache)):
            write_reports(report, self._folder, probes, self._charts(), partial(_drawn, store))

    def _charts(self) -> list[dict[str, Any]]:
        """For each claim, by check."""
        return [
            {
                check: chart
                for (claim, check), chart in study.charts.items()
                if chart and claim == plan.key
            }
            for study in self._studies.values()
            for plan in study.plans
        ]

    def _provenance(self, file: str, variant: str | None) -> Provenance:
        study = self._studies[file]
        seconds: Counter[str] = Counter()
        for record in (records := list(study.provenance[variant].values())):
            seconds.update(record["seconds"])
        folder = os.path.relpath(Path(file).parent.resolve(), self._folder.resolve())
        return records[0] | {
            "study": study.plans[0].study,
            "study_file": Path(folder, Path(file).name).as_posix()
            if records[0]["study_file"]
            else None,
            "device_map": next(filter(None, (r["device_map"] for r in records)), None),
            "seconds": {stage: round(total, 3) for stage, total in seconds.items()},
        }


def _drawn(store: Store, text: str) -> tuple[bytes, bytes]:
    def compute() -> Arrays:
        png, pdf = (np.frombuffer(each, np.uint8) for each in draw_anew(text))
        return {"png": png, "pdf": pdf}

    code = source_hash(Path(reports.__path__[0]) / "figures.py"), version("matplotlib")
    try:
        found = store.arrays("figures", [text, code], compute)
    except StudyError:  # a cache that is read-only or full must not cost the report
        return draw_anew(text)
    return found["png"].tobytes(), found["pdf"].tobytes()


def _names(files: Sequence[str]) -> dict[str, str]:
    """A study is known by its file's name, and by its folder too where two share one."""
    stems = {file: study_name(Path(file)) for file in files}
    counts = Counter(stems.values())
    root = Path(os.path.commonpath([Path(file).parent for file in files]))
    return {
        file: stem if counts[stem] == 1 else (Path(file).parent.relative_to(root) / stem).as_posix()
        for file, stem in stems.items()
    }


def _unusable(name: str, reason: str, folder: Path) -> _Study:
    """Its claims are unknown, so one that cannot be green stands for them."""
    plan = ClaimPlan(
        study=name,
        id=WHOLE_STUDY,
        kind="study",
        statement="",
        tested="Nothing, because the study did not run.",
        expect="pass",
        settings={},
        required_checks=["study_file"],
        deciding_check="study_file",
    )
    reason = without_paths(reason, [], [folder, *usual_folders()])
    result = CheckResult(name="study_file", verdict=Verdict.INVALID, reason=reason)
    return _Study([plan], {(plan.id, result.name): result})
