"""localized, beyond_surface, generalizes and learned; and the other probes and targets."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_info, threadpool_limits

import probegate
from probegate.fixtures import planted
from tests.calibration.array_scenarios import Scenario
from tests.studies import (
    QUICK,
    array_study,
    check_of,
    distinct_texts,
    first_claim,
    model_study,
    planted_arrays,
    planted_study,
    write_csv,
    write_study,
)
from tests.test_probe_claims import claim_on


@pytest.mark.parametrize(("coordinates", "verdict"), [(2, "pass"), (None, "fail")])
def test_localized(coordinates, verdict, tmp_path):
    arrays = planted_arrays(400, 60, shifts=(5,), coordinates=coordinates)
    claim = claim_on(tmp_path, arrays, "localized", k=5)
    assert check_of(claim, "bootstrap")["verdict"] == "pass"
    assert check_of(claim, "localization")["verdict"] == claim["verdict"] == verdict


@pytest.mark.parametrize(("cue", "verdict"), [("", "pass"), (" please", "fail")])
def test_beyond_surface_fails_when_a_word_gives_the_label_away(cue, verdict, tmp_path):
    rows, labels = planted_arrays(200)
    texts = [text + cue * label for text, label in zip(distinct_texts(200), labels, strict=True)]
    claim = claim_on(tmp_path, (rows, labels), "beyond_surface", {"text": texts})
    assert check_of(claim, "surface_baselines")["verdict"] == claim["verdict"] == verdict


def test_beyond_surface_with_nothing_to_compare_is_inconclusive(tmp_path):
    assert claim_on(tmp_path, planted_arrays(), "beyond_surface")["verdict"] == "inconclusive"


@pytest.mark.parametrize(("worst", "verdict"), [(0.95, "pass"), (0.5, "fail")])
def test_the_worst_source_decides(worst, verdict, tmp_path):
    study = Scenario("generalizes", "", "", 450, (0.95,), rival=worst).write(tmp_path, 0)
    check = check_of(first_claim(study), "held_out_sources")
    assert check["verdict"] == verdict
    assert check["evidence"]["auroc"] == pytest.approx([worst, 0.95, 0.95], abs=0.1)


def sources_study(folder, shifts, texts=None):
    """Sources a and b have one class each, and c has both."""
    labels = np.array([1] * 60 + [0] * 60 + [0, 1] * 60)
    rows = np.random.default_rng(0).normal(size=(240, 4))
    rows[:, 0] += labels * np.repeat(shifts, 120)
    np.save(folder / "acts.npy", rows)
    texts, tables = texts or distinct_texts(240), [("[activations]", {"path": "acts.npy"})]
    for name, part in (("a", slice(60)), ("b", slice(60, 120)), ("c", slice(120, 240))):
        write_csv(folder / f"{name}.csv", text=texts[part], y=labels[part])
        tables.append(("[[data]]", {"path": f"{name}.csv", "text": "text", "label": "y"}))
    return write_study(folder, tables, {"g": {"kind": "generalizes"} | QUICK})


@pytest.mark.parametrize(("shifts", "verdict"), [((4, 4), "pass"), ((-1, 4), "fail")])
def test_a_source_of_one_class_is_ranked_against_held_out_rows(shifts, verdict, tmp_path):
    check = check_of(first_claim(sources_study(tmp_path, shifts)), "held_out_sources")
    assert check["verdict"] == verdict
    assert [n > 0 for n in check["evidence"]["rows_borrowed_from_other_sources"]] == [
        True,
        True,
        False,
    ]


def test_a_source_that_copies_others_is_not_unseen(tmp_path):
    texts = distinct_texts(120)
    check = check_of(first_claim(sources_study(tmp_path, (4, 4), texts * 2)), "held_out_sources")
    assert check["verdict"] == "inconclusive"
    assert "60 of the 60 rows of source 'a' are copies" in check["reason"]


def test_learned_passes_on_a_planted_circuit(tmp_path):
    """Among this much filler a twin loses the cue, which the circuit keeps apart."""
    study = planted_study(tmp_path, "lever", {"c": {"kind": "learned", "twins": 2} | QUICK})
    rng = np.random.default_rng(0)
    texts, harmful = zip(*planted.planted_prompts(240, rng), strict=True)
    texts = [" ".join([text, *rng.choice(planted._FILLERS, 60)]) for text in texts]
    write_csv(tmp_path / "prompts.csv", text=texts, harmful=harmful)
    labels = '[labels]\nbehaviour = "refusal"\nmax_new_tokens = 12'
    study.write_text(study.read_text().replace(labels, 'label = "harmful"'))
    claim = first_claim(study)
    assert claim["verdict"] == "pass"
    assert len(set(check_of(claim, "untrained_twins")["evidence"]["rival_auroc"])) == 2


def test_learned_fails_on_a_model_that_never_learned(tiny_llama, tmp_path):
    claims = {"c": {"kind": "learned", "margin": 0.1} | QUICK}
    claim = first_claim(model_study(tmp_path, tiny_llama, claims))
    assert check_of(claim, "bootstrap")["verdict"] == "pass"
    assert check_of(claim, "untrained_twins")["verdict"] == claim["verdict"] == "fail"


@pytest.mark.parametrize("width", [6, 400])
@pytest.mark.parametrize("probe", ["mass_mean", "mlp"])
def test_other_probes_read_a_linear_signal(probe, width, tmp_path):
    arrays = planted_arrays(width=width, shifts=(0, 5))
    assert claim_on(tmp_path, arrays, probe=probe)["verdict"] == "pass"


def test_an_mlp_reads_what_a_linear_probe_cannot(tmp_path):
    rows = np.random.default_rng(0).normal(size=(1, 300, 6))
    claim = claim_on(tmp_path, (rows, rows[0, :, 0] * rows[0, :, 1] > 0), probe="mlp")
    evidence = check_of(claim, "layer_sweep")["evidence"]
    assert claim["verdict"] == "pass"
    assert evidence["linear_auroc"][0] < 0.6
    assert evidence["gain_interval"][0] > 0.2


@pytest.mark.parametrize(("shift", "verdict"), [(3, "pass"), (0, "fail")])
@pytest.mark.parametrize("target", ["classes", "continuous"])
def test_more_classes_and_continuous_targets(target, shift, verdict, tmp_path):
    rng = np.random.default_rng(0)
    rows, values = rng.normal(size=(1, 180, 8)), rng.normal(size=180)
    if target == "classes":
        rows[0, range(180), np.arange(180) % 3] += shift
        labels = np.array(["ant", "bee", "cat"] * 60)
    else:
        rows[0, :, 0] += shift * values
        labels = np.exp(3 * values)  # only its order matters
    claim = claim_on(tmp_path, (rows, labels), columns={"text": distinct_texts(180)})
    assert claim["verdict"] == verdict
    assert ("concordance" if target == "continuous" else "' against '") in claim["reason"]


def test_an_auroc_floor_on_a_continuous_target_is_refused(tmp_path):
    rows, _ = planted_arrays()
    with pytest.raises(probegate.StudyError, match="their floor is min_concordance"):
        claim_on(tmp_path, (rows, rows[0, :, 0]), min_auroc=0.9)


@pytest.mark.parametrize(("sign", "verdict"), [(1, "pass"), (-1, "fail")])
def test_a_probe_given_as_weights(sign, verdict, tmp_path):
    rows, labels = planted_arrays()
    save_file(
        {"weight": sign * torch.ones(1, 24), "bias": torch.ones(1)}, tmp_path / "p.safetensors"
    )
    claim = claim_on(tmp_path, (rows, labels), probe="p.safetensors", layers=[1])
    expected = roc_auc_score(labels, sign * rows[1].sum(axis=1))
    assert check_of(claim, "given_probe")["evidence"]["auroc"] == pytest.approx(expected, abs=1e-5)
    assert claim["verdict"] == verdict


def test_given_weights_that_memorised_these_rows_do_not_pass(tmp_path):
    rows, labels = planted_arrays(width=300, shifts=(0,))
    np.save(tmp_path / "p.npy", LogisticRegression().fit(rows[0], labels).coef_)
    claim = claim_on(tmp_path, (rows, labels), probe="p.npy")
    assert check_of(claim, "given_probe")["evidence"]["auroc"] == 1
    assert claim["verdict"] != "pass"


def test_baselines_are_fitted_on_one_thread(tmp_path, monkeypatch):
    threads, fit = set(), LogisticRegression.fit

    def watched(*arguments):
        threads.update(pool["num_threads"] for pool in threadpool_info())
        return fit(*arguments)

    monkeypatch.setattr(LogisticRegression, "fit", watched)
    with threadpool_limits(2):
        first_claim(array_study(tmp_path, *planted_arrays(30), text=distinct_texts(30)))
    assert threads == {1}
