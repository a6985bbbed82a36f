import pytest

import probegate
from probegate.fixtures import subject
from probegate.probes.models import loading
from tests.studies import check_of, first_claim, model_study
from tests.tiny_models import save_tiny_model

LABELS = {"behaviour": "mine:label", "max_new_tokens": 4}
LABELLER = "def label(text):\n    return {}\n"


def curve(claim):
    return check_of(claim, "layer_sweep")["evidence"]["auroc"]


@pytest.fixture
def captured(monkeypatch):
    """How many prompts each capture was asked for."""
    counts, capture = [], subject.capture
    monkeypatch.setattr(
        subject, "capture", lambda a, rows: counts.append(len(rows)) or capture(a, rows)
    )
    return counts


def test_labelling_captures_on_the_way_and_a_second_run_loads_no_model(
    tiny_llama, tmp_path, monkeypatch, captured
):
    (tmp_path / "mine.py").write_text(LABELLER.format("sum(map(ord, text)) % 2"))
    study = model_study(tmp_path, tiny_llama, labels=LABELS)
    cold = first_claim(study)
    assert cold["verdict"] != "invalid"
    assert captured == []
    monkeypatch.setattr(loading, "load_model", lambda *args: pytest.fail("loaded the model"))
    assert first_claim(study) == cold


def test_an_edited_label_function_takes_effect_and_ambiguous_rows_are_counted(tiny_llama, tmp_path):
    study = model_study(tmp_path, tiny_llama, labels=LABELS)
    counts = []
    for rule in ("sum(map(ord, text)) % 2", "[True, False, None][sum(map(ord, text)) % 3]"):
        (tmp_path / "mine.py").write_text(LABELLER.format(rule))
        report = probegate.run(study).to_dict()
        counts.append(report["provenance"][0]["labels"]["counts"]["ambiguous"])
    assert counts[0] == 0 < counts[1]
    assert check_of(report["claims"][0], "split_leakage")["evidence"]["rows"] == 64 - counts[1]


def test_only_new_prompts_are_captured(tiny_llama, tmp_path, captured):
    probegate.run(model_study(tmp_path, tiny_llama, n=30))
    probegate.run(model_study(tmp_path, tiny_llama, n=36))
    assert captured == [30, 6]


def test_changed_weights_dtype_or_template_never_meet_old_results(tmp_path, captured):
    save_tiny_model(tmp_path / "model")
    for keys in ({}, {"dtype": "bfloat16"}, {"system_prompt": "Be rude."}, {}):
        probegate.run(model_study(tmp_path, "model", n=20, **keys))
    assert captured == [20, 20, 20]
    save_tiny_model(tmp_path / "model", seed=1)
    probegate.run(model_study(tmp_path, "model", n=20))
    assert captured == [20, 20, 20, 20]


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:200] + b"????" + b[204:]]
)
def test_damaged_entries_are_computed_again(damage, tiny_llama, tmp_path, private_cache, captured):
    study = model_study(tmp_path, tiny_llama, n=30)
    before = first_claim(study)
    for file in private_cache.rglob("*.npz"):
        file.write_bytes(damage(file.read_bytes()))
    assert curve(first_claim(study)) == curve(before)
    assert captured == [30, 30]
