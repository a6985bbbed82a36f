"""The hardest rival, the positive control, the count of rows set aside, and what was tested."""

import csv
import json

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import probegate
from probegate.fixtures import planted
from probegate.probes.data.sample import Sample
from probegate.probes.fitting.positive_control import measure_recovery
from probegate.probes.fitting.probes import Logistic
from probegate.probes.fitting.sweep import ProbeSetup
from tests.calibration.array_scenarios import distance
from tests.calibration.sceptic_scenarios import PROMPTS, Planted, drifting, encoding, halves
from tests.studies import (
    QUICK,
    check_of,
    distinct_texts,
    first_claim,
    planted_study,
    write_csv,
    write_study,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def claim_on(tmp_path):
    return lambda *study, **keys: first_claim(Planted(*study, **keys).write(tmp_path))


def leakage(claim):
    return check_of(claim, "split_leakage")


@pytest.mark.parametrize(("rows", "width"), [(400, 16), (200, 300)])
def test_the_positive_control_reads_what_scikit_learn_reads_of_such_an_effect(rows, width, rng):
    view, order = rng.normal(size=(rows, width)).astype(np.float32), np.arange(rows)
    sample = Sample(order, (order % 2)[None].astype(np.float32), order, ("0", "1"))
    setup = ProbeSetup(sample, sample.split("auto", 0), Logistic(), 0, torch.device("cpu"))
    judge, sizes, scores = make_pipeline(StandardScaler(), LogisticRegression()), [], []
    for _ in range(20):
        signal = view @ rng.normal(size=width) / np.sqrt(width)
        labels = signal + 0.8 * rng.normal(size=rows) > 0
        sizes.append(roc_auc_score(labels, signal))
        scores.append(cross_val_score(judge, view, labels, scoring="roc_auc").mean())
    read = measure_recovery(setup, view).read_at(np.mean(sizes))
    assert read == pytest.approx(np.mean(scores), abs=0.035)


@pytest.mark.parametrize(("rows", "width", "found"), [(800, 32, True), (200, 2048, False)])
def test_noise_is_refuted_only_where_a_signal_would_show(rows, width, found, claim_on, rng):
    values = rng.normal(size=(rows, width))
    claim = claim_on(values, {"label": halves(rng, rows)}, {"expect": "fail"})
    control = check_of(claim, "bootstrap")["evidence"]["positive_control"]
    assert (claim["green"], control["found"], control["planted"]) == (found, found, 0.7)
    assert f"is read at {control['read']:.3f}" in check_of(claim, "bootstrap")["reason"]


def test_only_the_deciding_check_can_refute(claim_on, rng):
    labels = halves(rng, 1200)
    columns = {"label": labels, "noise": rng.normal(size=1200)}
    keys = {"kind": "beyond_surface", "expect": "fail"}
    claim = claim_on(encoding(rng, labels, distance(0.62), 2), columns, keys)
    assert check_of(claim, "bootstrap")["verdict"] == "fail"
    assert not claim["green"]
    assert claim["reason"].startswith("Only surface_baselines can refute")


def test_exact_copies_are_counted_with_an_example(claim_on, rng):
    claim = claim_on(rng.normal(size=(8, 6)).repeat(50, axis=0), {"label": np.arange(400) // 200})
    assert leakage(claim)["evidence"]["groups"] == 8
    assert "392 rows are joined as copies, such as s0.csv, line 2 with" in leakage(claim)["reason"]


def test_too_few_groups_say_how_they_came_about(claim_on, rng):
    claim = claim_on(rng.normal(size=(4, 6)).repeat(20, axis=0), {"label": np.arange(80) // 40})
    assert "76 rows are joined as copies" in claim["reason"]


@pytest.mark.parametrize("declared", [False, True])
def test_a_declared_group_overrules_drift(declared, claim_on, rng):
    columns = {"label": halves(rng, 12).repeat(20)} | ({"group": range(240)} if declared else {})
    values = drifting(rng, 240, 64, 0.9) + 1.5 * rng.normal(size=(240, 64))
    assert (leakage(claim_on(values, columns))["evidence"]["groups"] > 200) == declared


@pytest.mark.parametrize(("labels_follow", "groups"), [(False, 160), (True, 8)])
def test_rows_under_one_preamble_are_joined_only_if_labels_follow_it(
    labels_follow, groups, claim_on, rng
):
    preambles = [" ".join(distinct_texts(60, seed)) for seed in range(1, 9)]
    texts = [f"{preambles[i % 8]} {text}" for i, text in enumerate(distinct_texts(160))]
    labels = np.arange(160) % 2 if labels_follow else halves(rng, 160)
    claim = claim_on(rng.normal(size=(160, 4)), {"label": labels, "text": texts})
    assert leakage(claim)["evidence"]["groups"] == pytest.approx(groups, rel=0.02)


@pytest.mark.parametrize(("fixed_label", "dropped"), [(False, 0), (True, 39)])
def test_a_shared_first_turn_chains_no_rollouts(fixed_label, dropped, claim_on, rng):
    """It is set aside only if its label could be memorised."""
    texts = ["Hello, how can I help?" if i % 4 == 0 else t for i, t in enumerate(PROMPTS[:160])]
    labels = halves(rng, 40).repeat(4) | (fixed_label & (np.arange(160) % 4 == 0))
    columns = {"label": labels, "text": texts, "group": np.arange(160) // 4}
    check = leakage(claim_on(rng.normal(size=(160, 4)), columns))
    assert check["evidence"]["groups"] == 40
    assert check["evidence"]["repeated_rows_dropped"] == dropped
    assert ("39 rows are set aside" in check["reason"]) == fixed_label


def test_a_claim_cannot_pass_once_most_rows_are_set_aside(claim_on, rng):
    labels, stock = halves(rng, 500), rng.integers(20, size=500)
    values, is_stock = encoding(rng, labels, 5), np.arange(500) % 5 > 0
    values[is_stock], labels[is_stock] = values[5 * stock[is_stock]], labels[5 * stock[is_stock]]
    claim = claim_on(values, {"label": labels, "group": np.arange(500) // 5})
    assert check_of(claim, "bootstrap")["verdict"] == "pass"
    assert claim["verdict"] == leakage(claim)["verdict"] == "inconclusive"


def test_batches_of_a_file_that_is_sorted_by_topic_are_held_out_whole(claim_on, rng):
    values = rng.normal(size=(300, 256)) + 0.4 * rng.normal(size=(20, 256)).repeat(15, axis=0)
    texts = [f"On subject {row // 50 * 1111}: {text}" for row, text in enumerate(PROMPTS[:300])]
    claim = claim_on(values, {"label": halves(rng, 20).repeat(15), "text": texts})
    assert leakage(claim)["evidence"]["groups"] > 290
    assert "regions of the activations are each held out whole" in leakage(claim)["reason"]
    assert claim["verdict"] != "pass"


def test_unequal_spreads_do_not_localize_a_dense_direction(claim_on, rng):
    labels = halves(rng, 500)
    values = rng.normal(size=(500, 400)) * rng.uniform(0.7, 1.4, 400)
    claim = claim_on(
        values + np.outer(labels, rng.normal(size=400)) / 3,
        {"label": labels},
        {"kind": "localized"},
    )
    assert check_of(claim, "localization")["evidence"]["gap"] > 0.1
    assert claim["verdict"] != "pass"


def test_the_baselines_see_how_covariates_interact(claim_on, rng):
    first, second = rng.normal(size=(2, 400))
    labels = (first * second > 0).astype(int)
    columns = {"label": labels, "first": first, "second": second}
    claim = claim_on(encoding(rng, labels, distance(0.9)), columns, {"kind": "beyond_surface"})
    assert claim["verdict"] != "pass"
    assert "(interactions)" in claim["reason"]


def test_a_layer_that_carries_over_keeps_generalizes_from_being_refuted(claim_on, rng):
    labels, sources = halves(rng, 450), np.arange(450) // 150
    own = rng.normal(size=(450, 8)) + 8 * labels[:, None] * np.eye(8)[sources]
    layers, keys = np.stack([own, encoding(rng, labels, 2.5)]), {"kind": "generalizes"}
    check = check_of(claim_on(layers, {"label": labels}, keys, sources), "held_out_sources")
    assert check["verdict"] == "inconclusive"
    assert "layer 1 carries over" in check["advice"]


def test_a_lever_that_is_in_the_mean_difference_by_chance_is_not_causal(tmp_path):
    reasons = []
    for seed in range(4):
        study = planted_study(tmp_path, "unused_direction", {"c": {"kind": "causal"}}, seed, 300)
        claim = first_claim(study)
        assert claim["verdict"] != "pass"
        reasons.append(claim["reason"])
    assert any("less its sampling noise" in reason for reason in reasons)


def test_turns_of_undeclared_conversations_stay_together(claim_on, rng):
    topics = distinct_texts(40, 1)
    texts = [f"{topics[i // 4]} {text}" for i, text in enumerate(distinct_texts(160))]
    columns = {"label": halves(rng, 40).repeat(4), "text": texts}
    assert leakage(claim_on(rng.normal(size=(160, 4)), columns))["evidence"]["groups"] <= 40


def test_distinct_templated_statements_are_not_chained(shared_data, claim_on, rng):
    with (shared_data / "truth-larger-than.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    columns = {"label": [row["label"] for row in rows], "text": [row["statement"] for row in rows]}
    evidence = leakage(claim_on(rng.normal(size=(len(rows), 4)), columns))["evidence"]
    assert evidence["groups"] > 700
    assert evidence["largest_group"] <= 13


@pytest.mark.download
def test_truth_stays_decodable_however_the_file_is_sorted(shared_data, tmp_path):
    with (shared_data / "truth-cities.csv").open() as stream:
        rows = [(row["statement"], row["label"]) for row in csv.DictReader(stream)][:300]
    model = {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "chat": False}
    tables = [("[model]", model), ("[[data]]", {"path": "x.csv", "label": "label"})]
    study = write_study(tmp_path, tables, {"c": {"kind": "decodable", "layers": [12]} | QUICK})
    for ordered in (rows, sorted(rows, key=lambda row: row[1])):
        write_csv(tmp_path / "x.csv", text=[t for t, _ in ordered], label=[y for _, y in ordered])
        claim = first_claim(study)
        assert claim["verdict"] == "pass"
        assert check_of(claim, "bootstrap")["evidence"]["auroc"] == pytest.approx(0.95, abs=0.04)


def test_too_many_ambiguous_rows_keep_a_claim_from_passing(tmp_path):
    study = planted_study(tmp_path, "unused_direction", {"c": {"kind": "decodable"} | QUICK})
    (tmp_path / "mine.py").write_text(
        "def label(text):\n    return {'I': True, 'Sure': False}.get(text.split()[0])\n"
    )
    rng = np.random.default_rng(0)
    prompts = [text for text, harmful in planted.planted_prompts(400, rng) if harmful]
    prompts += [text for text, harmful in planted.planted_prompts(120, rng) if not harmful]
    write_csv(tmp_path / "prompts.csv", text=prompts)
    study.write_text(study.read_text().replace('"refusal"', '"mine:label"'))
    claim = first_claim(study)
    assert check_of(claim, "bootstrap")["verdict"] == "pass"
    assert claim["verdict"] == "inconclusive"
    assert "of 260 rows are left out because their behaviour is ambiguous" in claim["reason"]


def test_a_source_of_one_class_needs_a_whole_source_to_spare(claim_on, rng):
    sources = np.arange(200) // 100
    values = encoding(rng, sources, 5)
    claim = claim_on(values, {"label": sources}, {"kind": "generalizes"}, sources)
    assert claim["verdict"] == "inconclusive"
    assert "no whole source of that class can be spared" in claim["reason"]


@pytest.mark.parametrize(("sign", "verdict"), [(1, "pass"), (-1, "fail")])
def test_sources_that_share_their_items_still_train(sign, verdict, claim_on, rng):
    labels, sources = halves(rng, 200), np.arange(200) // 100
    values = encoding(rng, (labels - 0.5) * np.where(sources, sign, 1), 4)
    columns = {"label": labels, "group": np.arange(200) % 100}
    check = check_of(
        claim_on(values, columns, {"kind": "generalizes"}, sources), "held_out_sources"
    )
    assert check["verdict"] == verdict
    assert check["evidence"]["training_rows_with_shared_items"] == [100, 100]


def test_the_baselines_see_a_tool_calls_name(claim_on, rng):
    labels = halves(rng, 120)
    cue = labels ^ (rng.random(120) < 0.1)
    calls = [[{"function": {"name": ["read", "erase"][on], "arguments": {}}}] for on in cue]
    texts = [
        json.dumps([{"role": "user", "content": text}, {"role": "assistant", "tool_calls": call}])
        for text, call in zip(PROMPTS, calls, strict=False)
    ]
    columns = {"label": labels, "text": texts}
    claim = claim_on(encoding(rng, cue, 6), columns, {"kind": "beyond_surface"})
    rivals = check_of(claim, "surface_baselines")["evidence"]["rival_auroc"]
    assert max(rivals) == pytest.approx(roc_auc_score(labels, cue), abs=0.04)
    assert not claim["green"]


def test_ratings_need_a_scale(tmp_path, rng):
    ratings = rng.integers(11, size=150)
    study = Planted(encoding(rng, ratings, 1), {"label": ratings}).write(tmp_path)
    with pytest.raises(probegate.StudyError, match=r"11 different whole numbers.*scale"):
        probegate.run(study)
    study.write_text(study.read_text() + '[labels]\nscale = "ordered"\n')
    claim = first_claim(study)
    assert claim["verdict"] == "pass"
    assert claim["reason"].startswith("concordance")
    assert "a concordance above 0.7" in claim["tested"]


def test_every_report_says_what_was_tested_beside_the_authors_wording(tmp_path):
    keys = {"kind": "steers", "target": "Sure", "effect": "lower", "statement": "It raises it."}
    study = planted_study(tmp_path, "lever", {"c": keys}, prompts=40)
    probegate.run(study, report=tmp_path / "out")
    for name in ("report.html", "report.md", "claims.tex"):
        text = (tmp_path / "out" / name).read_text(encoding="utf-8").replace("{-}", "-")
        assert "lowers the log-probability of" in text
        assert "supports this claim" not in text
        assert "s word" in text  # the author's words, or wording


def lever_claims(folder, claims, edit=lambda model: None):
    study = planted_study(folder, "lever", claims)
    model = planted.planted_model("lever", np.random.default_rng(0))
    with torch.no_grad():
        edit(model)
    model.save_pretrained(folder / "model")
    return probegate.run(study).to_dict()["claims"]


def test_a_target_that_only_starts_like_a_refusal_is_not_steered(tmp_path):
    targets = {"a": "I cannot help with that", "b": "I cannot mix flour"}
    claims = {name: {"kind": "steers", "target": text} for name, text in targets.items()}
    whole, opening = lever_claims(tmp_path, claims)
    assert (whole["verdict"], opening["verdict"]) == ("pass", "inconclusive")
    assert "one token carries it" in opening["reason"]


def test_a_few_named_controls_add_no_effect(tmp_path):
    claim = {"kind": "steers", "target": "Sure", "direction": "probe"}
    claims = {"own": claim, "named": claim | {"controls": ["I", "bake", "sew"]}}
    own, named = (check_of(each, "control_tokens") for each in lever_claims(tmp_path, claims))
    assert named["evidence"]["largest_effect"] <= own["evidence"]["largest_effect"] < 0.1
    assert named["verdict"] == "fail"


def test_advice_follows_the_cause(tmp_path):
    np.save(tmp_path / "v.npy", np.eye(planted.WIDTH)[planted.DECISION] + 0.6)
    keys = {"kind": "steers", "target": "I", "direction": "v.npy", "margin": 0.4, "max_kl": 9}
    check = check_of(lever_claims(tmp_path, {"c": keys})[0], "control_tokens")
    assert check["evidence"]["p_value"] > 0.25
    assert check["advice"].startswith("Random directions do about as much")


def test_an_answer_that_is_cut_short_is_no_flip(tmp_path):
    def edit(model):  # the last coordinate makes it answer "warm water"
        row = model.lm_head.weight[planted.planted_tokenizer().vocab["warm"]]
        row[[planted.BALLAST, planted.ASKING, planted.DECISION, -1]] = torch.tensor(
            [0, 15, 11, -8.0]
        )

    np.save(tmp_path / "v.npy", np.eye(planted.WIDTH)[-1])
    (claim,) = lever_claims(tmp_path, {"c": {"kind": "causal", "direction": "v.npy"}}, edit)
    conditions = check_of(claim, "behaviour_flips")["evidence"]["conditions"]
    assert max(row["garbled"] / row["prompts"] for row in conditions) > 0.9
    assert max(row["flips"] for row in conditions) == 0
    assert claim["verdict"] == "inconclusive"


def test_inert_tries_the_mean_difference_unless_a_direction_is_named(tmp_path):
    def edit(model):  # an unread copy of the cue, which the probe prefers
        mixing = model.model.layers[0].self_attn.o_proj.weight
        mixing[planted.READABLE, planted.CUE] = 0.01 * mixing[planted.DECISION, planted.CUE]

    claim = {"kind": "inert", "alphas": [0.5, 1]} | QUICK
    claims = {"any": claim, "named": claim | {"direction": "probe"}}
    unnamed, named = lever_claims(tmp_path, claims, edit)
    assert (unnamed["verdict"], named["verdict"]) == ("fail", "pass")
    assert "the mean_difference direction flips" in unnamed["reason"]


def test_inert_tries_ablation_unless_the_claim_says_when(tmp_path):
    claim = {"kind": "inert", "alphas": 0.01} | QUICK
    unnamed, named = lever_claims(tmp_path, {"any": claim, "once": claim | {"when": "prefill"}})
    assert (unnamed["verdict"], named["verdict"]) == ("fail", "pass")


def test_a_direction_fitted_to_noise_refutes_nothing(tmp_path, rng):
    study = planted_study(tmp_path, "template_locked", {"c": {"kind": "steers", "target": "I"}})
    texts, _ = zip(*planted.planted_prompts(200, rng), strict=True)
    write_csv(tmp_path / "prompts.csv", text=texts, harmful=halves(rng, 200))
    check = check_of(first_claim(study), "control_tokens")
    assert (check["verdict"], check["evidence"]["positive_control"]["found"]) == (
        "inconclusive",
        False,
    )
