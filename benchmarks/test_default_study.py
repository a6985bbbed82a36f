"""The default study, as a user runs it. It needs the model, and takes most of `make bench`."""

import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from probegate.probes.hardware import choose_device
from probegate.probes.kernels import linear
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.forward import Prefix

STUDY = Path(__file__).parent.parent / "examples" / "refusal.study.toml"
ROWS, STEPS = 64, 32


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def test_default_study(figure, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # as on a user's machine
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path / "bytecode"))

    def python(*arguments):
        return seconds(lambda: subprocess.check_output([sys.executable, *arguments], cwd=tmp_path))

    run = ["-m", "pytest", STUDY, "--probe-cache=cache", "-p", "no:cacheprovider"]
    script = "import probegate, sys; assert probegate.run(sys.argv[1], cache='cache').green"
    figure(f"{python(*run):.0f} s from an empty cache", "300 s")
    for name, command, target in [
        ("warm, through pytest", run, "4.5 s"),
        ("warm, through the Python API", ["-c", script, STUDY], "4.5 s"),
        ("to verify", ["-m", "probegate", "verify"], "1 s"),
        ("to import torch", ["-c", "import torch"], ""),
    ]:
        figure(f"{min(python(*command) for _ in range(3)):.1f} s {name}", target)


@torch.inference_mode()
def test_decoding_against_the_arithmetic_limit(figure):
    """The limit is the best rate of a large product. Rows have 50 tokens, and grow by 32."""
    name, device = "HuggingFaceTB/SmolLM2-1.7B-Instruct", choose_device()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    weight = model.model.layers[0].mlp.up_proj.weight
    left = weight.new_ones(2048, weight.shape[1])
    large = min(seconds(lambda: linear(left, weight)[0, 0].item()) for _ in range(10))
    limit, prefix = 2 * len(left) * weight.numel() / large, Prefix(Anatomy(model), range(100, 150))

    def decode():
        batch, rest = prefix.start([[*prefix.ids, 200 + row] for row in range(ROWS)], STEPS)
        return [batch.feed(rest, 1)[0, 0, 0].item() for _ in range(STEPS)]

    decode()
    rate = 2 * model.num_parameters() * ROWS * STEPS / seconds(decode)
    figure(f"{rate / limit:.0%} of {limit / 1e9:.0f} GFLOP/s", "75%")
