"""Capture and generation against a plain transformers loop, for every supported family."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import probegate
from probegate.probes.data.prompts import as_prompt
from probegate.probes.models import batching
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.generation import Decoder
from probegate.probes.models.rendering import Renderer
from probegate.probes.study.template import Template
from tests import tiny_models as tiny
from tests.tiny_models import FAMILIES, PROMPTS


def assert_close(actual, expected, tolerance=1e-4):
    scale = np.abs(expected).max(axis=(1, 2), keepdims=True)
    np.testing.assert_allclose(actual / scale, expected / scale, atol=tolerance)


def complete(model, tokenizer, prompts, max_new_tokens, is_settled=lambda text: False):
    messages = [as_prompt(prompt, "") for prompt in prompts]
    encoded = Renderer(tokenizer, Template()).encode(messages, "last", prompts)
    decoder = Decoder(Anatomy(model), tokenizer, max_new_tokens, is_settled)
    texts, activations = {}, {}
    for rows, completions, values in decoder.complete(encoded):
        texts |= zip(rows, map(decoder.text, completions), strict=True)
        activations |= zip(rows, values.swapaxes(0, 1), strict=True)
    order = range(len(prompts))
    return [texts[row] for row in order], np.stack([activations[row] for row in order], axis=1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[1:3]], ids=["padded", "equal lengths"])
def test_capture_and_completions_equal_one_prompt_at_a_time(family, prompts, device):
    model, tokenizer = tiny.tiny_model(family), tiny.tiny_tokenizer()
    expected = tiny.plain_activations(model, tokenizer, prompts)
    texts = [tiny.plain_completion(model, tokenizer, prompt, 5) for prompt in prompts]
    model.to(device)
    captured = probegate.extract(model, tokenizer, prompts)
    assert captured.dtype == np.float32
    assert captured.shape == (5, len(prompts), 32)
    assert_close(captured, expected)
    completions, on_the_way = complete(model, tokenizer, prompts, 5)
    assert completions == texts
    assert_close(on_the_way, expected)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5_text", "mistral"])
def test_rows_that_settle_early_leave_the_others_unchanged(family):
    model, tokenizer = tiny.tiny_model(family), tiny.tiny_tokenizer()
    full = [tiny.plain_completion(model, tokenizer, prompt, 40) for prompt in PROMPTS]
    stops = {full[0][:2], full[2][:4], full[3][:9]}
    texts, _ = complete(model, tokenizer, PROMPTS, 40, lambda text: text in stops)
    assert texts != full
    assert all(text == whole or text in stops for text, whole in zip(texts, full, strict=True))


def test_generation_ignores_the_models_sampling_and_penalty_settings():
    model, tokenizer = tiny.tiny_model("qwen2"), tiny.tiny_tokenizer()
    expected = tiny.plain_completion(model, tokenizer, PROMPTS[0], 40)
    model.generation_config.repetition_penalty = 5.0
    ids = torch.tensor([tiny.plain_ids(tokenizer, PROMPTS[0])])
    penalised = model.generate(ids, do_sample=False, max_new_tokens=40)[0, ids.shape[1] :]
    assert tokenizer.decode(penalised) != expected
    assert complete(model, tokenizer, PROMPTS[:1], 40)[0] == [expected]


def test_generation_stops_at_the_end_of_the_context():
    model, tokenizer = tiny.tiny_model("gpt2", max_position_embeddings=80), tiny.tiny_tokenizer()
    room = [81 - len(tiny.plain_ids(tokenizer, prompt)) for prompt in PROMPTS]
    expected = [
        tiny.plain_completion(model, tokenizer, *pair) for pair in zip(PROMPTS, room, strict=True)
    ]
    assert complete(model, tokenizer, PROMPTS, 128)[0] == expected


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_tokenizers_padding_settings_do_not_matter(side):
    model, tokenizer = tiny.tiny_model("gpt2"), tiny.tiny_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, side  # EOS is in prompts
    expected = tiny.plain_activations(model, tokenizer, PROMPTS)
    assert_close(probegate.extract(model, tokenizer, PROMPTS), expected)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "qwen3_5_text"])
def test_a_base_model_gets_plain_text_with_the_tokenizers_own_bos(family):
    model, tokenizer = tiny.tiny_model(family), tiny.tiny_tokenizer(chat_template=None)
    expected = tiny.plain_activations(model, tokenizer, PROMPTS)
    assert_close(probegate.extract(model, tokenizer, PROMPTS), expected)
    texts = [tiny.plain_completion(model, tokenizer, prompt, 5) for prompt in PROMPTS]
    assert complete(model, tokenizer, PROMPTS, 5)[0] == texts


def test_batch_size_does_not_matter(monkeypatch):
    model, tokenizer = tiny.tiny_model(), tiny.tiny_tokenizer()
    together = probegate.extract(model, tokenizer, PROMPTS * 2)
    monkeypatch.setattr(batching, "_CPU_BATCH_TOKENS", 1)
    assert_close(probegate.extract(model, tokenizer, PROMPTS * 2), together)


CONVERSATION = [
    {"role": "user", "content": "kind"},
    {"role": "assistant", "content": "a [tool] b"},
    {"role": "user", "content": "the user"},
]


@pytest.mark.parametrize(
    ("position", "text"),
    [
        (-2, "<|end|>"),
        ("end_of_user", "r"),
        ({"mean": "user"}, "the user"),
        ({"mean": [-3, -1]}, "r<|end|><|assistant|>"),
        ({"marker": "[tool]"}, "]"),
        ({"marker": "[tool]", "offset": -2}, "a"),
        ({"marker": "kind"}, "d"),
    ],
)
def test_other_sites_are_found_in_the_message_and_not_in_the_system_prompt(position, text):
    model, tokenizer = tiny.tiny_model(), tiny.tiny_tokenizer()
    prompts = [CONVERSATION, [{"role": "user", "content": "longer, kind"}, *CONVERSATION[1:]]]
    captured = probegate.extract(model, tokenizer, prompts, position=position)
    for row, prompt in enumerate(prompts):
        ids, wanted = (
            tiny.plain_ids(tokenizer, prompt),
            tokenizer.encode(text, add_special_tokens=False),
        )
        starts = [i for i in range(len(ids)) if ids[i : i + len(wanted)] == wanted]
        expected = tiny.plain_states(model, ids)[:, starts[-1] : starts[-1] + len(wanted)]
        assert_close(captured[:, row, None], expected.mean(axis=1, keepdims=True))


def test_a_marker_in_the_system_prompt_alone_is_not_a_site():
    with pytest.raises(probegate.StudyError, match="no marker 'kind' outside the system prompt"):
        probegate.extract(
            tiny.tiny_model(), tiny.tiny_tokenizer(), ["Hi"], position={"marker": "kind"}
        )


def test_a_prompt_beyond_the_context_is_refused_and_not_truncated():
    with pytest.raises(probegate.StudyError, match=r"prompts\[1\].*context holds 512"):
        probegate.extract(tiny.tiny_model(), tiny.tiny_tokenizer(), ["Hi", "x" * 600])


def test_the_model_is_left_as_it_was_even_after_an_error(monkeypatch):
    model = tiny.tiny_model("gpt2").train()
    probegate.extract(model, tiny.tiny_tokenizer(), PROMPTS[:1])  # which tries its shortcuts
    monkeypatch.setattr(model.transformer.h[2], "forward", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):  # with one prompt, no unhooked prefix runs first
        probegate.extract(model, tiny.tiny_tokenizer(), PROMPTS[:1])
    assert model.training
    assert not any(
        block._forward_hooks or block._forward_pre_hooks for block in model.transformer.h
    )


@pytest.mark.download
def test_a_real_chat_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    captured = probegate.extract(model, tokenizer, PROMPTS)
    assert_close(captured, tiny.plain_activations(model, tokenizer, PROMPTS))
    assert (captured[0] == captured[0, 0]).all()


def test_the_tiny_models_would_show_a_padding_fault():
    model = tiny.tiny_model()
    ids = tiny.plain_ids(tiny.tiny_tokenizer(), PROMPTS[3])
    plain, padded = (tiny.plain_states(model, row)[-1, -1] for row in (ids, [0, 0, *ids]))
    assert np.abs(padded - plain).max() > 0.1
    assert model.get_input_embeddings().weight[0].any()


def test_a_templated_prompt_gets_the_bos_that_the_template_would_write():
    template = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
    model, tokenizer = tiny.tiny_model(), tiny.tiny_tokenizer(template)
    plain, templated = probegate.extract(model, tokenizer, ["Hi", "[INST] Hi [/INST]"])[-1]
    np.testing.assert_allclose(templated, plain, atol=1e-5)


@pytest.mark.filterwarnings("ignore:This model runs without")
def test_shortcuts_are_tried_again_after_an_overflow():
    model, tokenizer = tiny.tiny_model("mpt"), tiny.tiny_tokenizer()
    overflow = model.get_input_embeddings().register_forward_hook(lambda *call: call[2] * 1e9)
    with overflow, pytest.raises(probegate.StudyError, match="NaN or infinity"):
        probegate.extract(model.half(), tokenizer, tiny.PROMPTS)
    together = probegate.extract(model.float(), tokenizer, tiny.PROMPTS)
    alone = [probegate.extract(model, tokenizer, [prompt]) for prompt in tiny.PROMPTS]
    np.testing.assert_allclose(together, np.hstack(alone), atol=1e-4)
