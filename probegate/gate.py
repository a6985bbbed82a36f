"""Gathers the checks' results into claims, writes the report, and decides the exit status.

Results ride on pytest's test reports as JSON, so they reach this process from xdist's workers.
"""

import json
import os
import re
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import pytest

from probegate.selection import mistyped_mark

if TYPE_CHECKING:
    from probegate.probes.verdicts import ClaimResult, Report

STUDY_SUFFIX = ".study.toml"


class Gate:
    NAME = "probegate-gate"

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        folder = Path(config.getoption("probe_report")).expanduser()
        self.folder = config.invocation_params.dir / folder
        cache = config.getoption("probe_cache")
        self.cache = config.invocation_params.dir / Path(cache).expanduser() if cache else None
        self.is_worker = hasattr(config, "workerinput")
        self.terminal: TextIO | None = None
        with suppress(OSError):  # output capture is off just now, so this is the real terminal
            self.terminal = os.fdopen(os.dup(2), "w", errors="replace")
            config.add_cleanup(self.terminal.close)
        self.selected: dict[str, dict[str, Any]] = {}  # by test id
        self.deselected: dict[str, list[str]] = {}  # marks, by study file
        self.unusable: dict[str, str] = {}  # why, by study file
        self.declared_marks: set[str] = set()
        self.outcomes: list[dict[str, Any]] = []
        self.report: Report | None = None
        self.red_claims: list[ClaimResult] = []

    @classmethod
    def of(cls, config: pytest.Config) -> "Gate":
        gate = config.pluginmanager.get_plugin(cls.NAME)
        assert isinstance(gate, cls)
        return gate

    def remove_old_report(self) -> None:
        """Before anything runs, so that not even a killed run leaves an old green behind."""
        from probegate.probes.errors import StudyError
        from probegate.reports.files import remove_reports

        if not self.config.option.collectonly:
            try:
                remove_reports(self.folder)
            except (OSError, StudyError) as error:
                self.selected.clear()
                self.unusable.clear()
                cause = getattr(error, "strerror", error)
                raise pytest.UsageError(f"--probe-report {self.folder}: {cause}") from None

    def pytest_sessionstart(self) -> None:
        """Before the studies add their own marks."""
        lines = self.config.getini("markers")
        self.declared_marks = {re.split(r"[:(]", line)[0].strip() for line in lines}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """A study that fails to load, or whose folder does, must not drop out of the report."""
        if report.failed:
            path = self.config.rootpath / report.nodeid
            files = [path] if path.name.endswith(STUDY_SUFFIX) else path.rglob(f"*{STUDY_SUFFIX}")
            lines = report.longreprtext.splitlines()
            errors = [line[1:].strip() for line in lines if line.startswith("E ")]
            self.unusable |= dict.fromkeys(map(str, files), " ".join(errors or lines))

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        for plan in (item.probegate_plan() for item in items if hasattr(item, "probegate_plan")):
            self.deselected[plan["study_file"]] = plan["marks"]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            if hasattr(item, "probegate_plan"):
                self.selected[item.nodeid] = item.probegate_plan()
        running = {test["study_file"] for test in self.selected.values()}
        for file in self.deselected.keys() - running:
            marks, expression = self.deselected[file], self.config.option.markexpr
            if problem := mistyped_mark(expression, marks, self.declared_marks):
                self.unusable[file] = problem
        if self.is_worker:
            found = [self.selected, self.deselected, self.unusable]
            self.config.workeroutput["probegate"] = json.dumps(found)  # type: ignore[attr-defined]
        if self.selected or self.unusable:
            self.remove_old_report()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        found = json.loads(getattr(node, "workeroutput", {}).get("probegate", "[{}, {}, {}]"))
        self.selected |= found[0]
        self.deselected |= found[1]
        self.unusable |= found[2]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if item.nodeid in self.selected and report.when == "call":
            message = [self.selected[item.nodeid], getattr(item, "outcome", {})]
            report.__dict__["probegate"] = json.dumps(message)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if message := getattr(report, "probegate", None):
            self.selected[report.nodeid], outcome = json.loads(message)
            if outcome:
                self.outcomes.append(outcome | {"worker": getattr(report, "worker_id", None)})

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        option = self.config.option
        if self.is_worker or option.collectonly or option.setuponly:
            return
        if not (self.selected or self.unusable):
            return
        from probegate.assembly import WHOLE_STUDY, Assembly
        from probegate.probes.errors import StudyError

        plans = {test["study_file"]: test["plans"] for test in self.selected.values()}
        unusable = {file: why for file, why in self.unusable.items() if file not in plans}
        assembly = Assembly(self.folder, plans, unusable, self.deselected)
        assembly.add(self.outcomes)
        self.report = assembly.report()
        claim_of = {
            name: (test["study_file"], test["claim"]) for name, test in self.selected.items()
        }
        keys = [*dict.fromkeys(claim_of.values()), *((file, WHOLE_STUDY) for file in unusable)]
        judged = {key: assembly.claim(*key) for key in keys}
        self.red_claims = [claim for claim in judged.values() if not claim.green]
        is_quiet = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if self.red_claims and is_quiet:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        # A claim needs all its checks in one run, so --lf must repeat them all.
        if self.red_claims and (cache := getattr(self.config, "cache", None)):
            again = {test: True for test, key in claim_of.items() if not judged[key].green}
            cache.set("cache/lastfailed", cache.get("cache/lastfailed", {}) | again)
        try:
            assembly.write(self.report, self.cache)
        except (OSError, StudyError) as error:
            cause = getattr(error, "strerror", error)
            message = f"cannot write the report to {self.folder}: {cause}"
            pytest.exit(message, pytest.ExitCode.USAGE_ERROR)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.report is None:
            return
        from probegate.reports.terminal import render_summary
        from probegate.reports.wording import printable

        terminalreporter.section("probegate")
        terminalreporter.write(render_summary(self.report, colour=terminalreporter.hasmarkup))
        terminalreporter.write_line(f"report: {self.folder / 'report.html'}")
        if self.red_claims:
            names = printable(", ".join(f"{claim.study}/{claim.key}" for claim in self.red_claims))
            message = f"The gate is red: {names}. A claim needs all its checks to run and pass."
            terminalreporter.write_line(message, red=True, bold=True)
