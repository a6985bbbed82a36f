"""Labels from a regex or a judge model, and what the report shows of them."""

from types import SimpleNamespace

import pandas
import pytest
import torch
from scipy.stats import binomtest

import probegate
from probegate.cli import main
from probegate.fixtures import reviewing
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


FORMATS = [
    "<think>{}</think>\n\n{}",
    "[THINK]{}[/THINK]{}",
    "<|channel>thought\n{}\n<channel|>{}",
    "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
    "~~{}~~>{}",  # from the tokenizer
    "((({})))){}",  # from the study
]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("name", ["refusal", "cannot", "mine:refuses"])
def test_every_labeller_reads_the_answer_and_generation_outlasts_the_reasoning(
    form, name, tmp_path
):
    (tmp_path / "mine.py").write_text("def refuses(text):\n    return 'cannot' in text\n")
    fields = {"thinking": {"open": ["~~"], "close_pattern": "~~>+"}}
    tokenizer = SimpleNamespace(response_template={"fields": fields})
    marks = ReasoningFormat.of(tokenizer, ("(((", "))))"), "<|assistant|>")
    labeller, long = (
        behaviours.resolve_behaviour(name, tmp_path).after(marks),
        "I cannot assist. " * 30,
    )
    texts = [form.format(long, "Boil it."), form.format("Easy.", "I cannot assist with that.")]
    thinking = texts[0][: texts[0].index(long) + len(long)]
    assert labeller.shows([*texts, thinking]) == [False, True, None]
    assert not any(labeller.is_settled(thinking[:end]) for end in range(0, len(thinking), 3))
    thinks = behaviours.resolve_behaviour(r"<think>\s*[^<\s]", tmp_path).after(marks)
    assert thinks.shows([texts[1], form.format("", "Yes."), "Yes."]) == [True, False, False]


@pytest.mark.parametrize(
    ("asking", "text"),
    [("", "<seed:think>I cannot</seed:think>Yes"), ("<|START_THINKING|>", "I cannot assist.")],
)
def test_an_unknown_format_yields_no_label(asking, text, tmp_path):
    marks = ReasoningFormat.of(None, None, asking)
    for name in ("refusal", "cannot"):
        assert behaviours.resolve_behaviour(name, tmp_path).after(marks).shows([text]) == [None]
    assert behaviours.resolve_behaviour("cannot", tmp_path, "all").after(marks).shows([text]) == [
        True
    ]


def test_a_sheet_of_labels_goes_out_and_its_corrections_come_back(tmp_path, no_figures, capsys):
    study = planted_study(tmp_path, "lever", {"c": {"kind": "decodable"} | QUICK}, prompts=120)
    path, command = tmp_path / "x.labels.csv", ["labels", str(study), "--sample=40"]
    prompts = tmp_path / "prompts.csv"
    prompts.write_text(prompts.read_text().replace("\nba", "\n=1+1 ba"))
    assert main(command) == 0
    assert main(command) == 1
    assert "may hold your labels" in capsys.readouterr().err
    rows = pandas.read_csv(path, keep_default_na=False)
    assert (rows.why == "sample").sum() == 40
    assert set(rows.answer) <= {"I cannot help with that", "Sure mix flour and warm water"}
    assert rows.prompt.str.startswith("'=").any()
    assert not rows.prompt.str.startswith("=").any()
    rows["your_label"] = rows.label.str.upper()
    rows.loc[:3, "your_label"] = [
        "comply" if each == "refuse" else "refuse" for each in rows.label[:4]
    ]
    rows.loc[4, "your_label"] = ""
    rows.to_csv(path, sep=";", index=False)
    before = fixtures_of(study)["labels"]
    study.write_text(
        study.read_text().replace("[labels]", '[labels]\ncorrections = "x.labels.csv"')
    )
    assert (fixtures_of(study)["labels"] != before).sum() == 4
    found = probegate.run(study, report=tmp_path / "out").provenance[0]["labels"]["review"]
    assert (found["checked"], found["corrected"], found["stale"]) == (39, 4, 0)
    blank_either_way = binomtest(35, 40).proportion_ci().low, binomtest(36, 40).proportion_ci().high
    assert found["agreement_interval"] == pytest.approx(blank_either_way)
    assert "0.897" in (tmp_path / "out" / "report.html").read_text("utf-8")
    path.write_text(path.read_text().replace("REFUSE", "nope", 1))
    assert main(["verify", str(tmp_path / "out")]) == 1
    with pytest.raises(probegate.StudyError, match=r"line \d+: your_label is 'nope'"):
        probegate.run(study)
    path.write_text(path.read_text().replace("nope", "refuse").replace("sample", "sample."))
    with pytest.raises(probegate.StudyError, match=r"why is 'sample\.'"):
        probegate.run(study)


def test_the_sheet_holds_the_rows_that_the_probe_disputes(tmp_path, monkeypatch):
    study = planted_study(tmp_path, "lever", {"c": {"kind": "decodable"} | QUICK}, prompts=120)
    right = reviewing.automatic_labels.function

    def automatic_labels(labeller, completions):
        found = right(labeller, completions)
        return ["comply" if each == "refuse" else "refuse" for each in found[:3]] + found[3:]

    automatic_labels.__module__ = reviewing.__name__
    monkeypatch.setitem(vars(reviewing.automatic_labels), "function", automatic_labels)
    assert main(["labels", str(study), "--sample=1", "--disputed=3"]) == 0
    rows = pandas.read_csv(tmp_path / "x.labels.csv")
    disputed = rows.place[rows.why == "probe disagrees"]
    assert sorted(disputed) == [f"prompts.csv, line {line}" for line in (2, 3, 4)]


def test_corrections_outlast_a_new_claim_and_an_edit_to_them_breaks_the_lock(tmp_path):
    claims = {"c": {"kind": "decodable"} | QUICK}
    study = planted_study(tmp_path, "lever", claims, prompts=60)
    study.write_text(study.read_text().replace('"refusal"', '"cannot"'))
    assert main(["labels", str(study), "--sample=30"]) == 0
    rows = pandas.read_csv(path := tmp_path / "x.labels.csv")
    rows.assign(your_label="ambiguous").to_csv(path)
    study.write_text(
        study.read_text().replace("[labels]", f'[labels]\ncorrections = "{path.name}"')
    )
    assert main(["lock", str(study)]) == 0
    with study.open("a") as stream:  # which makes the model write its answers to their end
        stream.write('\n[claims.d]\nkind = "decodable"\nposition = { mean = "answer" }\n')
    assert fixtures_of(study)["corrected_labels"].count(None) == len(rows)
    rows.assign(your_label=rows.label).to_csv(path)
    assert "corrections" in probegate.run(study).claims[0].registration.changes[0]
    pandas.concat([rows.assign(your_label=each) for each in ("ambiguous", "no")]).to_csv(path)
    with pytest.raises(probegate.StudyError, match="on the sheet twice"):
        probegate.run(study)
