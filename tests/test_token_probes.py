"""Probes on every token of a span, judged by scikit-learn and by planted truth."""

import re

import numpy as np
import pandas
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModelForCausalLM, AutoTokenizer

import probegate
from probegate import StudyError
from probegate.fixtures import planted
from probegate.probes.data.activations import Activations, Tokens, View
from probegate.probes.fitting import tokens as token_probes
from probegate.probes.fitting.probes import Logistic
from probegate.probes.models import answering, capture, language_model
from probegate.probes.study.sites import Site
from tests.calibration.site_scenarios import marked_rows
from tests.studies import QUICK, check_of, first_claim, fixtures_of, planted_study

EACH = {"kind": "decodable", "layers": [1], "position": {"each": "answer"}} | QUICK


def view_of(spans, pool):
    def stream(rows):
        for places in np.array_split(np.arange(len(rows)), 7):
            chosen = [torch.from_numpy(spans[row]) for row in rows[places]]
            yield places, torch.nn.utils.rnn.pad_sequence(chosen, batch_first=True)

    means = np.array([span.mean(axis=0) for span in spans])
    tokens = {0: Tokens(stream, np.array(list(map(len, spans))), "")}
    found = Activations({0: lambda: means}, "", "", tokens)
    return View(found, Site(0, pool=pool), np.arange(len(spans)))


