"""A study file as pytest tests: one for each check of each claim."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from joblib import cpu_count
from threadpoolctl import threadpool_limits

from probegate.checks.registry import load_study
from probegate.fixtures.probing import private_copy
from probegate.fixtures.study import Options
from probegate.gate import Gate
from probegate.probes import progress
from probegate.probes.errors import ProbegateError, StudyError
from probegate.probes.hardware import device_of_worker, exact_arithmetic
from probegate.probes.verdicts import Verdict
from probegate.reports.terminal import explain_check
from probegate.runner import StudyRunner

_RUNNERS = pytest.StashKey[dict[tuple[Path, bool], StudyRunner]]()


def _runner_for(config: pytest.Config, path: Path, for_tests: bool = False) -> StudyRunner:
    """Users' own tests get a runner apart, which shares only the cache with the checks'."""
    runners = config.stash.setdefault(_RUNNERS, {})
    worker = getattr(config, "workerinput", None)
    if not runners:
        progress.stream = Gate.of(config).terminal
        config.add_cleanup(lambda: setattr(progress, "stream", None))
        if worker:
            share = max(1, cpu_count() // worker["workercount"])
            torch.set_num_threads(min(torch.get_num_threads(), share))
            threadpool_limits(share, user_api="blas")
    if (key := (path, for_tests)) not in runners:
        file, device = load_study(path), config.getoption("probe_device")
        if worker and not (file.study.model and file.study.model.max_memory):
            device = device_of_worker(device, int(worker["workerid"].removeprefix("gw")))
        options = Options(Gate.of(config).cache, config.getoption("probe_model"), device)
        runners[key] = StudyRunner(file, options)
        config.add_cleanup(runners[key].close)
    return runners[key]


@exact_arithmetic()
def fixture_value(config: pytest.Config, path: Path, claim: str | None, name: str) -> Any:
    try:
        runner = _runner_for(config, path.absolute(), for_tests=True)
        claims = list(runner.scopes)
        scope = runner.scopes.get(claim or claims[0])
        is_open = claim is None and len(claims) > 1
        if scope is None or (is_open and (scope.is_own(name) or len(runner.runs) > 1)):
            raise StudyError(
                f'name one of the claims {claims} with @pytest.mark.probe_study(claim="…")'
            )
        if error := runner.error_for(claim or claims[0]):
            raise StudyError(f"{path.name}: {error}")
        value = scope[name]
        runner.release_models()
    except ProbegateError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    return private_copy(value)


class StudyCollector(pytest.File):
    runner: StudyRunner
    declaration: list[dict[str, Any]]
    shown_error: Exception | None = None

    def collect(self) -> Iterator[pytest.Item]:
        try:
            self.runner = _runner_for(self.config, self.path)
        except StudyError as error:
            raise self.CollectError(str(error)) from None
        self.declaration = self.runner.declaration()
        for mark in self.runner.file.study.marks:
            self.config.addinivalue_line("markers", f"{mark}: a mark of a probegate study")
            self.add_marker(mark)
        for claim, plan in self.runner.plans.items():
            for check in plan.required_checks:
                yield CheckItem.from_parent(
                    self, name=f"test_{check}[{claim}]", claim=claim, check=check
                )
            if plan.expect == "fail":
                yield RefutationItem.from_parent(self, name=f"test_refuted[{claim}]", claim=claim)

    def teardown(self) -> None:
        self.runner.release_models()


class StudyItem(pytest.Item):
    def __init__(self, *, claim: str, **node: Any) -> None:
        super().__init__(**node)
        assert isinstance(self.parent, StudyCollector)
        self.study, self.claim = self.parent, claim
        self.runner = self.study.runner
        self.plan = self.runner.plans[claim]
        self.outcome: dict[str, Any] = {}

    def probegate_plan(self) -> dict[str, Any]:
        """What the gate must know before the run, in a form that can cross between processes."""
        file = self.runner.key
        marks, plans = self.runner.file.study.marks, self.study.declaration
        return {"study_file": file, "claim": self.claim, "plans": plans, "marks": marks}

    def stop_at_input_error(self, reason: str) -> None:
        """A study that cannot run says why once, and not again for each of its checks."""
        if (error := self.runner.error_for(self.claim)) is None:
            return
        if self.study.shown_error is error:
            pytest.skip("the study cannot run; its first check says why")
        self.study.shown_error = error
        pytest.fail(reason, pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class CheckItem(StudyItem):
    def __init__(self, *, check: str, **node: Any) -> None:
        super().__init__(**node)
        self.check = check

    def runtest(self) -> None:
        self.outcome = self.runner.outcome(self.claim, self.check)
        result = self.runner.result(self.claim, self.check)
        self.user_properties += [("verdict", str(result.verdict)), ("reason", result.reason)]
        self.user_properties += [(name, json.dumps(v)) for name, v in result.evidence.items()]
        # A refutation needs the deciding check to fail; test_refuted sees to that.
        is_tolerated = self.plan.expect == "fail" and result.verdict is not Verdict.INVALID
        if result.verdict is not Verdict.PASS and not is_tolerated:
            self.stop_at_input_error(result.reason)
            pytest.fail(explain_check(result), pytrace=False)


class RefutationItem(StudyItem):
    def runtest(self) -> None:
        claim = self.runner.judge(self.claim)
        if not claim.green:
            self.stop_at_input_error(claim.reason)
            pytest.fail(
                f'{claim.verdict.upper()}, but expect = "fail" is green only if '
                f"{claim.deciding_check} fails. "
                f"{claim.reason}",
                pytrace=False,
            )
