"""Runs the real checks on a scenario many times, beside the write-ups' own rules."""

import tempfile
from collections import Counter
from pathlib import Path

from probegate.checks.registry import load_study
from probegate.fixtures.study import Options
from probegate.runner import StudyRunner


def run_once(scenario, seed, only_deciding=False, with_source_rule=False):
    """The deciding check's result, and whether the claim and the write-up's rule pass."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        runner = StudyRunner(load_study(scenario.write(folder, seed)), Options(folder / "cache"))
        deciding = runner.result("c", runner.plans["c"].deciding_check)
        assert deciding.verdict != "invalid", (seed, deciding)
        if only_deciding:
            return deciding, None, None
        # Once one check has not passed, the others cannot make the claim pass.
        passes = deciding.verdict == "pass" and all(
            runner.result("c", check).verdict == "pass" for check in runner.checks["c"]
        )
        return deciding, passes, with_source_rule and _source_rule(runner, deciding.evidence)


def _source_rule(runner, evidence):
    fixtures = runner.scopes["c"]
    claim = fixtures["claim"]
    match claim.kind:
        case "steers":  # a raw Δrel as large as the margin
            return max(abs(row["delta_rel"]) for row in evidence["sweep"]) > claim.margin
        case "causal":  # the text changed
            return any(row["text_changed"] for row in evidence["conditions"])
        case "inert":  # it did not
            return not any(r["text_changed"] for r in evidence["sweep"] if r["direction"] == "full")
        case "saturates":  # 95% of peak accuracy
            found = runner.result("c", "layer_sweep").evidence["source_saturation_layer"]
            return found <= claim.by_layer
    size, auroc = min(claim.k, fixtures["activation_source"].width // 2), fixtures["setup"].auroc
    scores = fixtures["capacity"]([size])
    return auroc(scores.top).mean() - auroc(scores.random).mean() >= 0.1


def rates(scenario, runs, with_source_rule=False):
    counts = Counter()
    for seed in range(runs):
        deciding, passes, by_source = run_once(scenario, seed, with_source_rule=with_source_rule)
        counts.update(
            {"pass": passes, "fail": deciding.verdict == "fail", "source": bool(by_source)}
        )
    return {name: counts[name] / runs for name in ("pass", "fail", "source")}
