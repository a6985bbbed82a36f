"""Token probes beside a plain script, and their memory on many long answers."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import probegate
from benchmarks import inputs
from benchmarks.test_large_shapes import HOLLOW
from tests.studies import distinct_texts, fixtures_of, write_csv, write_study
from tests.tiny_models import tiny_model, tiny_tokenizer

CLAIM = {"kind": "decodable", "position": {"each": "answer"}}


@pytest.mark.parametrize("work", ["the AUROC", "the whole claim"])
def test_a_token_probe(work, versus, shared_data, tmp_path_factory):
    """The script gives only the AUROC. The whole claim has all the audits and controls too."""
    (model, tokenizer), layer = inputs.small_model(), 15
    answers = inputs.alpaca_prompts(shared_data, 400)
    rows = [{"a": text, "y": text.endswith("?") or " the " in text} for text in answers]
    data = {"rows": rows, "instruction": "Set me a task.", "answer": "a", "label": "y"}
    claim = CLAIM | {"layers": [layer], "C": 0.1}
    study = {"model": (model, tokenizer), "data": [data], "claims": {"c": claim}}

    @torch.no_grad()
    def plain():
        head = tokenizer.apply_chat_template(
            inputs.as_chat("Set me a task."), add_generation_prompt=True
        )
        ids, spans = [tokenizer.encode(text) for text in answers], [None] * len(answers)
        for batch in np.array_split(np.argsort(list(map(len, ids))), len(ids) // 16):
            fed = {"input_ids": [head.input_ids + ids[row] for row in batch]}
            fed = tokenizer.pad(fed, return_tensors="pt").to(model.device)
            states = model.base_model(**fed, output_hidden_states=True).hidden_states[layer]
            for row, own in zip(batch, states.cpu().numpy(), strict=True):
                spans[row] = own[-len(ids[row]) :]
        y, found = np.array([row["y"] for row in rows]), []
        for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(y, y):
            probe = make_pipeline(
                StandardScaler(), LogisticRegression(C=0.1, class_weight="balanced")
            )
            with threadpool_limits(1):
                probe.fit(
                    np.vstack([spans[i] for i in train]),
                    y[train].repeat([len(ids[i]) for i in train]),
                )
            found.append(
                roc_auc_score(y[test], [probe.decision_function(spans[i]).mean() for i in test])
            )
        return np.mean(found)

    def ours():
        cache = tmp_path_factory.mktemp("cache")
        if work == "the whole claim":
            return probegate.run(study, cache=cache).claims[0].checks[-1].evidence["auroc"]
        fixtures = fixtures_of(study, cache=cache)
        return fixtures["setup"].auroc(fixtures["held_out_scores"])

    found, expected = versus(ours, plain, target=5)
    assert found == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("pool", ["mean", "attention"])
def test_memory_and_capture_of_2000_answers_of_200_tokens(pool, benchmark, tmp_path):
    tiny_model("qwen2", **HOLLOW | {"num_hidden_layers": 2}).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    rng, labels = np.random.default_rng(0), np.arange(2000) % 2
    answers = ["".join(rng.choice(list("abcdefghij klmnop"), 199)) + "?!"[y] for y in labels]
    write_csv(tmp_path / "data.csv", text=distinct_texts(2000), a=answers, y=labels)
    tables = [("[model]", {"name": "model", "dtype": "float32"})]
    tables.append(("[[data]]", {"path": "data.csv", "answer": "a", "label": "y"}))
    study = write_study(tmp_path, tables, {"c": CLAIM | {"layers": [1], "pool": pool}})
    script = (
        "import probegate, sys\n"
        "report = probegate.run(sys.argv[1], cache='cache', device='cpu')\n"
        "assert report.green, report.claims[0].reason\n"
        "print(report.provenance[0]['seconds'], file=sys.stderr)\n"
        "print(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) / 1e6)\n"
    )
    command = [sys.executable, "-c", script, study]
    peak = float(
        benchmark.pedantic(lambda: subprocess.check_output(command, cwd=tmp_path), rounds=1)
    )
    print(f"pool {pool}: peak memory {peak:.2f} GB")
    assert peak < 4
