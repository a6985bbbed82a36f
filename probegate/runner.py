"""Runs a study's checks. Pytest calls it one check at a time, and `run` all at once."""

import math
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from probegate.assembly import Assembly
from probegate.checks import registry
from probegate.checks.common import AUDITS
from probegate.deciding_code import users_files
from probegate.export import export_probe
from probegate.fixtures import labelling, probing, steering, study
from probegate.fixtures.probing import private_copy
from probegate.fixtures.scope import Scope
from probegate.fixtures.study import Options
from probegate.input_files import other_file_hashes
from probegate.probes.errors import ProbegateError, StudyError, TooLittleData
from probegate.probes.hardware import exact_arithmetic
from probegate.probes.models.language_model import LanguageModel
from probegate.probes.study.claims import ProbeClaim
from probegate.probes.study.imports import require_current
from probegate.probes.study.loading import LoadedStudy
from probegate.probes.study.privacy import absolute_paths, usual_folders, without_paths
from probegate.probes.study.registration import read_lock, registration_of
from probegate.probes.verdicts import (
    CheckResult,
    ClaimPlan,
    ClaimResult,
    Finding,
    Report,
    Verdict,
    judge_claim,
)
from probegate.provenance import describe_progress, describe_start
from probegate.reports.files import remove_reports


