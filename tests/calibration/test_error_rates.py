"""`pytest -m calibration -n auto` measures each rule's error rates, and prints their table."""

import re
from dataclasses import replace

import pytest

from tests.calibration.array_scenarios import SCENARIOS, Scenario
from tests.calibration.harness import rates, run_once
from tests.calibration.model_scenarios import MODEL_SCENARIOS

MOST_FALSE_PASSES = {"none": 0.01, "boundary": 0.05}
MOST_FALSE_FAILS = 0.05
FULL = [(s, 1000) for s in SCENARIOS] + [(s, 100) for s in MODEL_SCENARIOS]


@pytest.mark.calibration
@pytest.mark.parametrize(("scenario", "runs"), FULL, ids=[s.id for s, _ in FULL])
def test_error_rates(scenario, runs, record_property):
    found = rates(scenario, runs)
    cells = [f"`{scenario.kind}`", scenario.truth, scenario.name, f"{scenario.n:,}", f"{runs:,}"]
    record_property("table_row", " | ".join(cells + [f"{rate:.1%}" for rate in found.values()]))
    if scenario.truth == "clear":
        assert found["pass"] >= scenario.least_power
        assert found["fail"] <= MOST_FALSE_FAILS
    else:
        assert found["pass"] <= MOST_FALSE_PASSES[scenario.truth]


@pytest.mark.calibration
@pytest.mark.parametrize(("auroc", "n"), [(0.85, 60), (0.8, 100), (0.6, 60)])
def test_following_the_advice_usually_settles_the_claim(auroc, n, record_property):
    scenario, settled, unbounded = Scenario("decodable", "clear", "", n, (auroc,)), [], 0
    for seed in range(200):
        first, _, _ = run_once(scenario, seed, only_deciding=True)
        if first.verdict != "inconclusive":
            continue
        if extra := re.match(r"About (\d+) more", first.advice):
            larger = replace(scenario, n=n + 2 * int(extra[1]))
            settled.append(run_once(larger, seed, only_deciding=True)[0].verdict != "inconclusive")
        else:
            unbounded += 1
    share = sum(settled) / len(settled)
    row = f"advice | {auroc} | {n} | {len(settled)} followed | {unbounded} unbounded | {share:.0%}"
    record_property("table_row", row)
    assert share >= 0.6


@pytest.mark.parametrize("scenario", [s for s, _ in FULL], ids=[s.id for s, _ in FULL])
def test_a_quick_slice(scenario):
    """Too few runs to measure a rate, but enough to notice a rule that has broken outright."""
    is_array = scenario in SCENARIOS
    found = rates(scenario, 8 if is_array else 1)
    if scenario.truth == "clear":
        assert found["fail"] == 0
        assert found["pass"] > 0
    else:
        assert found["pass"] <= (1 / 8 if scenario.truth == "boundary" else 0)