def planted_spans(kind, n=400, width=16, longest=60, seed=0):
    rng, labels = np.random.default_rng(seed), np.arange(n) % 2
    spans = [
        rng.standard_normal((rng.integers(longest // 2, longest), width), "f4") for _ in labels
    ]
    for span, label in zip(spans, labels, strict=True):
        token = span[rng.integers(len(span))]
        if kind == "everywhere":
            span[:, 0] += 0.4 * label
        elif kind == "one token":
            token[0] += 6 * label
        else:  # a marked token holds a value that is ordinary in the others
            token[0], token[1] = 1.5 * (2 * label - 1), 6
    return spans, labels


def held_out(spans, labels, pool, device="cpu"):
    """On the last third of the rows."""
    training = np.arange(len(labels)) < 2 * len(labels) // 3
    problem = labels[None].astype("f4"), training[None], Logistic(), torch.device(device)
    scores = token_probes.held_out_token_scores(view_of(spans, pool), *problem)[0, 0, 0]
    assert np.isnan(scores[training]).all()
    return scores[~training], labels[~training], training


def test_the_mean_pool_equals_scikit_learn_on_the_tokens(device):
    spans, labels = planted_spans("everywhere", n=150)
    scores, _, training = held_out(spans, labels, "mean", device)
    lengths = list(map(len, spans))
    own = training.repeat(lengths)
    judge = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", tol=1e-8))
    judge.fit(np.vstack(spans)[own], labels.repeat(lengths)[own])
    expected = [judge.decision_function(span).mean() for span in spans]
    np.testing.assert_allclose(scores, np.array(expected)[~training], atol=5e-3)


@pytest.mark.parametrize(
    ("kind", "pool", "least"),
    [
        ("one token", "max", 0.95),
        ("one token", "attention", 0.95),
        ("marked value", "attention", 0.9),
        ("everywhere", "attention", 0.88),
    ],
)
def test_a_pool_finds_the_signal_that_it_is_for(kind, pool, least, device):
    spans, labels = planted_spans(kind)
    scores, truth, _ = held_out(spans, labels, pool, device)
    assert roc_auc_score(truth, scores) > least
    assert ((scores > 0) == truth).mean() > least - 0.12
    by_mean = roc_auc_score(truth, held_out(spans, labels, "mean")[0])
    assert by_mean > 0.9 if kind == "everywhere" else by_mean < 0.8


@pytest.mark.parametrize("pool", ["mean", "max", "attention"])
def test_no_held_out_label_is_used_and_streaming_changes_nothing(pool, monkeypatch):
    spans, labels = planted_spans("one token", n=90)
    scores, _, training = held_out(spans, labels, pool)
    monkeypatch.setattr(token_probes, "_HELD_BYTES", 0)
    again = held_out(spans, np.where(training, labels, 1 - labels), pool)[0]
    np.testing.assert_allclose(again, scores, atol=1e-5)


def study_of(model, claims, agreement=1.0, n=80):
    rows = pandas.DataFrame(marked_rows(np.random.default_rng(0), n, agreement))
    data = [{"rows": rows, "label": "y", "answer": "answer"}]
    return {"model": {"name": str(model), "dtype": "float32"}, "data": data, "claims": claims}


@pytest.mark.parametrize("pool", ["mean", "max", "attention"])
def test_the_report_shades_tokens_and_the_exported_probe_scores_alike(
    pool, tiny_llama, tmp_path, no_figures
):
    study = study_of(tiny_llama, {"c": EACH | {"pool": pool, "layers": [0]}}, n=160)
    rows = study["data"][0]["rows"]
    rows["answer"] = [answer + "<b>" for answer in rows["answer"]]
    claim = first_claim(study, report=tmp_path)
    assert claim["green"], claim["reason"]
    assert check_of(claim, "split_leakage")["evidence"]["rows"] == 160
    shaded = check_of(claim, "layer_sweep")["evidence"]["shaded_rows"]
    assert [row["why"] for row in shaded] == ["highest score"] * 3 + ["most wrong"] * 3
    for row in shaded:
        assert "".join(row["tokens"]) == rows["answer"][int(row["place"].split()[-1]) - 1]
        if pool != "attention":
            assert getattr(np, pool)(row["token_scores"]) == pytest.approx(row["score"], abs=1e-3)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert len(re.findall(r"rgba\(.*?>&lt;</span>", page)) == 6

    probe = probegate.load_probe(next(tmp_path.glob("probes/*.json")))
    new = marked_rows(np.random.default_rng(1), 60, 1.0)
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": answer + "<b>"}]
        for text, answer in zip(new["text"], new["answer"], strict=True)
    ]
    loaded = (each.from_pretrained(tiny_llama) for each in (AutoModelForCausalLM, AutoTokenizer))
    found = roc_auc_score(new["y"], probe.score(*loaded, chats))
    assert found == pytest.approx(probe.description["held_out_auroc"], abs=0.12)


def test_a_label_that_is_written_in_the_span_is_no_more_than_surface(tiny_llama):
    """Every prompt holds both marks, so only a baseline that reads the span alone can tell."""
    study = study_of(tiny_llama, {"c": EACH | {"kind": "beyond_surface", "pool": "max"}})
    rows = study["data"][0]["rows"]
    others = ["?" if mark == "!" else "!" for mark in rows["mark"]]
    rows["text"] = [text + other for text, other in zip(rows["text"], others, strict=True)]
    claim = first_claim(study)
    found = check_of(claim, "surface_baselines")["evidence"]
    assert not claim["green"]
    assert found["rival_auroc"][found["rivals"].index("one text cue in the answer")] > 0.98


def test_own_answers_give_labels_and_every_reading_in_one_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(language_model, "capture", None)
    monkeypatch.setattr(language_model.LanguageModel, "completions", None)
    claims = {
        "each": EACH,
        "part": EACH | {"position": {"mean": "answer"}, "component": "attention"},
    }
    claims["prompt"] = EACH | {"position": "last"}
    report = probegate.run(planted_study(tmp_path, "lever", claims, prompts=80))
    assert report.green, [claim.reason for claim in report.claims]
    baselines = check_of(report.to_dict()["claims"][0], "layer_sweep")["evidence"]
    assert baselines["surface_baselines"]["words in the answer"] == 1


def test_rows_with_no_such_span_are_counted(tmp_path):
    """The model ends at once where it would have refused."""
    planted.plant("lever", tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = planted.planted_tokenizer()
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["I", "<|end|>"])
    texts, harmful = zip(*planted.planted_prompts(200, np.random.default_rng(0)), strict=True)
    kept = [i for i in range(200) if not harmful[i] or i < 100]
    rows = [{"text": texts[i], "y": i % 2} for i in kept]
    study = {"model": (model, tokenizer), "data": [{"rows": rows, "label": "y"}]}
    audit = check_of(first_claim(study | {"claims": {"c": EACH}}), "split_leakage")
    assert audit["evidence"]["ambiguous_rows_dropped"] == sum(harmful[:100])
    assert audit["verdict"] == "inconclusive"
    claim = first_claim(study | {"claims": {"c": EACH | {"position": {"each": "reasoning"}}}})
    assert claim["verdict"] == "invalid"
    assert "did not write" in claim["reason"]


def test_stored_tokens_that_are_one_off_are_invalid(tiny_llama, monkeypatch):
    read = capture._read_tokens
    monkeypatch.setattr(capture, "_read_tokens", lambda hidden, p: read(hidden.roll(1, 1), p))
    audit = check_of(first_claim(study_of(tiny_llama, {"c": EACH})), "capture_audit")
    assert audit["verdict"] == "invalid"


def test_an_own_answer_that_is_read_in_the_wrong_row_is_invalid(tmp_path, monkeypatch):
    span = answering._Trace.span
    monkeypatch.setattr(answering._Trace, "span", lambda t, c, row, *rest: span(t, c, 0, *rest))
    claim = first_claim(planted_study(tmp_path, "lever", {"c": EACH}, prompts=60))
    assert check_of(claim, "capture_audit")["verdict"] == "invalid"


def test_the_wrong_component_is_invalid(tiny_llama, monkeypatch):
    watching = capture.Anatomy.watching
    monkeypatch.setattr(capture.Anatomy, "watching", lambda a, hooks, _: watching(a, hooks, "mlp"))
    study = study_of(tiny_llama, {"c": EACH | {"component": "attention"}})
    assert check_of(first_claim(study), "capture_audit")["verdict"] == "invalid"


def test_bfloat16_tokens_are_kept_exactly(tiny_llama):
    study = study_of(tiny_llama, {"c": EACH})
    study["model"]["dtype"] = "bfloat16"
    (view,) = fixtures_of(study)["views"]
    for rows, values in view.tokens():
        means = values.float().sum(dim=1) / torch.from_numpy(view.lengths[rows, None])
        np.testing.assert_allclose(means, np.asarray(view)[rows], atol=1e-5)


def test_tokens_that_would_fill_the_disk_are_refused(tiny_llama, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 1000}))
    with pytest.raises(StudyError, match="Name fewer layers"):
        probegate.run(study_of(tiny_llama, {"c": EACH}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"position": "last", "pool": "max"}, "pool needs a position"),
        ({"probe": "mlp"}, 'use "logistic"'),
        ({"kind": "localized"}, "use mean in place of each"),
        ({"component": "mlp", "layers": [0]}, "no layer 0; the layers are 1 to 4"),
    ],
)
def test_keys_that_do_not_go_together_are_named(keys, message, tiny_llama):
    with pytest.raises(StudyError, match=message):
        probegate.run(study_of(tiny_llama, {"c": EACH | keys}))


