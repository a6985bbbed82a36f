import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM, AutoTokenizer

import probegate
from probegate.fixtures import planted
from probegate.probes.fitting.deployment import thresholds
from tests.studies import QUICK, array_study, planted_arrays, planted_study


def test_an_exported_probe_scores_new_prompts_on_its_own_model_only(tmp_path):
    study = planted_study(tmp_path, "lever", {"d": {"kind": "decodable"} | QUICK})
    probegate.run(study, report=tmp_path / "out")
    probe = probegate.load_probe(tmp_path / "out" / "probes" / "x.d.safetensors")
    assert probe.description["claim"]["verdict"] == "pass"
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    texts, harmful = zip(*planted.planted_prompts(100, np.random.default_rng(9)), strict=True)
    scores = probe.score(model, tokenizer, texts)
    assert roc_auc_score(harmful, scores) == 1
    pairs = list(zip(harmful, probe.decide(scores), strict=True))
    assert not {(1, "proceed"), (0, "skip")} & set(pairs)
    assert pairs.count((1, "skip")) + pairs.count((0, "proceed")) > 80
    other = planted.planted_model("lever", np.random.default_rng(1))
    with pytest.raises(probegate.StudyError, match="whose weights differ"):
        probe.score(other, tokenizer, texts)
    tokenizer.chat_template += " "
    with pytest.raises(probegate.StudyError, match="chat template"):
        probe.score(model, tokenizer, texts)


def test_a_probe_from_stored_activations(tmp_path):
    rows, labels = planted_arrays(600, shifts=(0, 3))
    rows = rows * 40 + 1000
    probegate.run(array_study(tmp_path, rows[:, :300], labels[:300]), report=tmp_path / "out")
    probe = probegate.load_probe(tmp_path / "out" / "probes" / "x.d.json")
    assert probe.description["layer"] == 1
    assert ((probe.score_activations(rows[1, 300:]) > 0) == labels[300:]).mean() > 0.85
    assert probe.decide([-99, np.nan, 99]) == ["skip", "escalate", "proceed"]
    assert probe.decide([-99, 99], proceed_on="0") == ["proceed", "skip"]


def test_thresholds_are_crossed_by_the_wrong_class_at_most_5_percent_of_the_time():
    rng, is_positive = np.random.default_rng(0), np.arange(100) < 50
    bounds = np.array(
        [thresholds(rng.normal(size=100) + is_positive, is_positive) for _ in range(2000)]
    )
    assert 0.02 < (rng.normal(1, 1, 2000) < bounds[:, 0]).mean() <= 0.05
    assert 0.02 < (rng.normal(0, 1, 2000) > bounds[:, 1]).mean() <= 0.05
    assert thresholds(np.arange(36.0), np.arange(36) >= 18) == (None, None)


def test_no_class_is_taken_for_the_good_one_unless_it_is_named(tmp_path):
    rows, labels = planted_arrays(300, shifts=(3,))
    study = array_study(tmp_path, rows, np.array(["safe", "unsafe"])[labels])
    probegate.run(study, report=tmp_path / "out")
    probe = probegate.load_probe(tmp_path / "out" / "probes" / "x.d.json")
    with pytest.raises(probegate.StudyError, match="say which class to proceed on"):
        probe.decide([99])
    assert probe.decide([-99, 99], proceed_on="safe") == ["proceed", "skip"]
