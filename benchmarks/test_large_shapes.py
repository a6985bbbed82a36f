"""Whole studies on random weights of real shapes. They need no network."""

import subprocess
import sys

import pytest
import torch

import probegate
from benchmarks import inputs
from probegate.probes.models import loading
from tests.studies import QUICK, distinct_texts, model_study, write_csv
from tests.tiny_models import tiny_model

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
needs_large_card = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.mem_get_info()[1] < 70e9, reason="no card of 70 GB"
)
HYBRID_27B = {
    "vocab_size": 248_320,
    "hidden_size": 5120,
    "num_hidden_layers": 64,
    "intermediate_size": 17_408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "initializer_range": 0.02,
}
# Qwen2.5-1.5B's residual stream, so its activations' size, with blocks that cost next to nothing.
HOLLOW = inputs.QWEN_1_5B | {
    "vocab_size": 8192,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 8,
}


@pytest.mark.parametrize(
    ("family", "shape", "rows", "claim"),
    [
        pytest.param(
            "qwen2", inputs.QWEN_1_5B, 2218, {"kind": "decodable"}, marks=needs_cuda, id="1.5B"
        ),
        pytest.param(
            "qwen3_5_text",
            HYBRID_27B,
            240,
            {"kind": "inert", "layer": 56},
            marks=needs_large_card,
            id="27B",
        ),
        pytest.param(
            "qwen3_5_text",
            {"vocab_size": 8192},
            40,
            {"kind": "inert", "layer": 3, "alphas": 1},
            id="tiny",
        ),
    ],
)
def test_a_study_with_labels(family, shape, rows, claim, benchmark, tmp_path, monkeypatch):
    """Random weights refuse nothing, so the behaviour is a coin toss on the completion."""
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = tiny_model(family, dtype=torch.bfloat16, **shape)
    model.config.save_pretrained(tmp_path / "model")
    inputs.offline_tokenizer().save_pretrained(tmp_path / "model")
    monkeypatch.setattr(loading, "load_model", lambda *args: model)
    (tmp_path / "coin.py").write_text("def toss(text):\n    return sum(map(ord, text)) % 2\n")
    labels = {"behaviour": "coin:toss", "max_new_tokens": 24 if claim["kind"] == "inert" else 128}
    study = model_study(tmp_path, "model", {"c": claim}, rows, labels, dtype="bfloat16")
    options = {"cache": tmp_path / "cache", "report": tmp_path / "report"}
    report = benchmark.pedantic(lambda: probegate.run(study, **options), rounds=1)
    print(report.provenance[0]["seconds"])
    assert "invalid" not in [check.verdict for check in report.claims[0].checks]


@pytest.mark.parametrize("rows", [2200, 22_000])
def test_memory_and_capture_time_as_prompts_grow(rows, benchmark, tmp_path):
    tiny_model("qwen2", **HOLLOW).save_pretrained(tmp_path / "model")
    inputs.offline_tokenizer().save_pretrained(tmp_path / "model")
    study = model_study(tmp_path, "model", {"c": {"kind": "decodable", "layers": [14]} | QUICK})
    write_csv(
        tmp_path / "data.csv",
        text=[t[:9] for t in distinct_texts(rows)],
        label=[0, 1] * (rows // 2),
    )
    script = (
        "import probegate, sys\n"
        "report = probegate.run(sys.argv[1], cache='cache', device='cpu')\n"
        "assert report.claims[0].verdict != 'invalid', report.claims[0].reason\n"
        "print(report.provenance[0]['seconds']['capture'])\n"
        "print(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) / 1e6)\n"
    )
    command = [sys.executable, "-c", script, study]
    output = benchmark.pedantic(lambda: subprocess.check_output(command, cwd=tmp_path), rounds=1)
    seconds, gigabytes = map(float, output.split())
    print(f"{rows} prompts: capture {seconds:.1f} s, peak memory {gigabytes:.2f} GB")
    assert gigabytes < 4
