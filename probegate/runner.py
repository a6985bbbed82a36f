"""Runs a study's checks. Pytest calls it one check at a time, and `run` all at once."""

import math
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
from probegate.export import export_direction, export_probe
from probegate.fixtures import probing
from probegate.fixtures.probing import private_copy
from probegate.fixtures.study import Options
from probegate.probes import progress
from probegate.probes.errors import ProbegateError, StudyError, TooLittleData
from probegate.probes.hardware import exact_arithmetic
from probegate.probes.records import Chart
from probegate.probes.study.claims import ProbeClaim, SteeringClaim
from probegate.probes.study.imports import require_current
from probegate.probes.study.loading import LoadedStudy, variants_of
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
from probegate.provenance import describe_progress
from probegate.reports.files import remove_reports
from probegate.variant_run import VariantRun


class StudyRunner:
    """A claim under a variant is known by its plan's `key`."""

    def __init__(self, file: LoadedStudy, options: Options) -> None:
        self.file, self.options, self._lock = file, options, read_lock(file)
        self.runs: dict[str | None, VariantRun] = {
            name: VariantRun(each, options, self._lock, lambda other: self.runs[other].scope)
            for name, each in variants_of(file).items()
        }
        plans = [self._plan(run, name) for run in self.runs.values() for name in run.claims]
        self.plans = {plan.key: plan for plan in plans}
        self.scopes = {plan.key: self.runs[plan.variant].scopes[plan.id] for plan in plans}
        self.checks = {plan.key: self.runs[plan.variant].checks[plan.id] for plan in plans}
        self._results: dict[tuple[str, str], CheckResult] = {}
        self._charts: dict[tuple[str, str], Any] = {}

    def _plan(self, run: VariantRun, name: str) -> ClaimPlan:
        keys, other_model = run.file.study, self.options.model
        claim, probe = keys.claims[name], run.scopes[name].get(probing.probe)
        tested = claim.sentence(keys, probe.description.format(k=claim.k))
        under = f", under the variant {run.file.variant!r}" * bool(run.file.variant)
        tested = f"{tested[0].upper()}{tested[1:]}{under}."
        if other_model is not None and keys.model is not None:
            tested += f" Run on {other_model}, NOT on the study's {keys.model.name}."
        return ClaimPlan(
            study=self.file.name,
            id=name,
            variant=run.file.variant,
            kind=claim.kind,
            statement=claim.statement,
            tested=tested,
            expect=claim.expect,
            settings=claim.model_dump(mode="json", exclude={"kind", "statement", "expect"}),
            registration=registration_of(self.file, self._lock, name),
            required_checks=list(run.checks[name]),
            deciding_check=registry.name_of(claim.checks(keys)[-1]),
            audits=[key for key, check in run.checks[name].items() if check in AUDITS],
        )

    @cached_property
    @exact_arithmetic()
    def input_error(self) -> Exception | None:
        """What keeps every check of every variant from running, if anything does."""
        for name, run in self.runs.items():
            try:
                with run.store.stopwatch.stage("read input"):
                    run.check_input()
            except StudyError as error:
                return StudyError(f"variants.{name}: {error}") if name else error
            except Exception as error:
                return error
        return None

    def error_for(self, claim: str) -> Exception | None:
        """Also frees the other variants' models, since this one's may be loaded next."""
        own = self.runs[self.plans[claim].variant]
        for run in (run for run in self.runs.values() if run is not own):
            run.release_models()
        return self.input_error or own.error

    @exact_arithmetic()
    def result(self, claim: str, check: str) -> CheckResult:
        if (claim, check) not in self._results:
            function, run = self.checks[claim][check], self.runs[self.plans[claim].variant]
            try:
                if error := self.error_for(claim):
                    raise error
                with run.store.stopwatch.stage("decision rules"):
                    finding = self.scopes[claim].call(function, private_copy)
                require_current(run.code)  # meets the modules that a check has just imported
                for each in self.runs.values():
                    each.store.require_unchanged()
                result = _recorded(check, finding)
                charts = [finding.chart] if isinstance(finding.chart, Chart) else finding.chart
                self._charts[claim, check] = _as_json(list(map(asdict, charts or [])))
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
        run, keys = self.runs[plan.variant], self.file.study.claims[plan.id]
        is_backed = check == plan.deciding_check and result.verdict == plan.expect == "pass"
        if is_backed and isinstance(keys, ProbeClaim | SteeringClaim):
            with run.store.stopwatch.stage("export"):
                export = export_probe if isinstance(keys, ProbeClaim) else export_direction
                probe = self.scopes[claim].call(export)
        consulted = [run, *(self.runs[name] for name in keys.other_variants())]
        for each in consulted:
            describe_progress(each.provenance, each.scope)
        reason = self._public(result.reason, [self.file.folder, run.store.root, *usual_folders()])
        public = {
            "result": result.to_dict() | {"reason": reason},
            "probe": probe,
            "charts": self._charts.get((claim, check), []),
            "provenance": [dict(each.provenance) for each in consulted],
        }
        return {"study_file": self.key, "claim": claim, **self._public(public)}

    @property
    def key(self) -> str:
        """Tells the study from the others in a run."""
        return str(self.file.folder / self.file.title)

    def _public(self, value: Any, folders: Sequence[Path] = ()) -> Any:
        """Without the absolute paths by which the study, the options or an adapter name files."""
        models = [model for run in self.runs.values() for model in run.models()]
        named = [model.files.base.name for model in models if model.files.base]
        named += [name for claim in self.file.study.claims.values() for name in claim.input_files()]
        paths = absolute_paths([self.file.written, {"name": [self.options.model, *named]}])
        return without_paths(value, paths, folders)

    def release_models(self) -> None:
        progress.logged.clear()
        for run in self.runs.values():
            run.release_models()

    def close(self) -> None:
        self.release_models()
        for run in self.runs.values():
            run.store.close()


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
        assembly.write(result, options.cache)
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
