import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from probegate.probes.data.sample import Sample, by_first_appearance
from probegate.probes.statistics.intervals import Bootstrap
from probegate.probes.statistics.metrics import auroc, chance_spread
from probegate.probes.statistics.permutation import Relabelling, p_value
from probegate.probes.verdicts import CheckResult, ClaimPlan, build_report, judge_claim


def sample_of(labels, groups=None):
    rows = np.arange(len(labels))
    groups = rows if groups is None else by_first_appearance(np.asarray(groups))
    return Sample(rows, np.array([labels], dtype=np.float32), groups, ("0", "1"))


@given(st.lists(st.sampled_from([-2.5, -1e-30, -0.0, 0.0, 0.25, 7.0]), min_size=9, max_size=9))
def test_auroc_matches_scikit_learn_with_ties(scores):
    labels, folds = [0, 1, 1, 0, 0, 1, 0, 0, 1], np.zeros(9, int)
    sample, values = sample_of(labels), np.array([scores], dtype=np.float32)
    expected = pytest.approx(roc_auc_score(labels, scores))
    assert auroc(values, sample.targets, folds) == expected
    assert Bootstrap(sample, folds, 10, seed=0).draws(values)[0] == expected


def test_auroc_of_a_continuous_target_is_somers_d():
    rng = np.random.default_rng(0)
    target = rng.integers(6, size=40) / 2
    scores = (target + rng.normal(size=40)).round()
    expected = (1 + stats.somersd(target, scores).statistic) / 2
    assert auroc(scores[None], target[None], np.zeros(40, int)) == pytest.approx(expected)


def test_rows_of_different_folds_are_never_compared():
    labels, folds = np.array([[0, 1, 0, 1, 1]]), np.array([0, 0, 1, 1, -1])
    assert auroc(np.array([[0.0, 1, 10, 11, -5]]), labels, folds) == 1


def test_chance_spread_matches_simulation():
    rng, folds = np.random.default_rng(0), np.arange(60) % 3
    targets = (np.arange(60) < 18)[None].astype(np.float32)
    simulated = auroc(rng.normal(size=(4000, 1, 60)), targets, folds).std()
    assert chance_spread(targets, folds) == pytest.approx(simulated, rel=0.05)


def test_the_bootstrap_matches_scipy():
    rng, labels = np.random.default_rng(0), np.arange(150) % 3 == 0
    scores = rng.normal(size=150) + labels
    draws = Bootstrap(sample_of(labels), np.zeros(150, int), 10_000, seed=0).draws(scores[None])
    expected = stats.bootstrap(
        (scores[labels], scores[~labels]),
        lambda a, b, axis: stats.mannwhitneyu(a, b, axis=axis).statistic / 5000,
        method="percentile",
        random_state=0,
    ).confidence_interval
    assert np.quantile(draws[1:], [0.025, 0.975]) == pytest.approx(expected, abs=0.005)


def interval_of(labels, scores, groups=None):
    bootstrap = Bootstrap(sample_of(labels, groups), np.zeros(len(labels), int), 4000, seed=0)
    return bootstrap.interval(bootstrap.draws(np.array([scores], dtype=float)))


def test_copies_within_a_group_do_not_narrow_the_interval():
    labels = np.arange(40) % 2
    scores = np.random.default_rng(0).normal(size=40) + labels
    copied = interval_of(labels.repeat(5), scores.repeat(5), np.arange(40).repeat(5))
    assert copied.bounds == pytest.approx(interval_of(labels, scores).bounds)


def test_a_few_perfectly_separated_rows_give_a_wide_interval():
    labels = [0, 1] * 4
    assert interval_of(labels, labels).lower < 0.7
    bootstrap = Bootstrap(sample_of(labels), np.zeros(8, int), 1000, seed=0)
    assert bootstrap.difference(np.zeros(1001)).lower < -0.3


def test_pure_groups_trade_labels_whole_and_mixed_groups_shuffle_within():
    groups = np.arange(8).repeat(3)
    labels = np.array([0, 1, 0, 1, 0, 1, 0, 0]).repeat(3)
    labels[-1] = 1
    relabelling = Relabelling(sample_of(labels, groups), folds=groups // 4)
    drawn = relabelling.draw(300, np.random.default_rng(0)).reshape(300, 8, 3)
    assert (drawn[:, :7].min(axis=2) == drawn[:, :7].max(axis=2)).all()
    assert (drawn[:, 7].sum(axis=1) == 1).all()
    assert (drawn[:, :4, 0].sum(axis=1) == 2).all()
    assert len(np.unique(drawn[:, :4], axis=0)) == 6
    assert 1 / len(np.unique(drawn, axis=0)) == pytest.approx(relabelling.smallest_p())


def test_the_p_value_counts_ties_and_the_observation():
    assert p_value(0.7, np.array([0.5, 0.7, 0.9, 0.6])) == 3 / 5


def claim_with(verdicts, p=None, expect="pass"):
    names = ["a", "b"]
    fields = {"study": "s", "id": "c", "kind": "decodable", "statement": ""}
    plan = ClaimPlan(
        **fields, expect=expect, settings={}, required_checks=names, deciding_check="b"
    )
    evidence = {"p_value": p} if p else {}
    results = {
        name: CheckResult(name=name, verdict=verdict, reason="", evidence=evidence)
        for name, verdict in zip(names, verdicts, strict=False)
    }
    return judge_claim(plan, results)


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (["pass", "pass"], "pass"),
        (["pass"], "invalid"),
        (["inconclusive", "pass"], "inconclusive"),
        (["inconclusive", "fail"], "fail"),
        (["invalid", "fail"], "invalid"),
    ],
)
def test_a_claim_takes_its_worst_verdict(verdicts, expected):
    assert claim_with(verdicts).verdict == expected
    assert claim_with(verdicts).green == (expected == "pass")
    assert claim_with(verdicts, expect="fail").green == (expected == "fail")


def test_holm_adjustment():
    claims = [claim_with(["pass", "pass"], p) for p in (0.04, 0.01, 0.03, 0.5)]
    adjusted = [claim.p_holm for claim in build_report(claims, []).claims]
    assert adjusted == pytest.approx([0.09, 0.04, 0.09, 0.5])
