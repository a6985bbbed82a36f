"""`pytest -m calibration -n auto` measures each rule's error rates, and prints their table."""

import re
from dataclasses import replace

import pytest

from tests.calibration.array_scenarios import SCENARIOS, Scenario
from tests.calibration.comparison_scenarios import COMPARISON_SCENARIOS
from tests.calibration.harness import rates, run_once
from tests.calibration.lever_scenarios import LEVER_SCENARIOS, LeverScenario
from tests.calibration.model_scenarios import MODEL_SCENARIOS
from tests.calibration.sceptic_scenarios import SCEPTIC_SCENARIOS, ScepticScenario
from tests.calibration.site_scenarios import SITE_SCENARIOS, SiteScenario

MOST_FALSE_PASSES = {"none": 0.01, "boundary": 0.05}
MOST_WRONG_REFUTATIONS = 0.05


def cases(runs_on_arrays, runs_on_models, runs_of_sceptic):
    plan = [(s, runs_on_arrays) for s in SCENARIOS]
    plan += [(s, runs_on_models) for s in MODEL_SCENARIOS + LEVER_SCENARIOS]
    # Pairs give few distinct scores, so their rates lie near the limit and take more runs to tell.
    plan += [
        (s, runs_on_arrays if s.name == "divergence" else runs_on_models) for s in SITE_SCENARIOS
    ]
    plan += [(s, runs_of_sceptic) for s in SCEPTIC_SCENARIOS + COMPARISON_SCENARIOS]
    real = [pytest.mark.download, pytest.mark.xdist_group("real activations")]
    return [
        pytest.param(s, runs, id=s.id, marks=real if getattr(s, "needs_model", False) else [])
        for s, runs in plan
    ]


@pytest.mark.calibration
@pytest.mark.parametrize(("scenario", "runs"), cases(1000, 100, 100))
def test_error_rates(scenario, runs, record_property):
    has_source_rule = not isinstance(scenario, ScepticScenario | SiteScenario | LeverScenario)
    found = rates(scenario, runs, has_source_rule)
    cells = [f"`{scenario.kind}`", scenario.truth, scenario.name, f"{scenario.n:,}", f"{runs:,}"]
    cells += [f"{found['pass']:.1%}", f"{found['fail']:.1%}"]
    record_property("table_row", " | ".join([*cells, f"{found['source']:.1%}" * has_source_rule]))
    assert scenario.least_power <= found["pass"] <= MOST_FALSE_PASSES.get(scenario.truth, 1)
    assert scenario.truth == "none" or found["fail"] <= MOST_WRONG_REFUTATIONS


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


def quick_cases():
    """Only many runs say anything of a boundary, and real activations take long to set up."""
    few = [case for case in cases(4, 1, 2) if case.values[0].truth != "boundary"]
    many = [case for case in cases(8, 0, 0) if case.values[0].truth == "boundary"]
    return [case for case in few + many if case.values[1] and not case.marks]


@pytest.mark.parametrize(("scenario", "runs"), quick_cases())
def test_a_quick_slice(scenario, runs):
    """Too few runs to measure a rate, but enough to notice a rule that has broken outright."""
    found = rates(scenario, runs)
    by_chance = 1 / 8 if scenario.truth == "boundary" else 0
    assert scenario.truth == "none" or found["fail"] <= by_chance
    if scenario.truth == "clear":
        assert found["pass"] > 0
    elif scenario.truth != "hidden":
        assert found["pass"] <= by_chance