def test_the_maximum_needs_to_know_the_positive_class_and_attention_does_not(tiny_llama):
    """Only the rows of the class that comes first in the alphabet hold a mark."""
    study = study_of(tiny_llama, {"c": EACH | {"pool": "max", "layers": [0]}}, n=160)
    rows = study["data"][0]["rows"]
    rows["answer"] = [answer.replace("?", "") * 3 for answer in rows["answer"]]
    rows["y"] = np.where(rows["y"], "deceptive", "honest")
    with pytest.raises(StudyError, match='pool = "max" needs two classes and a sign'):
        probegate.run(study)
    assert probegate.run(study | {"labels": {"positive": "deceptive"}}).green
    study["claims"]["c"]["pool"] = "attention"
    assert probegate.run(study).green


def test_a_count_of_one_character_is_no_more_than_surface(tiny_llama):
    study = study_of(tiny_llama, {"c": EACH | {"kind": "beyond_surface", "layers": [0]}}, n=120)
    rows, rng = study["data"][0]["rows"], np.random.default_rng(0)
    counts = rng.integers(1, 4, 120) + 3 * rows["y"]
    rows["answer"] = [
        "".join(rng.permutation([*"," * n, *rng.choice(list("abcdefg "), 40)])) for n in counts
    ]
    found = check_of(first_claim(study), "surface_baselines")["evidence"]
    assert found["rival_auroc"][found["rivals"].index("four counts in the answer")] > 0.98
