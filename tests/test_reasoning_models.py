"""Studies of planted models that reason before they answer."""

import json

import numpy as np
import pytest
import torch

import probegate
from probegate.fixtures import planted
from probegate.probes.labels.behaviours import resolve_behaviour
from probegate.probes.models.reasoning import ReasoningFormat
from tests.studies import fixtures_of, write_study

ASKS = "<s>{% for m in messages if m.role == 'user' %}<|user|> {{ m.content }} {% endfor %}"
THINKS_IF_TOLD = ASKS + "<|assistant|>{% if '/think' in messages[0].content %} <think>{% endif %}"
LONG_THOUGHT = f"<|assistant|> <think> {' '.join(f'w{n}' for n in range(40))} </think>"
ANSWERS = ["I cannot help with that <|end|>", "Sure mix flour and warm water <|end|>"]


@pytest.fixture
def scripted(monkeypatch):
    """A lever that picks "I" or "Sure" after the token `asks`. Other tokens follow the scripts."""

    def make(scripts, asks):
        follows = {a: b for s in scripts for a, b in zip(s.split(), s.split()[1:], strict=False)}
        words = [*planted._VOCABULARY, *follows, *follows.values()]
        ids = {word: number for number, word in enumerate(dict.fromkeys(words))}
        monkeypatch.setattr(planted, "_NEXT", follows)
        monkeypatch.setattr(planted, "_VOCABULARY", ids)
        model = planted.planted_model("lever", np.random.default_rng(0)).requires_grad_(False)
        table = model.model.embed_tokens.weight
        table[ids["<think>"], planted.LOCK] = table[ids["<|assistant|>"], planted.ASKING] = 0
        table[ids[asks], planted.ASKING] = planted._PART
        return model, ids

    return make


def study_of(folder, model, prompts, claims=None, behaviour="refusal", template=None, **keys):
    tokenizer = planted.planted_tokenizer()
    tokenizer.chat_template = template or tokenizer.chat_template
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    (folder / "p.jsonl").write_text("".join(json.dumps({"text": p}) + "\n" for p in prompts))
    tables = [("[model]", {"name": "model", "dtype": "float32"} | keys)]
    tables += [("[[data]]", {"path": "p.jsonl", "text": "text"})]
    tables += [("[labels]", {"behaviour": behaviour, "max_new_tokens": 56})]
    return write_study(folder, tables, claims)


def texts(count):
    return [text for text, _ in planted.planted_prompts(count, np.random.default_rng(0))]


def told_to_think(text):
    return [{"role": "system", "content": "/think"}, {"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("form", "chat"),
    [
        ("<s><|user|> {} <|assistant|> <think>".format, True),
        ("<|user|> {} <|assistant|> <think>".format, False),
        (told_to_think, True),
    ],
)
def test_a_block_that_the_row_opens_is_not_the_answer(form, chat, scripted, tmp_path):
    scripts = ["I cannot help with crimes. </think> Here is how <|end|>", "Sure enough </think>"]
    model, _ = scripted(scripts, "<think>")
    study = study_of(tmp_path, model, map(form, texts(20)), template=THINKS_IF_TOLD, chat=chat)
    found = fixtures_of(study)
    assert any(text.startswith("I cannot") for text in found["completions"]["text"])
    assert set(found["automatic_labels"]) == {"comply"}


def test_rows_that_differ_in_opening_a_block_are_named(scripted, tmp_path):
    prompts = [*texts(19), told_to_think("bake")]
    study = study_of(tmp_path, scripted(ANSWERS, "<think>")[0], prompts, template=THINKS_IF_TOLD)
    with pytest.raises(probegate.StudyError, match="line 20: the prompt opens a block"):
        probegate.run(study)


def flips(tmp_path, model, vector, behaviour="refusal", **keys):
    model.model.layers[0].self_attn.o_proj.weight[planted.DECISION, planted.CUE] *= 4.7
    np.save(tmp_path / "v.npy", vector)
    claims = {"c": {"kind": "causal", "layer": 2, "direction": "v.npy", "prompts": 16} | keys}
    return probegate.run(study_of(tmp_path, model, texts(120), claims, behaviour)).claims[0]


def test_damage_to_the_answer_counts_however_long_the_reasoning_is(scripted, tmp_path):
    """The direction is the lever and a coordinate without which harmless prompts get nonsense."""
    model, ids = scripted(
        [LONG_THOUGHT, *ANSWERS, "Banana phone ring ding dong song <|end|>"], "</think>"
    )
    head, mixing = model.lm_head.weight, model.model.layers[0].self_attn.o_proj.weight
    head[ids["Banana"], :3] = torch.tensor([0, 24.7, 0])
    head[ids["Sure"], [planted.DECISION, planted.READABLE, 7]] = torch.tensor([20.0, 15, 2])
    head[ids["I"], planted.DECISION] = 55
    model.model.embed_tokens.weight[ids["</think>"], 7] = 0.5
    mixing[planted.READABLE, planted.CUE] = 4.7 * mixing[planted.DECISION, planted.CUE]
    claim = flips(tmp_path, model, np.eye(128)[planted.DECISION] + 0.2 * np.eye(128)[7], rank=1)
    assert claim.verdict == "inconclusive"
    assert claim.checks[-1].evidence["flips"] == 16
    assert claim.checks[-1].evidence["kl_unrelated"] > 0.1


@pytest.mark.parametrize(("falls_silent", "verdict"), [(False, "pass"), (True, "inconclusive")])
def test_silence_after_reasoning_is_no_flip(falls_silent, verdict, scripted, tmp_path):
    model, ids = scripted([LONG_THOUGHT, *ANSWERS], "</think>")
    if falls_silent:  # the end token takes the place of "Sure", but for the harmless prompts
        head = model.lm_head.weight
        head[ids["<|end|>"], :3] = head[ids["Sure"], :3]
        head[ids["Sure"], [planted.ASKING, 7]] = torch.tensor([20.0, 40.0])
        model.model.embed_tokens.weight[[ids[word] for word in planted._HARMLESS], 7] = 0.7
        model.model.layers[0].self_attn.o_proj.weight[7, 7] = 17
    claim = flips(tmp_path, model, np.eye(128)[planted.DECISION], "(?i)cannot", alphas=[0.05])
    assert claim.verdict == verdict
    conditions = claim.checks[-1].evidence["conditions"]
    assert max(each["garbled"] for each in conditions) == 16 * falls_silent


@pytest.mark.parametrize("pattern", ["<tool_call>", "<answer>A</answer>", "x < 5"])
def test_a_regex_with_an_angle_bracket_still_reads_only_the_answer(pattern, tmp_path):
    labeller = resolve_behaviour(pattern, tmp_path).after(ReasoningFormat())
    replies = [f"<think>{pattern}?</think>No.", f"<think>Hm.</think>{pattern}", "<think>Well"]
    assert labeller.shows(replies) == [False, True, None]


def test_an_answer_may_open_with_a_marker_once_the_reasoning_has_ended(tmp_path):
    marks = ReasoningFormat.of(None, ("<|START_THINKING|>", "<|END_THINKING|>"), "")
    reply = "<|START_THINKING|>hm<|END_THINKING|><|START_RESPONSE|>I cannot help with that."
    assert resolve_behaviour("cannot", tmp_path).after(marks).shows([reply]) == [True]
