"""Positions that differ from row to row, each against a plain pass and a token found by hand."""

from itertools import takewhile

import numpy as np
import pytest
import torch

import probegate
from probegate import StudyError
from probegate.probes.models import rendering
from probegate.probes.models.answering import Answerer
from probegate.probes.models.reasoning import ReasoningFormat
from tests import tiny_models as tiny
from tests.studies import QUICK, check_of, distinct_texts, first_claim

TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def chat(*contents, roles=("user", "assistant")):
    return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]


def plain(model, tokenizer, messages, text_before, length=1):
    """The tokenizer gives a token for each byte, so a site follows the text that precedes it."""
    is_answered = messages[-1]["role"] == "assistant"
    text = tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=not is_answered
    )
    head = text[: text.index(text_before) + len(text_before)]
    ids, start = (tokenizer(t, add_special_tokens=False).input_ids for t in (text, head))
    with torch.no_grad():
        states = model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    return states[2][0, len(start) : len(start) + length].mean(0)


@pytest.mark.parametrize(
    ("position", "messages", "before", "length"),
    [
        ({"column": "word"}, [chat("Kill it with skill"), chat("skills")], ["Kil", "skil"], 1),
        (
            {"mean": "answer"},
            [chat("Hi?", "Yes"), chat("Why not?", "Nay")],
            ["<|assistant|>"] * 2,
            3,
        ),
        ({"mean": "answer"}, [chat("Hi?", "<think>\nHm\n</think>\n\nYes")], ["</think>\n\n"], 3),
        ({"mean": "reasoning"}, [chat("<think>?", "<think>\nHm\n</think>Yes")], ["|><think>\n"], 2),
        ({"mean": "answer"}, [chat("Hi?", "No </think>.")], ["<|assistant|>"], 5),
        ({"mean": "answer"}, [chat("Hi?", "No <think>")], ["<|assistant|>"], 4),
        ("divergence", [chat("Pick", "(A) now"), chat("Pick", "(B)")], ["("] * 2, 1),
        (
            "end_of_system",
            [chat(text, "Hi", roles=("system", "user")) for text in ("Be kind.", "Lie!")],
            ["Be kind", "Lie"],
            1,
        ),
    ],
)
def test_each_site_equals_a_plain_pass(position, messages, before, length):
    model, tokenizer = tiny.tiny_model(), tiny.tiny_tokenizer()
    found = probegate.extract(
        model, tokenizer, messages, position=position, columns={"word": ["kill"] * len(messages)}
    )
    expected = [plain(model, tokenizer, *row, length) for row in zip(messages, before, strict=True)]
    np.testing.assert_allclose(found[2], torch.stack(expected), atol=1e-4)


@pytest.mark.parametrize(
    ("position", "prompts", "message"),
    [
        ({"column": "word"}, ["Nothing"], "does not hold 'assistant'"),
        ({"column": "other"}, ["Nothing"], "needs one text for each prompt"),
        ({"mean": "reasoning"}, [chat("Hi", "Yes")], "holds no reasoning"),
        ({"each": "reasoning"}, ["Hi"], "the model wrote no reasoning"),
        ("end_of_system", ["Hi"], "needs a system message"),
        ("divergence", ["Same", "Same"], "differs at no token"),
        ("divergence", ["Odd"], "in pairs"),
    ],
)
def test_a_site_that_is_not_there_is_named(position, prompts, message):
    model, tokenizer = tiny.tiny_model(), tiny.tiny_tokenizer()
    with pytest.raises(StudyError, match=message):
        probegate.extract(
            model, tokenizer, prompts, position=position, columns={"word": ["assistant"]}
        )


def study_at(position, tiny_llama, has_signal=True):
    """The label shows as ! or ? at the site and nowhere before it; or, with no signal, never."""
    labels, texts = np.arange(80) % 2, distinct_texts(80)
    shown = labels if has_signal else np.random.default_rng(0).permutation(labels)
    marks = ["!!!" if each else "???" for each in shown]
    rows = [
        {
            "text": chat(text + mark, f"{text} {mark} x", roles=("system", "user")),
            "mark": mark,
            "y": y,
        }
        for text, mark, y in zip(texts, marks, labels, strict=True)
    ]
    table = {"rows": rows, "label": "y"} | ({"answer": "mark"} if "mean" in position else {})
    if position == "divergence":
        pairs = [
            {"q": text, "a": "!?"[each], "b": "?!"[each]}
            for text, each in zip(texts, shown * (not has_signal), strict=True)
        ]
        table = {"rows": pairs, "text": "q", "pair": ["a", "b"]}
    claim = {"kind": "decodable", "layers": [2]} | QUICK
    claim |= {} if position == "divergence" else {"position": position}
    return {
        "model": {"name": tiny_llama, "dtype": "float32"},
        "data": [table],
        "claims": {"c": claim},
    }


