"""What a verdict must not depend on. The number of workers is covered in test_plugin.py."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probegate.probes.fitting import held_out
from probegate.probes.models import batching
from tests.studies import QUICK, array_study, check_of, first_claim, planted_arrays, planted_study

few = settings(max_examples=6)
seeds = st.integers(0, 1000)


def outcome(study):
    claim = first_claim(study, cache=study.parent / "cache")
    figures = [*check_of(claim, "bootstrap")["evidence"]["interval"], claim["p_value"]]
    return [check["verdict"] for check in claim["checks"]], figures


def outcome_on(rows, labels, **columns):
    with tempfile.TemporaryDirectory() as folder:
        return outcome(array_study(Path(folder), rows, labels, **columns))


def assert_same(first, second):
    assert first[0] == second[0]
    assert first[1] == pytest.approx(second[1], abs=0.011)


def borderline(seed):
    """Close to the floor, where a verdict is easiest to tip."""
    return planted_arrays(70, 6, shifts=(0, 1.4), seed=seed)


@few
@given(seeds)
def test_row_order(seed):
    (rows, labels), groups = borderline(seed), np.arange(70) // 2
    order = np.random.default_rng(seed).permutation(70)
    shuffled = outcome_on(rows[:, order], labels[order], group=groups[order])
    assert outcome_on(rows, labels, group=groups) == shuffled


@few
@given(seeds, st.permutations(["yes", "no"]) | st.permutations(["ant", "Zebra"]))
def test_class_names(seed, names):
    rows, labels = borderline(seed)
    assert_same(outcome_on(rows, labels), outcome_on(rows, np.array(names)[labels]))


@few
@given(seeds, st.lists(st.integers(-15, 15), min_size=6, max_size=6))
def test_the_scale_of_each_feature(seed, powers):
    rows, labels = borderline(seed)
    assert_same(outcome_on(rows, labels), outcome_on(rows * 10.0 ** np.array(powers), labels))


@settings(max_examples=3)
@given(seeds, st.integers(1, 200))
def test_batch_size(seed, tokens):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        claims = {"c": {"kind": "inert", "prompts": 8} | QUICK}
        studies = [planted_study(Path(name) / copy, "lever", claims, seed, 60) for copy in "ab"]
        together = outcome(studies[0])
        patch.setattr(batching, "_token_limits", lambda *args: (tokens, 5 * tokens))
        patch.setitem(held_out.BATCH_ELEMENTS, "cpu", 1)
        assert_same(outcome(studies[1]), together)
