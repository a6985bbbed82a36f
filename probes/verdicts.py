"""Verdicts, the gate, and the records that make up a report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, cast

from pydantic import BaseModel, ConfigDict, Field

from probegate.probes.records import Chart, Provenance, Significance


class Verdict(StrEnum):
    """From best to worst: a claim takes the worst verdict among its checks."""

    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    FAIL = "fail"
    INVALID = "invalid"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, exactly as in report.json."""
        return self.model_dump(mode="json", by_alias=True)


@dataclass(frozen=True)
class Finding:
    """What a check returns. `advice` says what to do next; it is shown unless the check passes."""

    verdict: Verdict | Literal["pass", "fail", "inconclusive", "invalid"]
    reason: str
    evidence: Mapping[str, Any] = field(default_factory=dict)
    advice: str = ""
    chart: Chart | Sequence[Chart] | None = None


def shortened(text: str, length: int = 80) -> str:
    """For users' or a model's text that a report quotes."""
    return text if len(text) <= length else text[: length - 1] + "…"


class CheckResult(Record):
    name: str
    verdict: Verdict
    reason: str
    rule: str = ""
    advice: str = ""
    evidence: dict[str, Any] = {}


class Registration(Record):
    locked: str  # when, in ISO 8601
    changes: list[str]


class ClaimPlan(Record):
    """A claim as declared, with the checks that must all pass for it to stand."""

    study: str
    id: str
    variant: str | None = None
    kind: str
    statement: str  # the author's wording, which no check reads
    tested: str = ""  # a sentence made from the settings
    expect: Literal["pass", "fail"]
    settings: dict[str, Any]
    required_checks: list[str]
    deciding_check: str
    audits: list[str] = []  # the checks that must pass even for a refutation
    registration: Registration | None = None

    @property
    def key(self) -> str:
        """Unique within its study."""
        return self.id if self.variant is None else f"{self.id}/{self.variant}"


class ClaimResult(ClaimPlan):
    verdict: Verdict
    reason: str
    green: bool
    p_value: float | None = None
    p_holm: float | None = None
    checks: list[CheckResult]


class Report(Record):
    model_config = ConfigDict(frozen=True, populate_by_name=True)

    schema_version: Literal[1] = Field(default=1, alias="schema")
    green: bool
    claims: list[ClaimResult]
    provenance: list[Provenance]
    deselected: list[str] = []  # studies that were found, and that the run left out


def judge_claim(plan: ClaimPlan, results: Mapping[str, CheckResult]) -> ClaimResult:
    """The claim's verdict. A required check with no result counts as `invalid`."""
    checks = [
        results.get(name)
        or CheckResult(name=name, verdict=Verdict.INVALID, reason=f"{name} did not run.")
        for name in plan.required_checks
    ]
    severity = list(Verdict).index
    # Among equals, the reason comes from a check that ran: the deciding one, or else the first.
    worst = max(
        checks,
        key=lambda check: (
            severity(check.verdict),
            check.name in results,
            check.name == plan.deciding_check and check.verdict is not Verdict.INVALID,
        ),
    )
    reason, green = worst.reason, worst.verdict == plan.expect
    if green and plan.expect == "fail" and (objection := _against_refuting(plan, checks)):
        reason, green = objection, False
    tests = [cast(Significance, check.evidence) for check in checks]
    p_values = [test["p_value"] for test in tests if "p_value" in test]
    return ClaimResult(
        **plan.model_dump(include=set(ClaimPlan.model_fields)),
        verdict=worst.verdict,
        reason=reason,
        green=green,
        p_value=max(p_values, default=None),
        checks=checks,
    )


def _against_refuting(plan: ClaimPlan, checks: Sequence[CheckResult]) -> str:
    """Why a failed check does not refute the claim, if it does not."""
    for check in checks:
        if check.name == plan.deciding_check and check.verdict is not Verdict.FAIL:
            return f"Only {check.name} can refute this claim, and it did not fail. {check.reason}"
        if check.name in plan.audits and check.verdict is not Verdict.PASS:
            return f"A refutation needs {check.name} to pass. {check.reason}"
    return ""


def build_report(
    claims: Sequence[ClaimResult], provenance: list[Provenance], deselected: Sequence[str] = ()
) -> Report:
    adjusted = [claim.model_copy(update={"p_holm": _holm(claim, claims)}) for claim in claims]
    green = bool(claims) and all(claim.green for claim in claims)
    return Report(green=green, claims=adjusted, provenance=provenance, deselected=list(deselected))


def _holm(claim: ClaimResult, claims: Sequence[ClaimResult]) -> float | None:
    """Holm's step-down adjustment among the claims of the same study."""
    if claim.p_value is None:
        return None
    family = sorted(
        other.p_value
        for other in claims
        if other.study == claim.study and other.p_value is not None
    )
    steps = [(len(family) - rank) * p for rank, p in enumerate(family) if p <= claim.p_value]
    return min(1.0, max(steps))
