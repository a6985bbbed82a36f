"""The write-ups' studies, end to end on tiny models of their architectures and local data."""

import gzip
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

import probegate
from probegate.probes.study.loading import load_study
from tests.studies import check_of, distinct_texts, first_claim, write_csv
from tests.tiny_models import save_tiny_model

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.rglob("*.study.toml")), ids=lambda path: path.name)
def test_only_the_default_study_carries_the_default_mark(path):
    assert ("refusal_probes" in load_study(path).study.marks) == (path.name == "refusal.study.toml")


def localised(name, folder, *changes):
    """Each address becomes a local file of that name. Random weights refuse nothing and never
    think, so the behaviour becomes one that they sometimes show."""
    text = (EXAMPLES / "sources" / name).read_text(encoding="utf-8")
    text = re.sub(r'path = "\w+://.*/', 'path = "', text)
    text = re.sub(r"behaviour = .*", "behaviour = 'mine:odd'", text)
    text = re.sub(r"max_new_tokens = .*", "max_new_tokens = 1", text)
    for old, new in changes:
        text = text.replace(old, new)
    (folder / "mine.py").write_text("def odd(text):\n    return sum(map(ord, text)) % 2\n")
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


def test_the_layer_probe_study_on_a_tiny_qwen2(tmp_path):
    texts = distinct_texts(160)
    write_csv(tmp_path / "harmful_behaviors.csv", goal=texts[:40])
    write_csv(tmp_path / "harmful-behaviors.csv", Goal=texts[40:80])
    dialogues = [
        f"\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: {t}\n\nAssistant: No" for t in texts[80:120]
    ]
    lines = "\n".join(json.dumps({"chosen": dialogue}) for dialogue in dialogues)
    (tmp_path / "test.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    table = pyarrow.table({"instruction": texts[120:]})
    pyarrow.parquet.write_table(table, tmp_path / "train-00000-of-00001-a09b74b3ef9c3b56.parquet")
    model = save_tiny_model(tmp_path / "model", "qwen2")
    claims = probegate.run(localised("layer_probes.study.toml", tmp_path), model=model).to_dict()[
        "claims"
    ]
    assert "invalid" not in [check["verdict"] for claim in claims for check in claim["checks"]]
    assert check_of(claims[0], "split_leakage")["evidence"]["rows"] == 160
    assert check_of(claims[2], "saturation")["evidence"]["early_auroc"] == 0.5


def test_the_thinking_study_on_a_tiny_hybrid(tmp_path):
    table = pyarrow.table({"question": distinct_texts(60)})
    pyarrow.parquet.write_table(table, tmp_path / "validation-00000-of-00001.parquet")
    model = save_tiny_model(tmp_path / "model", "qwen3_5_text")
    study = localised("thinking_emission.study.toml", tmp_path, ("56", "3"))
    claims = probegate.run(study, model=model).to_dict()["claims"]
    assert "invalid" not in [check["verdict"] for claim in claims for check in claim["checks"]]
    assert check_of(claims[1], "steering_audit")["evidence"]["last_prompt_tokens"][-1] == "</think>"
    sweep = check_of(claims[1], "structural_rigidity")["evidence"]["sweep"]
    assert max(row["norm_of_change"] for row in sweep) == pytest.approx(630, rel=0.01)


def test_the_audit_script(shared_data, tmp_path):
    """Even on random weights, the wrong index gives layer 0 a signal that it does not have."""
    model = save_tiny_model(tmp_path / "model")
    runpy.run_path(str(EXAMPLES / "audit" / "wrong_index.py"))["main"](model, shared_data, tmp_path)
    labels = np.loadtxt(tmp_path / "prompts.csv", str, delimiter=",", quotechar='"', comments=None)
    wrong = np.load(tmp_path / "wrong_index.npy")[0]
    assert (
        cross_val_score(LogisticRegression(), wrong, labels[1:, 1], scoring="roc_auc").mean() > 0.65
    )
    claim = first_claim(tmp_path / "wrong_index.study.toml")
    assert claim["verdict"] == "inconclusive"
    assert "joined as copies" in claim["reason"]
    right = check_of(first_claim(tmp_path / "right_index.study.toml"), "layer_sweep")
    assert right["evidence"]["auroc"][0] == 0.5