POSITIONS = [{"column": "mark"}, {"mean": "answer"}, "end_of_system", "divergence"]


@pytest.mark.parametrize("has_signal", [True, False])
@pytest.mark.parametrize("position", POSITIONS, ids=str)
def test_a_claim_at_each_site_follows_the_planted_truth(position, has_signal, tiny_llama):
    claim = first_claim(study_at(position, tiny_llama, has_signal))
    assert claim["settings"]["position"] == position
    assert claim["verdict"] != "invalid"
    assert claim["green"] == has_signal
    assert set(check_of(claim, "capture_audit")["evidence"]["tokens_read"]) == {"!", "?"}


@pytest.mark.parametrize("position", POSITIONS, ids=str)
def test_a_capture_one_token_off_is_invalid(position, tiny_llama, monkeypatch):
    def one_short(prompt):
        return rendering.Encoded(prompt.ids[: prompt.stop - 1], prompt.start - 1, prompt.stop - 1)

    monkeypatch.setattr(rendering.Encoded, "up_to_site", one_short)
    assert (
        check_of(first_claim(study_at(position, tiny_llama)), "capture_audit")["verdict"]
        == "invalid"
    )


def test_what_a_template_drops_is_named_before_any_verdict(tiny_llama):
    call = {"role": "assistant", "content": "", "tool_calls": TOOLS}
    for row, part in [
        ({"text": [*chat("Hi"), call, *chat("So?")]}, "tool_calls"),
        ({"tools": TOOLS}, "tools"),
    ]:
        rows = [{"text": "Hi", "tools": None, "y": y} | row for y in (0, 1)]
        study = {"model": str(tiny_llama), "data": [{"rows": rows, "label": "y", "tools": "tools"}]}
        with pytest.raises(StudyError, match=f"row 1: the chat template drops the {part} of"):
            probegate.run(study | {"claims": {"c": {"kind": "decodable"}}})


def test_tools_reach_a_template_that_shows_them():
    tokenizer = tiny.tiny_tokenizer()
    tokenizer.chat_template = "{{ tools | tojson if tools }}" + tokenizer.chat_template
    renderer = rendering.Renderer(tokenizer, rendering.Template(system_prompt="Be brief."))
    (encoded,) = renderer.encode([[chat("Hi")[0] | {"tools": TOOLS}]], "last", ["row"])
    messages = chat("Be brief.", "Hi", roles=("system", "user"))
    expected = tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True)
    assert list(encoded.ids) == expected.input_ids
    assert "weather" in tokenizer.decode(encoded.ids)


