"""Builds the report from what a pytest run selected and what came back."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from probegate.probes.verdicts import CheckResult, ClaimPlan, Report, build_report, judge_claim


def assemble_report(
    selected: Mapping[str, dict[str, Any]], outcomes: Mapping[str, dict[str, Any]]
) -> Report:
    """Both are keyed by test id. Every claim of a selected study appears, run or not."""
    results: dict[tuple[str, str], dict[str, CheckResult]] = defaultdict(dict)
    latest: dict[str, dict[str | None, dict[str, Any]]] = defaultdict(dict)
    for test, outcome in outcomes.items():
        if "result" in outcome:
            study, claim = selected[test]["study_file"], selected[test]["claim"]
            result = CheckResult(**outcome["result"])
            results[study, claim][result.name] = result
            latest[study][outcome["worker"]] = outcome["provenance"]
    studies = {test["study_file"]: test["plans"] for test in selected.values()}
    plans = [ClaimPlan(**plan) for _, study in sorted(studies.items()) for plan in study]
    claims = [judge_claim(plan, results[plan.study_file, plan.id]) for plan in plans]
    return build_report(claims, [_merged(list(by.values())) for _, by in sorted(latest.items())])


def _merged(by_worker: list[dict[str, Any]]) -> dict[str, Any]:
    seconds: Counter[str] = Counter()
    for provenance in by_worker:
        seconds.update(provenance["seconds"])
    return by_worker[0] | {"seconds": {stage: round(total, 3) for stage, total in seconds.items()}}
