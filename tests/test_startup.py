"""A run that the cache answers skips the slow imports, and is never stale for it."""

import json
import subprocess
import sys

import pytest

import probegate
from probegate.probes.models import loading
from probegate.probes.store import memo
from tests.studies import QUICK, check_of, first_claim, model_study, planted_study
from tests.tiny_models import save_tiny_model

CLAIMS = {
    "d": {"kind": "decodable"} | QUICK,
    "s": {"kind": "steers", "target": "I", "prompts": 8, "alphas": 0.2},
    "c": {"kind": "causal", "prompts": 8, "alphas": 0.4},
}
SCRIPT = """
import sys, probegate
from probegate.cli import main

assert main(["verify", "report"]) == 0 == main(["lock", "x.study.toml"])
assert "torch" not in sys.modules
assert probegate.run("x.study.toml", cache="cache", report="report").green
assert not {"transformers", "sklearn", "matplotlib"} & set(sys.modules)
"""


@pytest.fixture
def loads(monkeypatch):
    """One entry for each time that a tokenizer is loaded."""
    loaded, load = [], loading.load_tokenizer
    monkeypatch.setattr(loading, "load_tokenizer", lambda files: loaded.append(1) or load(files))
    return loaded


def test_verify_needs_no_torch_and_a_cached_run_no_transformers(tmp_path):
    study = planted_study(tmp_path, "lever", CLAIMS)
    cold = probegate.run(study, cache=tmp_path / "cache", report=tmp_path / "report")
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True)
    warm = json.loads((tmp_path / "report" / "report.json").read_text())
    assert [c["checks"] for c in warm["claims"]] == [c["checks"] for c in cold.to_dict()["claims"]]


@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/default.jinja"])
def test_an_edited_template_takes_effect(name, tmp_path):
    study = model_study(tmp_path, save_tiny_model(tmp_path / "model"))
    (template := tmp_path / "model" / name).parent.mkdir(exist_ok=True)
    for ending in "ab":
        template.write_text("{{ messages[0].content }}" + ending)
        assert check_of(first_claim(study), "capture_audit")["evidence"]["tokens_read"] == {
            ending: 64
        }


def test_only_new_questions_load_the_tokenizer(tiny_llama, tmp_path, loads):
    for n, expected in [(30, 1), (30, 1), (36, 2), (30, 2)]:
        first_claim(model_study(tmp_path, tiny_llama, n=n))
        assert len(loads) == expected


@pytest.mark.parametrize("is_too_large", [True, False], ids=["too large", "own code"])
def test_what_is_not_remembered_gives_the_same_results(
    is_too_large, tiny_llama, tmp_path, loads, monkeypatch
):
    expected = first_claim(model_study(tmp_path, tiny_llama), cache=tmp_path / "other")
    if is_too_large:
        monkeypatch.setattr(memo, "_MOST_CHARACTERS", 2000)
    study = model_study(tmp_path, tiny_llama, trust_remote_code=not is_too_large)
    assert first_claim(study) == first_claim(study) == expected
    assert len(loads) == 3
