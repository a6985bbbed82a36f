"""Runs a study's checks. Pytest calls it one check at a time, and `run` all at once."""

import math
import traceback
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from probegate.assembly import Assembly
from probegate.checks import registry
from probegate.deciding_code import rules_version, users_code
from probegate.fixtures.experiment import Experiment, Options
from probegate.fixtures.export import export_probe
from probegate.fixtures.provenance import describe_run
from probegate.probes.errors import ProbegateError, StudyError, TooLittleData
from probegate.probes.hardware import exact_arithmetic
from probegate.probes.study.loading import StudyFile, load_study
from probegate.probes.study.privacy import usual_folders, without_paths
from probegate.probes.study.registration import registration_of
from probegate.probes.study.sentences import tested_sentence
from probegate.probes.verdicts import (
    CheckResult,
    ClaimPlan,
    ClaimResult,
    Finding,
    Report,
    Verdict,
    judge_claim,
)
from probegate.reports.files import remove_reports


class StudyRunner:
    def __init__(self, file: StudyFile, options: Options) -> None:
        self.file = file
        self.experiment = Experiment(file, options)
        claims = file.study.claims
        self.checks = {name: registry.checks_for(file, claims[name]) for name in claims}
        self._code = {"rules": rules_version(), "code": users_code(file)}
        self.plans = {name: self._plan(name) for name in claims}
        self.cases = {
            name: registry.KINDS[claim.kind].case(self.experiment, claim)
            for name, claim in claims.items()
        }
        self._results: dict[tuple[str, str], CheckResult] = {}

    def _plan(self, name: str) -> ClaimPlan:
        claim, other_model = self.file.study.claims[name], self.experiment.options.model
        tested = tested_sentence(self.file.study, claim)
        if other_model is not None and self.file.study.model is not None:
            tested += f" Run on {other_model}, NOT on the study's {self.file.study.model.name}."
        return ClaimPlan(
            study=self.file.name,
            id=name,
            kind=claim.kind,
            statement=claim.statement,
            tested=tested,
            expect=claim.expect,
            settings=claim.model_dump(mode="json", exclude={"kind", "statement", "expect"}),
            registration=registration_of(self.file, self.experiment.lock, name),
            required_checks=list(self.checks[name]),
            deciding_check=registry.name_of(registry.built_in_checks(self.file.study, claim)[-1]),
            audits=[key for key, check in self.checks[name].items() if check in registry.AUDITS],
        )

    @cached_property
    @exact_arithmetic()
    def obstacle(self) -> Exception | None:
        """What keeps every check from running, if anything does."""
        try:
            with self.experiment.stopwatch.stage("read input"):
                self.experiment.check_input()
                for name, case in self.cases.items():
                    try:
                        case.validate()
                    except StudyError as error:
                        raise StudyError(f"claims.{name}: {error}") from error
                _ = self.experiment.sample
        except Exception as error:
            return error
        return None

    @exact_arithmetic()
    def result(self, claim: str, check: str) -> CheckResult:
        if (claim, check) not in self._results:
            function = self.checks[claim][check]
            try:
                if self.obstacle is not None:
                    raise self.obstacle
                with self.experiment.stopwatch.stage("decision rules"):
                    finding = function(self.cases[claim])
                self.experiment.cache.require_unchanged()
                result = _recorded(check, finding)
            except Exception as error:
                result = _recorded(check, self._finding_from(error))
            self._results[claim, check] = result.model_copy(
                update={"rule": registry.rule_of(function)}
            )
        return self._results[claim, check]

    def _finding_from(self, error: Exception) -> Finding:
        if isinstance(error, TooLittleData):
            return Finding(Verdict.INCONCLUSIVE, str(error))
        if isinstance(error, ProbegateError):
            if isinstance(error, StudyError):  # such as weights that fail to load: try only once
                self.obstacle = error
            return Finding(Verdict.INVALID, f"{self.file.path.name}: {error}")
        frames = traceback.extract_tb(error.__traceback__)
        trace = [f"{Path(frame.filename).name}:{frame.lineno} {frame.name}" for frame in frames]
        return Finding(Verdict.INVALID, f"Crashed with {error!r}.", {"traceback": trace})

    def judge(self, claim: str) -> ClaimResult:
        results = {check: self.result(claim, check) for check in self.checks[claim]}
        return judge_claim(self.plans[claim], results)

    def declaration(self) -> list[dict[str, Any]]:
        return [self._public(plan.to_dict()) for plan in self.plans.values()]

    @exact_arithmetic()
    def outcome(self, claim: str, check: str) -> dict[str, Any]:
        """A check's result and all that a report needs with it, as plain JSON values."""
        result, plan, probe = self.result(claim, check), self.plans[claim], None
        if check == plan.deciding_check and result.verdict == plan.expect == "pass":
            with self.experiment.stopwatch.stage("export"):
                probe = export_probe(self.cases[claim])
        experiment = self.experiment
        so_far = {
            "seconds": dict(experiment.stopwatch.seconds),
            "device_map": experiment.device_map,
        }
        record = result.to_dict()
        folders = [self.file.folder, experiment.cache.root, *usual_folders()]
        return {
            "study_file": str(self.file.path),
            "claim": claim,
            "result": self._public(record | {"reason": self._public(result.reason, folders)}),
            "probe": self._public(probe),
            "provenance": self._public(self._description | self._code | so_far),
        }

    @cached_property
    def _description(self) -> dict[str, Any]:
        return describe_run(self.experiment)

    def _public(self, value: Any, folders: Sequence[Path] = ()) -> Any:
        return without_paths(value, self.experiment.named_paths(), folders)


def run(
    study_path: str | Path,
    *,
    report: str | Path | None = None,
    cache: str | Path | None = None,
    model: str | Path | None = None,
    device: str | None = None,
) -> Report:
    """Runs every check of every claim, as pytest would. Files are written only into `report`.

    Raises StudyError if the study, or a file or model that it names, cannot be used.
    """
    if report is not None:
        remove_reports(Path(report))
    options = Options(Path(cache) if cache else None, None if model is None else str(model), device)
    runner = StudyRunner(load_study(study_path), options)
    assembly = Assembly(Path(report or "."), {str(runner.file.path): runner.declaration()})
    with closing(runner.experiment):
        assembly.add(
            runner.outcome(claim, check) for claim in runner.plans for check in runner.checks[claim]
        )
    if isinstance(runner.obstacle, StudyError):
        raise StudyError(f"{runner.file.path.name}: {runner.obstacle}") from runner.obstacle
    result = assembly.report()
    if report is not None:
        assembly.write(result)
    return result


def _recorded(name: str, finding: Finding) -> CheckResult:
    if not isinstance(finding, Finding):
        raise TypeError(f"a check must return a probegate.Finding, not {finding!r}")
    return CheckResult(
        name=name,
        verdict=Verdict(finding.verdict),
        reason=finding.reason,
        advice="" if finding.verdict == Verdict.PASS else finding.advice,
        evidence=_as_json(finding.evidence),
    )


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    raise TypeError(f"evidence must be numbers, text, lists and dicts, not {type(value).__name__}")
