"""Gathers the checks' results into claims, writes the report, and decides the exit status.

Results ride on pytest's test reports as JSON, so they reach this process from xdist's workers.
"""

import json
import os
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import pytest

if TYPE_CHECKING:
    from probegate.probes.verdicts import ClaimResult, Report


class Gate:
    NAME = "probegate-gate"

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        folder = Path(config.getoption("probe_report")).expanduser()
        self.folder = config.invocation_params.dir / folder
        self.is_worker = hasattr(config, "workerinput")
        self.terminal: TextIO | None = None
        with suppress(OSError):  # output capture is off just now, so this is the real terminal
            self.terminal = os.fdopen(os.dup(2), "w", errors="replace")
            config.add_cleanup(self.terminal.close)
        self.selected: dict[str, dict[str, Any]] = {}  # by test id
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
        from probegate.reports.files import remove_reports

        if not self.config.option.collectonly:
            try:
                remove_reports(self.folder)
            except OSError as error:
                raise pytest.UsageError(f"--probe-report {self.folder}: {error.strerror}") from None

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            if hasattr(item, "probegate_plan"):
                self.selected[item.nodeid] = item.probegate_plan()
        if self.selected:
            self.remove_old_report()
        if self.is_worker:
            self.config.workeroutput["probegate"] = json.dumps(self.selected)  # type: ignore[attr-defined]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.selected |= json.loads(getattr(node, "workeroutput", {}).get("probegate", "{}"))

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
        if self.is_worker or not self.selected or option.collectonly or option.setuponly:
            return
        from probegate.assembly import Assembly

        plans = {test["study_file"]: test["plans"] for test in self.selected.values()}
        assembly = Assembly(self.folder, plans)
        assembly.add(self.outcomes)
        self.report = assembly.report()
        claim_of = {
            name: (test["study_file"], test["claim"]) for name, test in self.selected.items()
        }
        judged = {key: assembly.claim(*key) for key in dict.fromkeys(claim_of.values())}
        self.red_claims = [claim for claim in judged.values() if not claim.green]
        if self.red_claims and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        # A claim needs all its checks in one run, so --lf must repeat them all.
        if self.red_claims and (cache := getattr(self.config, "cache", None)):
            again = {test: True for test, key in claim_of.items() if not judged[key].green}
            cache.set("cache/lastfailed", cache.get("cache/lastfailed", {}) | again)
        try:
            assembly.write(self.report)
        except OSError as error:
            message = f"cannot write the report to {self.folder}: {error.strerror}"
            pytest.exit(message, pytest.ExitCode.USAGE_ERROR)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.report is None:
            return
        from probegate.reports.terminal import render_summary

        terminalreporter.section("probegate")
        terminalreporter.write(render_summary(self.report, colour=terminalreporter.hasmarkup))
        terminalreporter.write_line(f"report: {self.folder / 'report.html'}")
        if self.red_claims:
            names = ", ".join(claim.id for claim in self.red_claims)
            message = f"The gate is red: {names}. A claim needs all its checks to run and pass."
            terminalreporter.write_line(message, red=True, bold=True)
