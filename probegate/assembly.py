"""Builds the report from what a run selected and what came back."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from probegate.probes.verdicts import (
    CheckResult,
    ClaimPlan,
    ClaimResult,
    Report,
    build_report,
    judge_claim,
)
from probegate.reports.files import write_reports


@dataclass
class _Study:
    plans: list[ClaimPlan]
    results: dict[tuple[str, str], CheckResult] = field(default_factory=dict)
    probes: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str | None, dict[str, Any]] = field(default_factory=dict)  # by worker


class Assembly:
    """Every claim of a study appears in the report, whether or not it ran."""

    def __init__(self, folder: Path, plans: dict[str, list[dict[str, Any]]]) -> None:
        """`plans` is keyed by study file. Paths in the report are relative to `folder`."""
        self._folder = folder
        names = Counter(study[0]["study"] for study in plans.values())
        root = Path(os.path.commonpath([Path(file).parent for file in plans]))
        self._studies: dict[str, _Study] = {}
        for file, study in sorted(plans.items()):
            name = study[0]["study"]
            if names[name] > 1:
                name = (Path(file).parent.relative_to(root) / name).as_posix()
            self._studies[file] = _Study([ClaimPlan(**plan | {"study": name}) for plan in study])

    def add(self, outcomes: Iterable[dict[str, Any]]) -> None:
        for outcome in outcomes:
            study, result = self._studies[outcome["study_file"]], CheckResult(**outcome["result"])
            study.results[outcome["claim"], result.name] = result
            study.provenance[outcome.get("worker")] = outcome["provenance"]
            if outcome["probe"] is not None:
                study.probes[outcome["claim"]] = outcome["probe"]

    def claim(self, file: str, name: str) -> ClaimResult:
        study = self._studies[file]
        results = {
            check: result for (claim, check), result in study.results.items() if claim == name
        }
        return judge_claim(next(plan for plan in study.plans if plan.id == name), results)

    def report(self) -> Report:
        studies = self._studies.items()
        claims = [self.claim(file, plan.id) for file, study in studies for plan in study.plans]
        return build_report(claims, [self._provenance(file) for file, s in studies if s.provenance])

    def write(self, report: Report) -> None:
        probes = {
            (study.plans[0].study, claim): probe
            for study in self._studies.values()
            for claim, probe in study.probes.items()
        }
        write_reports(report, self._folder, probes)

    def _provenance(self, file: str) -> dict[str, Any]:
        study = self._studies[file]
        seconds: Counter[str] = Counter()
        for record in study.provenance.values():
            seconds.update(record["seconds"])
        folder = os.path.relpath(Path(file).parent.resolve(), self._folder.resolve())
        return next(iter(study.provenance.values())) | {
            "study": study.plans[0].study,
            "study_file": Path(folder, Path(file).name).as_posix(),
            "seconds": {stage: round(total, 3) for stage, total in seconds.items()},
        }