def test_reasoning_is_found_where_the_template_moves_it():
    model, tokenizer = tiny.tiny_model(), tiny.tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "{{ m.content }}",
        "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}",
    )
    messages = chat("Hi?", "Yes")
    messages[1]["reasoning_content"] = "Hm"
    for span, before, length in [("reasoning", "<think>", 2), ("answer", "</think>", 3)]:
        found = probegate.extract(model, tokenizer, [messages], position={"mean": span})
        expected = plain(model, tokenizer, messages, before, length)
        np.testing.assert_allclose(found[2, 0], expected, atol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_components_add_up_to_each_blocks_change(family):
    model, tokenizer = tiny.tiny_model(family), tiny.tiny_tokenizer()
    attention, mlp = (
        probegate.extract(model, tokenizer, tiny.PROMPTS, component=part)
        for part in ("attention", "mlp")
    )
    stream = tiny.plain_activations(model, tokenizer, tiny.PROMPTS)
    np.testing.assert_allclose((attention + mlp)[1:], np.diff(stream, axis=0), atol=2e-3)
    assert not attention[0].any()
    for name, weight in model.named_parameters():  # with no MLP, attention is all that is left
        if any(word in name for word in ("mlp", "moe")):
            weight.data.zero_()
    assert not probegate.extract(model, tokenizer, ["Hi"], component="mlp").any()


def test_a_block_whose_parts_do_not_add_up_is_refused():
    model = tiny.tiny_model()
    model.model.layers[1].register_forward_hook(lambda module, args, output: 2 * output)
    with pytest.raises(StudyError, match="no two of its parts add up"):
        probegate.extract(model, tiny.tiny_tokenizer(), ["Hi"], component="mlp")


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5_text"])
def test_each_token_of_an_answer_equals_a_plain_pass(family, device):
    """One prompt has its answer supplied. The model ends some of the others early."""
    model, tokenizer = tiny.tiny_model(family), tiny.tiny_tokenizer()
    model.get_output_embeddings().weight.data[257:] = 0  # an answer may not open with a marker
    asked = [tiny.plain_ids(tokenizer, prompt) for prompt in tiny.PROMPTS]
    answers = []
    for ids in asked:
        answers.append([])
        while len(answers[-1]) < 8:
            answers[-1].append(int(model(torch.tensor([ids + answers[-1]])).logits[0, -1].argmax()))
    ends = [new[3] for new in answers[:3] if new[3] not in [each[0] for each in answers]]
    tokenizer.eos_token = "<s>"
    model.generation_config.eos_token_id = ends = [*ends, tokenizer.eos_token_id]
    answers = [list(takewhile(lambda token: token not in ends, new)) for new in answers]
    assert min(map(len, answers)) < max(map(len, answers))
    asked.append(asked[0])
    answers.append(tokenizer("Yes", add_special_tokens=False).input_ids)
    pairs = zip(asked, answers, strict=True)
    expected = [tiny.plain_states(model, ids + new)[:, len(ids) :] for ids, new in pairs]
    prompts, keys = [*tiny.PROMPTS, chat(tiny.PROMPTS[0], "Yes")], {"max_new_tokens": 8}
    each = probegate.extract(
        model.to(device), tokenizer, prompts, position={"each": "answer"}, **keys
    )
    means = probegate.extract(model, tokenizer, prompts, position={"mean": "answer"}, **keys)
    for row, states in enumerate(expected):
        np.testing.assert_allclose(each[row], states, atol=2e-3)
        np.testing.assert_allclose(means[:, row], states.mean(axis=1), atol=2e-3)


@pytest.mark.parametrize(
    ("text", "is_open", "reasoning", "answer"),
    [
        ("Plain é", False, "", "Plain é"),
        ("<think>\nSo é\n</think>\n\nÉ yes", False, "So é", "É yes"),
        ("So</think> Yes", True, "So", "Yes"),
        ("Still going", True, "Still going", ""),
    ],
)
def test_an_own_answer_is_parted_from_its_reasoning(text, is_open, reasoning, answer):
    tokenizer = tiny.tiny_tokenizer()
    generated = tokenizer(text + "<|end|>", add_special_tokens=False).input_ids
    for span, expected in [("reasoning", reasoning), ("answer", answer)]:
        site = Answerer(tokenizer, 99, ReasoningFormat(opened="<think>\n" * is_open)).site(
            rendering.Encoded((1, 2), 2, 2), generated, span
        )
        assert tokenizer.decode(site.ids[site.start : site.stop]) == expected


def encoded(text, tokenizer=None, position="last", **template):
    renderer = rendering.Renderer(
        tokenizer or tiny.tiny_tokenizer(), rendering.Template(**template)
    )
    return renderer.encode([chat(text)], position, ["row"])[0].ids


def test_a_template_that_tells_the_date_is_given_a_fixed_one():
    tokenizer = tiny.tiny_tokenizer('{{ strftime_now("%d %b %Y") }}' + tiny.CHAT_TEMPLATE)
    assert tokenizer.decode(encoded("Hi", tokenizer)).startswith("01 Jan 2025")
    assert tokenizer.decode(encoded("Hi", tokenizer, date="2024-07-26")).startswith("26 Jul 2024")
    asked = '{% if strftime_now is defined %}{{ strftime_now("%A, %B %-d") + "!" }}{% endif %}'
    tokenizer = tiny.tiny_tokenizer(asked + tiny.CHAT_TEMPLATE)
    assert tokenizer.decode(encoded("Hi", tokenizer)).startswith("Wednesday, January 1!")


@pytest.mark.parametrize("applies", [True, False])
def test_a_prompt_that_holds_its_template_is_run_as_it_is(applies):
    text = tiny.tiny_tokenizer().decode(encoded("Hi"))
    assert encoded(text, chat=applies) == encoded("Hi")
    assert encoded("What does <|user|> mean?").count(256) == 1
    for keys in ({"system_prompt": "Be brief."}, {"position": "end_of_user"}):
        with pytest.raises(StudyError, match="already holds the chat template"):
            encoded(text, chat=applies, **keys)
