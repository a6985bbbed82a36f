"""Verdicts on planted truth, and each check turned red by a planted fault."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probegate.probes.data import splits
from probegate.probes.fitting import sweep
from probegate.probes.fitting.held_out import held_out_scores
from probegate.probes.models import capture
from probegate.probes.models.forward import Batch
from tests.studies import (
    QUICK,
    array_study,
    check_of,
    first_claim,
    fixtures_of,
    model_study,
    planted_arrays,
)


def claim_on(folder, arrays, kind="decodable", columns=None, **keys):
    claims = {"c": {"kind": kind} | QUICK | keys}
    return first_claim(array_study(folder, *arrays, claims, **(columns or {})))


@pytest.mark.parametrize("probe", ["logistic", "l1", "top_k"])
def test_clear_signal_passes(probe, tmp_path, device):
    claims = {"c": {"kind": "decodable", "probe": probe} | QUICK}
    claim = first_claim(
        array_study(tmp_path, *planted_arrays(coordinates=3), claims), device=device
    )
    assert claim["verdict"] == "pass"
    assert check_of(claim, "random_features")["evidence"]["signal"] == "concentrated"


def test_signal_spread_over_all_coordinates_passes_as_distributed(tmp_path):
    claim = claim_on(tmp_path, planted_arrays(160, 300, shifts=(4,)))
    assert claim["verdict"] == "pass"
    assert check_of(claim, "random_features")["evidence"]["signal"] == "distributed"


def test_the_same_signal_in_a_small_sample_is_inconclusive(tmp_path):
    claim = claim_on(tmp_path, planted_arrays(40, 300, shifts=(9,)))
    assert check_of(claim, "bootstrap")["verdict"] == "pass"
    assert claim["verdict"] == "inconclusive"
    assert "Add at least 10" in check_of(claim, "random_features")["advice"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("n", "positives"), [(17, 8), (42, 7)])
def test_noise_at_small_n_does_not_pass(n, positives, seed, tmp_path):
    claim = claim_on(tmp_path, planted_arrays(n, 512, (0, 0, 0), positives, seed=seed))
    assert claim["verdict"] in ("inconclusive", "fail")


def test_noise_at_large_n_fails(tmp_path):
    claim = claim_on(tmp_path, planted_arrays(1600, 8, shifts=(0, 0)))
    assert check_of(claim, "split_leakage")["evidence"]["scheme"] == "70/15/15 holdout"
    verdicts = [
        check_of(claim, name)["verdict"] for name in ("layer_sweep", "bootstrap", "permutation")
    ]
    assert verdicts == ["fail", "fail", "inconclusive"]


@pytest.mark.parametrize(("declared", "noise"), [(True, 1.0), (False, 0.3)])
def test_meaningless_labels_on_grouped_rows_do_not_pass(declared, noise, tmp_path):
    centres, labels = planted_arrays(60, 200, shifts=(0, 0))
    rows = centres.repeat(4, axis=1) + np.random.default_rng(1).normal(0, noise, (2, 240, 200))
    columns = {"group": np.arange(60).repeat(4)} if declared else {}
    claim = claim_on(tmp_path, (rows, labels.repeat(4)), columns=columns)
    assert check_of(claim, "split_leakage")["evidence"]["groups"] == 60
    assert claim["verdict"] in ("inconclusive", "fail")


@pytest.mark.parametrize("n_groups", [2, 6])
def test_too_few_groups_are_inconclusive_however_clear_the_signal(n_groups, tmp_path):
    rows, labels = planted_arrays()
    groups = labels + 2 * (np.arange(120) % (n_groups // 2))
    claim = claim_on(tmp_path, (rows, labels), columns={"group": groups})
    assert check_of(claim, "permutation")["verdict"] == claim["verdict"] == "inconclusive"


def test_the_layer_curve_equals_scikit_learns_on_the_same_folds(tmp_path):
    rows, labels = planted_arrays(100, 30, shifts=(0, 1, 2))
    rows[0] = rows[0, 0]
    study = array_study(tmp_path, rows, labels, {"c": {"kind": "decodable", "C": 1} | QUICK})
    sample = fixtures_of(study)["sample"]
    folds, y = sample.split("auto", 0).folds, labels[sample.rows]
    judge = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", tol=1e-8))
    expected = [
        np.mean(
            [
                roc_auc_score(y[test], judge.fit(x[~test], y[~test]).decision_function(x[test]))
                for test in (folds == fold for fold in range(5))
            ]
        )
        for x in rows[1:, sample.rows]
    ]
    claim = first_claim(study)
    assert check_of(claim, "layer_sweep")["evidence"]["auroc"] == [
        0.5,
        *(pytest.approx(e, abs=0.005) for e in expected),
    ]
    assert check_of(claim, "capture_audit")["evidence"]["constant_layers"] == [0]


def test_choosing_among_many_noise_layers_does_not_inflate_the_result(tmp_path):
    evidence = [
        check_of(claim_on(tmp_path, planted_arrays(60, 4, [0] * 40, seed=seed)), "layer_sweep")[
            "evidence"
        ]
        for seed in range(4)
    ]
    assert np.mean([max(found["auroc"]) for found in evidence]) > 0.65
    assert np.mean([found["selected_auroc"] for found in evidence]) < 0.58


@pytest.mark.parametrize(
    ("keys", "verdict"),
    [
        ({"by_layer": 0}, "fail"),
        ({"by_layer": 1, "layers": [0, 1]}, "fail"),
        ({"by_depth": 0.5}, "pass"),
    ],
)
def test_saturation(keys, verdict, tmp_path):
    arrays = planted_arrays(400, 8, shifts=(0, 1, 5, 5, 5))
    assert claim_on(tmp_path, arrays, "saturates", **keys)["verdict"] == verdict


def test_a_flat_curve_at_chance_does_not_saturate(tmp_path):
    arrays = planted_arrays(400, 8, shifts=(0, 0))
    assert claim_on(tmp_path, arrays, "saturates", by_layer=0)["verdict"] != "pass"


def test_values_that_are_not_finite_are_invalid(tmp_path):
    rows, labels = planted_arrays()
    rows[1, 5, 2] = np.inf
    claim = claim_on(tmp_path, (rows, labels))
    assert claim["verdict"] == "invalid"
    assert "layer 1 holds NaN or infinity in 1 rows" in claim["reason"]


def test_splitting_rows_without_their_groups_is_invalid(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "assign_folds", lambda strata, *rest: np.arange(len(strata)) % 5)
    claim = claim_on(tmp_path, planted_arrays(), columns={"group": np.arange(120) // 2})
    assert check_of(claim, "split_leakage")["verdict"] == claim["verdict"] == "invalid"


def test_selecting_features_on_all_rows_turns_both_controls_invalid(tmp_path, monkeypatch):
    def leaky(views, targets, *rest):
        columns = targets.reshape(-1, targets.shape[-1])
        for view in map(np.asarray, views):
            best = [np.argsort(-np.abs((y - y.mean()) @ view))[:10] for y in columns]
            scores = [
                next(held_out_scores([view[:, kept]], y, *rest))
                for kept, y in zip(best, columns, strict=True)
            ]
            yield np.stack(scores, axis=2).reshape(*scores[0].shape[:2], *targets.shape)

    monkeypatch.setattr(sweep, "held_out_scores", leaky)
    claim = claim_on(tmp_path, planted_arrays(60, 2000, shifts=(0,)), C=1)
    assert check_of(claim, "bootstrap")["verdict"] == "pass"  # what the leak would have let by
    assert check_of(claim, "shuffled_labels")["verdict"] == "invalid"
    assert check_of(claim, "random_vectors")["verdict"] == "invalid"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_study_passes_with_layer_0_at_exactly_chance(dtype, tiny_llama, tmp_path, device):
    claim = first_claim(model_study(tmp_path, tiny_llama, dtype=dtype), device=device)
    assert claim["verdict"] == "pass"
    assert check_of(claim, "layer_sweep")["evidence"]["auroc"][0] == 0.5
    assert check_of(claim, "layer_sweep")["evidence"]["surface_baselines"]["words"] > 0.99
    assert check_of(claim, "capture_audit")["evidence"]["tokens_read"] == {"<|assistant|>": 64}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_write_ups_padding_bug_is_invalid(dtype, tiny_llama, tmp_path, monkeypatch):
    feed, lengths = Batch.feed, []

    def remembering(self, tokens, logits=0):
        lengths[:] = map(len, tokens)
        return feed(self, tokens, logits)

    def at_mask_sum_minus_one(hidden, prompts):
        return hidden[torch.arange(len(hidden)), torch.tensor(lengths) - 1].float()

    monkeypatch.setattr(Batch, "feed", remembering)
    monkeypatch.setattr(capture, "read_site", at_mask_sum_minus_one)
    claim = first_claim(model_study(tmp_path, tiny_llama, dtype=dtype))
    assert check_of(claim, "capture_audit")["verdict"] == claim["verdict"] == "invalid"
    assert check_of(claim, "embedding_floor")["verdict"] == "invalid"
