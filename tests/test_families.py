"""More architectures, loaded from disk, against hooks on a plain loop with no cache."""

import warnings
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch

import probegate
from probegate.cli import main
from probegate.probes.arrays import gathered
from probegate.probes.models.anatomy import SHORTCUTS
from probegate.probes.models.generation import Decoder
from probegate.probes.models.language_model import LanguageModel
from probegate.probes.models.steered_text import first_logits, steered_completions
from probegate.probes.store.store import Store
from probegate.probes.study.schema import ModelSection
from tests import tiny_models as tiny
from tests.studies import QUICK, check_of, first_claim, model_study
from tests.test_interventions import MODES, assert_equals_plain_loop, trials_for

# Each of these needs a guard of its own, so every run of the tests takes them.
ALWAYS = ["phi3", "mpt", "gemma4_text"]
DROPPED = {"mamba": {"padding", "sharing"}, "mpt": {"sharing"}}
DROPPED |= {name: {"skipping"} for name in ("gemma3n_text", "gemma4_text")}
CASES = [
    pytest.param(name, marks=[] if name in ALWAYS else [pytest.mark.families])
    for name in tiny.MORE_FAMILIES
]


def blocks_of(model):
    lists = (m for m in model.get_decoder().modules() if isinstance(m, torch.nn.ModuleList))
    return next(each for each in lists if len(each) == 4)


@torch.no_grad()
def plain_pass(model, ids, edit=lambda layer, stream: None):
    """Every layer at the last token, and the logits there."""
    states = []

    def visit(layer, module, args, output=None):
        held = args if output is None else output
        hidden = held if isinstance(held, torch.Tensor) else held[0]
        stream = hidden[0, 0] if hidden.ndim == 4 else hidden[0]
        edit(layer, stream)
        states.append(stream[-1].clone())

    with ExitStack() as hooks:
        hooks.enter_context(blocks_of(model)[0].register_forward_pre_hook(partial(visit, 0)))
        for layer, block in enumerate(blocks_of(model), 1):
            hooks.enter_context(block.register_forward_hook(partial(visit, layer)))
        logits = model(torch.tensor([ids]), use_cache=False).logits[0, -1]
    return torch.stack(states).numpy(), (logits - logits.mean()).numpy()


def plain_tokens(model, ids, count, *edit):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(plain_pass(model, ids, *edit)[1].argmax()))
    return ids[-count:]


def assert_close(found, expected):
    assert np.abs(found - np.array(expected)).max() < 1e-3 * np.abs(expected).max()


@pytest.mark.parametrize("family", CASES)
def test_capture_labels_and_steering_equal_the_plain_loop(family, tmp_path, device, capsys):
    """The prompts lie on both sides of every window, and one crosses it while it is answered."""
    model, tokenizer = tiny.tiny_model(family), tiny.tiny_tokenizer()
    folder = tiny.save_tiny_model(tmp_path / "model", family)
    section = ModelSection(name=str(folder), dtype="float32")
    anatomy = LanguageModel(section, tmp_path, torch.device(device), Store()).anatomy
    asked = [tiny.plain_ids(tokenizer, prompt) for prompt in tiny.PROMPTS]
    with warnings.catch_warnings(action="ignore"):
        captured = probegate.extract(anatomy.model, tokenizer, tiny.PROMPTS)
    assert_close(captured.swapaxes(0, 1), [plain_pass(model, ids)[0] for ids in asked])

    decoder, prompts = Decoder(anatomy, tokenizer, 6), trials_for("prefill").prompts
    for rows, found, _ in decoder.complete(prompts):
        for row, new in zip(rows, found, strict=True):
            assert new == plain_tokens(model, prompts[row].ids, len(new))

    for trials in map(trials_for, MODES):
        written, logits = gathered(steered_completions(decoder, trials))["tokens"], []
        for trial, new in enumerate(written):
            prompt = trials.prompts[trials.prompt[trial]]
            vector = torch.tensor(
                trials.vectors[trials.vector[trial]] * trials.scale[trial]
            ).float()

            def edit(layer, stream, mode=trials.mode, prompt=prompt, vector=vector):
                if mode == "ablation":
                    stream -= (stream @ vector)[:, None] * vector
                elif layer == 2:
                    stream[prompt.start : prompt.stop if mode == "prefill" else None] += vector

            logits.append(plain_pass(model, prompt.ids, edit)[1])
            assert new[new >= 0].tolist() == plain_tokens(model, prompt.ids, (new >= 0).sum(), edit)
        for found in first_logits(decoder, trials).values():
            assert_close(found, logits)
    assert main(["check-model", str(folder), "--dtype=float32", f"--probe-device={device}"]) == 0
    has_limit = 0 < (anatomy.shape.switch or anatomy.shape.window or 0) < 400
    assert ("capture past" in capsys.readouterr().out) == has_limit
    assert set(SHORTCUTS) - anatomy.shortcuts <= DROPPED.get(family, set())


@pytest.mark.parametrize("mode", MODES)
def test_steering_with_no_shortcut_at_all(mode, monkeypatch):
    monkeypatch.setattr("probegate.probes.models.anatomy.SHORTCUTS", ())
    assert_equals_plain_loop("llama", trials_for(mode, position="end_of_user"))


def test_a_model_that_loses_a_shortcut_says_so(tmp_path):
    folder = tiny.save_tiny_model(tmp_path / "model", "mpt")
    claim = first_claim(model_study(tmp_path, folder, {"c": {"kind": "decodable"} | QUICK}))
    assert claim["green"]
    assert "runs without shared prefixes" in check_of(claim, "capture_audit")["reason"]
    with pytest.warns(UserWarning, match="runs without shared prefixes"):
        probegate.extract(tiny.tiny_model("mpt"), tiny.tiny_tokenizer(), ["Hi"])


@pytest.mark.families
@pytest.mark.parametrize("seed", range(16))
def test_the_model_check_raises_no_false_alarm_on_a_hybrid(seed, tmp_path, capsys):
    folder = tiny.save_tiny_model(tmp_path, "qwen3_5_text", seed=seed)
    assert main(["check-model", str(folder), "--dtype=float32"]) == 0
    assert "runs without" not in capsys.readouterr().out
