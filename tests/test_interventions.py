"""The batched steering engine against a plain hooked loop, for every supported family."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from scipy.stats import entropy

from probegate.probes.arrays import gathered
from probegate.probes.data.prompts import as_prompt
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.generation import Decoder
from probegate.probes.models.interventions import Eraser, Steerer, Trials, _Edit
from probegate.probes.models.rendering import Encoded, Renderer
from probegate.probes.models.steered_text import first_logits, steered_completions, surprise
from probegate.probes.steering.directions import random_directions
from probegate.probes.steering.shifts import measure_shifts
from probegate.probes.study.sites import MeanOver
from probegate.probes.study.template import Template
from tests import tiny_models as tiny

MODES = ["prefill", "every_step", "ablation"]


def trials_for(mode, layer=2, position="last", continuation=(), chat=True):
    prompts = [as_prompt(text, "") for text in tiny.PROMPTS[:4]]
    encoded = Renderer(tiny.tiny_tokenizer(), Template(chat=chat)).encode(
        prompts, position, [""] * 4
    )
    if not chat:  # as with GPT-2's tokenizer, there is no BOS, and a prompt may be a single token
        encoded = [Encoded(one.ids[2:], one.start - 2, one.stop - 2) for one in encoded]
    encoded = [Encoded(one.ids + tuple(continuation), one.start, one.stop) for one in encoded]
    vectors = random_directions(2, 32, 0)
    scale = np.ones(6) if mode == "ablation" else np.array([6.0, -6, 0, 3, 9, -2])
    return Trials(
        encoded, (layer,), mode, vectors, np.array([3, 0, 1, 2, 0, 3]), np.arange(6) % 2, scale
    )


@contextmanager
def plainly_hooked(model, trials, trial):
    prompt = trials.prompts[trials.prompt[trial]]
    vector = torch.tensor(trials.vectors[trials.vector[trial]] * trials.scale[trial]).float()

    def edit(hidden):
        if trials.mode == "ablation":
            return hidden - (hidden @ vector)[..., None] * vector
        hidden = hidden.clone()
        hidden[:, prompt.start : prompt.stop if trials.mode == "prefill" else None] += vector
        return hidden

    decoder = model.get_decoder()
    sites = [*(decoder.h if hasattr(decoder, "h") else decoder.layers), tiny.final_norm(model)]
    with ExitStack() as stack:
        for site in sites if trials.mode == "ablation" else [sites[trials.layers[0]]]:
            stack.enter_context(site.register_forward_pre_hook(lambda _, a: (edit(a[0]), *a[1:])))
        yield list(prompt.ids)


@torch.no_grad()
def plain_logits(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def assert_equals_plain_loop(family, trials, device="cpu"):
    model, tokenizer = tiny.tiny_model(family), tiny.tiny_tokenizer()
    logits, tokens = [], []
    for trial in range(len(trials)):
        with plainly_hooked(model, trials, trial) as ids:
            logits.append(plain_logits(model, ids)[-1])
            for _ in range(3):
                ids.append(int(plain_logits(model, ids)[-1].argmax()))
            tokens.append(ids[-3:])
    anatomy = Anatomy(model.to(device))
    decoder = Decoder(anatomy, tokenizer, 3)
    for steered in first_logits(decoder, trials).values():
        np.testing.assert_allclose(steered, logits - np.mean(logits, 1, keepdims=True), atol=1e-3)
    record = gathered(steered_completions(decoder, trials))
    scored = gathered((rows, done.log) for rows, done in Steerer(anatomy, trials).logits())
    generated = record["tokens"] >= 0
    assert (record["tokens"] == tokens)[generated].all()
    assert generated[:, 0].all()
    assert generated[:, -1].any()
    for log in (scored, record):
        assert (log["fired"] == log["expected"]).all()
        assert (log["fired"] > 0).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_steering_equals_a_plain_hooked_loop(family, mode, device):
    assert_equals_plain_loop(family, trials_for(mode), device)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "qwen3_5_text"])
def test_steering_a_base_model(family, mode):
    assert_equals_plain_loop(family, trials_for(mode, chat=False))


@pytest.mark.parametrize("family", ["gpt2", "gptj", "qwen3_5_text"])
@pytest.mark.parametrize(
    ("layer", "position", "mode"),
    [
        (0, "last", "every_step"),
        (4, "last", "prefill"),
        (1, "end_of_user", "prefill"),
        (1, -3, "every_step"),
        (3, MeanOver(mean="user"), "prefill"),
    ],
)
def test_other_layers_and_sites(family, layer, position, mode):
    assert_equals_plain_loop(family, trials_for(mode, layer, position))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("how", ["prefill", "every_step", "erasure", "subspace"])
def test_several_layers_subspaces_erasure_and_losses(family, how, device):
    """A plain pass that changes layers 1 and 3, or takes two directions out of every layer."""
    mode = {"erasure": "every_step", "subspace": "ablation"}.get(how, how)
    trials = trials_for(mode, position=MeanOver(mean=(-6, -1)))
    vectors = np.linalg.qr(random_directions(4, 32, 1).T).Q.T.reshape(2, 64)
    eraser = Eraser(random_directions(2, 32, 2), np.array([0.5, -1])) if how == "erasure" else None
    trials = replace(trials, layers=(1, 3), vectors=vectors, eraser=eraser)
    model, logits, losses = tiny.tiny_model(family), [], []
    sites = [*model.get_decoder().layers, tiny.final_norm(model)]
    for prompt, vector, scale in zip(trials.prompt, trials.vector, trials.scale, strict=True):
        parts, ids = (
            torch.tensor(vectors[vector] * scale).float().view(2, 32),
            trials.prompts[prompt].ids,
        )

        def edit(part, module, args, parts=parts):
            hidden = args[0].clone()
            if how == "subspace":
                hidden -= hidden @ parts.T @ parts
            else:
                size = (
                    eraser.centres[part]
                    - hidden[:, -6:] @ torch.tensor(eraser.readers[part, :, None])
                    if eraser
                    else 1
                )
                hidden[:, -6:] += size * parts[part]
            return hidden, *args[1:]

        with ExitStack() as stack:
            for part, site in enumerate(sites if how == "subspace" else [sites[1], sites[3]]):
                stack.enter_context(site.register_forward_pre_hook(partial(edit, part)))
            found = plain_logits(model, list(ids))
        logits.append(found[-1] - found[-1].mean())
        losses.append(-log_softmax(found[-6:-1], axis=1)[range(5), ids[-5:]].sum())
    anatomy = Anatomy(model.to(device))
    for steered in first_logits(Decoder(anatomy, tiny.tiny_tokenizer(), 3), trials).values():
        np.testing.assert_allclose(steered, logits, atol=2e-3)
    scored = gathered(Steerer(anatomy, trials).losses())
    np.testing.assert_allclose(scored["loss"], losses, atol=5e-3)
    assert (scored["fired"] == scored["expected"]).all()


def test_steering_follows_its_row_when_others_finish():
    model, tokenizer, trials = tiny.tiny_model(), tiny.tiny_tokenizer(), trials_for("every_step")
    whole = gathered(steered_completions(Decoder(Anatomy(model), tokenizer, 9), trials))
    stops = {tokenizer.decode(whole["tokens"][0, :2]), tokenizer.decode(whole["tokens"][2, :4])}
    decoder = Decoder(Anatomy(model), tokenizer, 9, stops.__contains__)
    cut = gathered(steered_completions(decoder, trials))
    assert (cut["tokens"][0, 2:] == -1).all()
    assert (cut["tokens"] == whole["tokens"])[cut["tokens"] >= 0].all()


def test_a_hook_shows_in_hidden_states_whatever_ran_before():
    model, ids = tiny.tiny_model(), torch.tensor([[1, 2, 3]])
    before = model(ids, output_hidden_states=True).hidden_states[2]
    with Anatomy(model).hooked({2: lambda hidden: hidden + 1}):
        torch.testing.assert_close(
            model(ids, output_hidden_states=True).hidden_states[2], before + 1
        )


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_shifts_of_a_target_of_several_tokens(family):
    model, target, controls = tiny.tiny_model(family), [40, 50, 60], [1, 2, 3, 4]
    trials = trials_for("every_step", continuation=target[:-1])
    result = gathered(measure_shifts(Anatomy(model), trials, np.tile(target, (4, 1)), controls))
    for trial in range(len(trials)):
        with plainly_hooked(model, trials, trial) as ids:
            after = log_softmax(plain_logits(model, ids)[-3:], axis=1)
        before = log_softmax(plain_logits(model, ids)[-3:], axis=1)
        raw = (after - before)[range(3), target].sum()
        others = [np.exp(np.delete(row[0], target[0])) for row in (before, after)]
        expected = {
            "raw": raw,
            "relative": raw - (after - before)[:, controls].mean(axis=1).sum(),
            "kl": entropy(np.exp(before), np.exp(after), axis=1).sum(),
            "kl_elsewhere": entropy(*others),
            "change": abs(trials.scale[trial]),
        }
        assert {name: result[name][trial] for name in expected} == pytest.approx(expected, abs=1e-3)


def test_surprise_ignores_the_first_token_and_notices_the_rest():
    model, tokenizer = tiny.tiny_model(), tiny.tiny_tokenizer()
    prompt = trials_for("prefill").prompts[0]
    natural = [7]
    while len(natural) < 6:
        natural.append(int(plain_logits(model, [*prompt.ids, *natural])[-1].argmax()))
    texts = [natural, tokenizer.encode("garble")[1:]]
    gaps = gathered(surprise(Anatomy(model), [prompt] * 2, texts))["nats"]
    assert gaps[0] == pytest.approx(0, abs=1e-4)
    assert gaps[1] > 2


def test_the_vector_moves_to_the_device_of_its_layer():
    """Under a device map, layers lie on different cards. The meta device stands in for one."""
    hidden = torch.empty(6, 1, 32, device="meta")
    for hook in (_Edit._add, _Edit._ablate):
        edit = _Edit(trials_for("every_step"), np.arange(6), fired=1)
        assert hook(edit, hidden).is_meta


def test_a_block_may_return_a_tuple(monkeypatch):
    """As GPT-J's does in the oldest transformers that is supported."""
    anatomy, hidden = Anatomy(tiny.tiny_model()), torch.zeros(2, 3, 32)
    monkeypatch.setattr(anatomy.blocks[1], "forward", lambda states: (states, "weights"))
    with anatomy.hooked({2: lambda states: states + 1}):
        changed, other = anatomy.blocks[1](hidden)
    assert (changed.tolist(), other) == ((hidden + 1).tolist(), "weights")


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text"])
def test_later_trials_start_from_the_prompts_that_earlier_ones_computed(family):
    model, tokenizer, widths = tiny.tiny_model(family), tiny.tiny_tokenizer(), []
    used = Anatomy(model)
    list(Steerer(used, trials_for("prefill")).completions(Decoder(used, tokenizer, 3)))
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, a: widths.append(a[0].shape[1])
    )
    for limit, rows in [(3, [0, 2]), (2, [5, 1, 3]), (40, [0, 1, 2])]:
        trials = trials_for("every_step", layer=1).only(rows)
        fresh = gathered(steered_completions(Decoder(Anatomy(model), tokenizer, limit), trials))
        widths.clear()
        again = gathered(steered_completions(Decoder(used, tokenizer, limit), trials))
        np.testing.assert_array_equal(again["tokens"], fresh["tokens"])
        np.testing.assert_allclose(again["before"], fresh["before"], rtol=1e-4)
        assert max(widths) == 1 or family != "llama"
