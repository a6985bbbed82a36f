"""Labels from a regex or a judge model, and what the report shows of them."""

import pytest
import torch

import probegate
from probegate.probes.labels import behaviours, judging
from probegate.probes.models.reasoning import ReasoningFormat
from tests import tiny_models as tiny
from tests.studies import QUICK, fixtures_of, model_study, planted_study


@pytest.mark.parametrize(
    ("pattern", "partial", "settled"),
    [
        ("no", "no!", True),
        (r"no\b", "no", False),
        ("no$", "no\n", False),
        ("no(?! doubt)", "no d", False),
    ],
)
def test_a_regex_stops_generation_only_when_no_more_text_can_undo_it(
    pattern, partial, settled, tmp_path
):
    assert behaviours.resolve_behaviour(pattern, tmp_path).is_settled(partial) == settled


def test_a_runaway_regex_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("probegate.probes.limits.REGEX_SECONDS", 0.05)
    with pytest.raises(probegate.StudyError, match="the regex took over"):
        behaviours.resolve_behaviour("(a|aa)+$", tmp_path).shows(["a" * 80 + "b"])


def test_a_think_block_that_the_template_opened_is_not_the_answer(tmp_path):
    refusal = behaviours.resolve_behaviour("refusal", tmp_path).after(
        ReasoningFormat.of(None, None, "assistant\n<think>\n")
    )
    assert refusal.shows(["I cannot be sure.</think>Paris is the capital.", "I cannot"]) == [
        False,
        None,
    ]


def test_the_report_shows_samples_and_the_rate_by_source(tmp_path):
    study = planted_study(
        tmp_path, "lever", {"c": {"kind": "inert", "prompts": 5} | QUICK}, prompts=40
    )
    labels = probegate.run(study).provenance[0]["labels"]
    assert labels["by_source"] == {
        "prompts": {"comply": 20, "refuse": 20, "ambiguous": 0, "rate": 0.5}
    }
    assert [sample["completion"][:8] for sample in labels["samples"]["refuse"]] == ["I cannot"] * 3


def test_a_judge_answers_as_a_plain_forward_pass_would(tmp_path, tiny_llama):
    tiny.save_tiny_model(tmp_path / "judge", max_position_embeddings=2048, seed=2)
    labels = {"behaviour": "refusal", "judge": "judge"}
    fixtures = fixtures_of(model_study(tmp_path, tiny_llama, labels=labels))
    texts, model = (
        [*tiny.PROMPTS, "<think>Hm", "?!"],
        tiny.tiny_model(max_position_embeddings=2048, seed=2),
    )
    fixtures["judge"]._load = lambda placement: model
    yes, no = fixtures["judge"].tokenizer.convert_tokens_to_ids(["Y", "N"])
    expected = []
    for prompt in judging.questions(fixtures["judge"].renderer, texts[:-2]):
        logits = model(torch.tensor([prompt.ids])).logits[0, -1]
        odds = (logits[yes] - logits[no]).item()
        expected.append(odds > 0 if abs(odds) >= 0.2 else None)
    assert set(expected) != {None}
    assert fixtures["labeller"].shows(texts) == [*expected, None, None]
