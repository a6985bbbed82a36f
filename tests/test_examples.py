"""The write-ups' studies, end to end on tiny models of their architectures and local data."""

import gzip
import json
import re
import runpy
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import probegate
from probegate.checks.registry import load_study
from probegate.fixtures.study import Options
from probegate.runner import StudyRunner
from tests.studies import check_of, distinct_texts, first_claim, write_csv
from tests.test_docs import PAGES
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


def test_the_audit_script(tmp_path, capsys):
    """Even on random weights, the wrong index gives layer 0 a signal that it does not have."""
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=1024)
    runpy.run_path(str(EXAMPLES / "audit" / "wrong_index.py"))["main"](model, tmp_path)
    wrong, right = map(float, re.findall(r"AUROC (\S+) at layer 0", capsys.readouterr().out))
    assert right == 0.5 < 0.65 < wrong
    claim = first_claim(tmp_path / "wrong_index.study.toml")
    assert claim["verdict"] == "inconclusive"
    assert "joined as copies" in check_of(claim, "split_leakage")["reason"]


def with_local_copies(name, folder, shared_data):
    """The example, reading copies of its public data. That of Alpaca is a random sample."""
    copies = {"harmful_behaviors": "advbench.csv", "harmful-behaviors": "jailbreakbench.csv"}
    copies |= {"alpaca": "alpaca-sample.jsonl", "xstest_prompts": "xstest-prompts.csv"}
    copies |= {"facts_true_false": "repe-facts.csv", "myopic-reward": "pairs-myopic-reward.json"}
    copies |= {
        f"/{n}": f"truth-{n.replace('_', '-')}.csv" for n in ("cities", "neg_cities", "larger_than")
    }
    text = (EXAMPLES / f"{name}.study.toml").read_text(encoding="utf-8")
    for word, copy in copies.items():
        text = re.sub(rf'"\w+://.*{word}.*"', json.dumps(str(shared_data / copy)), text)
    text = re.sub(r'(?<= = ")(?=[\w.-]+\.(csv|npy)")', f"{(EXAMPLES / name).parent}/", text)
    (folder / "x.study.toml").write_text(text, encoding="utf-8")
    return folder / "x.study.toml"


ROWS = {"confounds": 400, "transfer": 850, "truth": 1200, "sources/layer_probes_sample": 400}
ROWS |= {"deception": 1624, "harmfulness": 450, "arditi": 200, "caa": 400, "slot": 200}


@pytest.mark.parametrize("name", ROWS)
def test_the_examples_on_public_data_have_usable_input(name, shared_data, tmp_path):
    model = save_tiny_model(tmp_path / "model", num_hidden_layers=30, max_position_embeddings=2048)
    study = load_study(with_local_copies(name, tmp_path, shared_data))
    runner = StudyRunner(study, Options(model=str(model)))
    assert runner.input_error is None
    assert len(runner.runs[None].scope["dataset"].examples) == ROWS[name]


def test_no_example_or_page_needs_a_file_outside_the_project():
    files = [*EXAMPLES.rglob("*.toml"), *EXAMPLES.rglob("*.py"), *PAGES]
    assert [file for file in files if "../shared" in file.read_text(encoding="utf-8")] == []