class StudyRunner:
    def __init__(self, file: LoadedStudy, options: Options) -> None:
        self.file, self.options, claims = file, options, file.study.claims
        self.scope = Scope([study, labelling, probing, steering], loaded=file, options=options)
        self.scopes = {
            name: Scope([sys.modules[type(claim).__module__]], self.scope, claim=claim)
            for name, claim in claims.items()
        }
        self.store, self._lock = self.scope.get(study.store), read_lock(file)
        self.checks = {name: registry.checks_for(file, claims[name]) for name in claims}
        self.plans = {name: self._plan(name) for name in claims}
        self._code = users_files(file)
        self._provenance = describe_start(file, self._lock, options.model, self._code)
        self._results: dict[tuple[str, str], CheckResult] = {}
        self._charts: dict[tuple[str, str], Any] = {}

    def _plan(self, name: str) -> ClaimPlan:
        keys, other_model = self.file.study, self.options.model
        claim, probe = keys.claims[name], self.scopes[name].get(probing.probe)
        tested = claim.sentence(keys, probe.description.format(k=claim.k))
        tested = f"{tested[0].upper()}{tested[1:]}."
        if other_model is not None and keys.model is not None:
            tested += f" Run on {other_model}, NOT on the study's {keys.model.name}."
        return ClaimPlan(
            study=self.file.name,
            id=name,
            kind=claim.kind,
            statement=claim.statement,
            tested=tested,
            expect=claim.expect,
            settings=claim.model_dump(mode="json", exclude={"kind", "statement", "expect"}),
            registration=registration_of(self.file, self._lock, name),
            required_checks=list(self.checks[name]),
            deciding_check=registry.name_of(claim.checks(keys)[-1]),
            audits=[key for key, check in self.checks[name].items() if check in AUDITS],
        )

    def check_input(self) -> None:
        """Meets the problems that can be found without running the model."""
        if self.options.model is not None and self.file.study.model is None:
            raise StudyError("--probe-model cannot apply: this study has [activations], no [model]")
        require_current(self._code)
        for name, claim in self.file.study.claims.items():
            for late in registry.checks_for(self.file, claim).keys() - self.checks[name].keys():
                raise StudyError(
                    f"the check {late!r} was registered after this study was collected. Move it "
                    "from its test file to conftest.py."
                )
        self.scope.require("device", "dataset")
        self._provenance["files"] = other_file_hashes(self.file, self.store.file_hash)
        self.scope.require(*["behaviour"] * bool(self.file.study.labels.behaviour))
        self.scope.require("column_targets", "activation_source")
        for name, claim in self.file.study.claims.items():
            try:
                for kind in reversed(type(claim).__mro__):
                    self.scopes[name].require(*vars(kind).get("validated", ()))
            except StudyError as error:
                raise StudyError(f"claims.{name}: {error}") from error

    @cached_property
    @exact_arithmetic()
    def input_error(self) -> Exception | None:
        """What keeps every check from running, if anything does."""
        try:
            with self.store.stopwatch.stage("read input"):
                self.check_input()
                self.scope.require("sample")
        except Exception as error:
            return error
        return None

    @exact_arithmetic()
    def result(self, claim: str, check: str) -> CheckResult:
        if (claim, check) not in self._results:
            function = self.checks[claim][check]
            try:
                if self.input_error is not None:
                    raise self.input_error
                with self.store.stopwatch.stage("decision rules"):
                    finding = self.scopes[claim].call(function, private_copy)
                require_current(self._code)  # meets the modules that a check has just imported
                self.store.require_unchanged()
                result = _recorded(check, finding)
                self._charts[claim, check] = finding.chart and _as_json(asdict(finding.chart))
            except Exception as error:
                result = _recorded(check, self._finding_from(error))
            rule = registry.rule_of(function)
            self._results[claim, check] = result.model_copy(update={"rule": rule})
        return self._results[claim, check]

    def _finding_from(self, error: Exception) -> Finding:
        if isinstance(error, TooLittleData):
            return Finding(Verdict.INCONCLUSIVE, str(error))
        if isinstance(error, ProbegateError):
            if isinstance(error, StudyError):  # such as weights that fail to load: try only once
                self.input_error = error
            return Finding(Verdict.INVALID, f"{self.file.title}: {error}")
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
        is_backed = check == plan.deciding_check and result.verdict == plan.expect == "pass"
        if is_backed and isinstance(self.file.study.claims[claim], ProbeClaim):
            with self.store.stopwatch.stage("export"):
                probe = self.scopes[claim].call(export_probe)
        describe_progress(self._provenance, self.scope)
        reason = self._public(result.reason, [self.file.folder, self.store.root, *usual_folders()])
        public = {"result": result.to_dict() | {"reason": reason}, "probe": probe}
        public |= {"chart": self._charts.get((claim, check)), "provenance": dict(self._provenance)}
        return {"study_file": self.key, "claim": claim, **self._public(public)}

    @property
    def key(self) -> str:
        """Tells the study from the others in a run."""
        return str(self.file.folder / self.file.title)

    def _public(self, value: Any, folders: Sequence[Path] = ()) -> Any:
        """Without the absolute paths by which the study, the options or an adapter name files."""
        named = [model.files.base.name for model in self._models() if model.files.base]
        named += [name for claim in self.file.study.claims.values() for name in claim.input_files()]
        paths = absolute_paths([self.file.written, {"name": [self.options.model, *named]}])
        return without_paths(value, paths, folders)

    def _models(self) -> list[LanguageModel]:
        made = self.scope.made(study.language_model), self.scope.made(labelling.judge)
        return [model for model in made if model is not None]

    def release_models(self) -> None:
        """Frees the weights for the next study. They are loaded again if needed."""
        for model in self._models():
            model.release()

    def close(self) -> None:
        self.release_models()
        self.store.close()


def run(
    study_path: str | Path | Mapping[str, Any],
    *,
    report: str | Path | None = None,
    cache: str | Path | None = None,
    model: str | Path | None = None,
    device: str | None = None,
) -> Report:
    """Runs every check of every claim, as pytest would. Files are written only into `report`.

    The study is a file, or a dict with the file's keys.
    Raises StudyError if the study, or a file or model that it names, cannot be used.
    """
    if report is not None:
        remove_reports(Path(report))
    options = Options(Path(cache) if cache else None, None if model is None else str(model), device)
    runner = StudyRunner(registry.load_study(study_path), options)
    assembly = Assembly(Path(report or "."), {runner.key: runner.declaration()})
    with closing(runner):
        assembly.add(
            runner.outcome(claim, check) for claim in runner.plans for check in runner.checks[claim]
        )
    if isinstance(runner.input_error, StudyError):
        raise StudyError(f"{runner.file.title}: {runner.input_error}") from runner.input_error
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
