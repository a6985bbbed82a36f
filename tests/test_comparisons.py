"""Variants, monitors, rivals and the transfer matrix, against scikit-learn and planted truth."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import probegate
from probegate import StudyError
from probegate.cli import main
from probegate.probes.models import language_model
from tests.calibration import comparison_scenarios as scenarios
from tests.calibration.sceptic_scenarios import Planted
from tests.studies import (
    QUICK,
    array_study,
    check_of,
    first_claim,
    fixtures_of,
    model_study,
    planted_arrays,
)
from tests.test_extending import edit
from tests.tiny_models import save_tiny_model

DECODABLE = {"kind": "decodable"} | QUICK
VARIANTS = """
[variants.own]
[variants.reseeded]
seed = 1
[variants.noise]
activations = { path = "noise.npy" }
"""


def varied(folder, claims, variants=VARIANTS):
    values, labels = planted_arrays()
    study = array_study(folder, values, labels, claims)
    np.save(folder / "noise.npy", values[:1])
    study.write_text(study.read_text() + variants)
    return study


def scenario(make, n, folder, kind, **keys):
    study = make(np.random.default_rng(0), n)
    return Planted(**vars(study) | {"claim": study.claim | {"kind": kind} | keys}).write(folder)


def test_each_variant_gives_what_a_study_of_its_own_would(tmp_path):
    claims = {"d": DECODABLE, "e": DECODABLE | {"variants": ["own"]}}
    report = probegate.run(varied(tmp_path, claims), report=tmp_path / "out")
    entries = [
        (claim["id"], claim["variant"], claim["green"]) for claim in report.to_dict()["claims"]
    ]
    assert entries == [
        ("d", "own", True),
        ("e", "own", True),
        ("d", "reseeded", True),
        ("d", "noise", False),
    ]
    alone = probegate.run(array_study(tmp_path / "alone", *planted_arrays(), head="seed = 1"))
    assert report.claims[2].checks == alone.claims[0].checks != report.claims[0].checks
    assert not report.green
    assert (tmp_path / "out/figures/x.d.variants.pdf").exists()
    assert (tmp_path / "out/probes/x.d.reseeded.json").exists()
    latex = (tmp_path / "out/claims.tex").read_text()
    assert "supported:x/d/own:auroc" in latex
    assert "supported:x/d/noise" not in latex
    assert "supported:x/d:" not in latex
    for name in ("claims.tex", "report.md", "report.html"):
        assert (tmp_path / "out" / name).read_text().count("(RED)") == 1


@pytest.mark.usefixtures("no_figures")
def test_the_gate_and_verify_cover_every_variant(pytester, run, capsys):
    rival = {"kind": "outperforms", "rival": {"variant": "noise"}} | QUICK
    varied(pytester.path, {"o": rival})
    assert run("-k", "own").ret == 0  # as with claims, the selection passes but verifies nothing
    assert main(["verify"]) == 1
    assert run().ret == main(["verify"]) == 0
    path = pytester.path / "probe-report/report.json"
    whole = json.loads(path.read_text())
    assert [claim["variant"] for claim in whole["claims"]] == ["own", "reseeded"]
    kept = [record for record in whole["provenance"] if record["variant"] != "reseeded"]
    path.write_text(json.dumps(whole | {"claims": whole["claims"][:1], "provenance": kept}))
    assert main(["verify"]) == 1
    assert "claim o/reseeded is not in the report" in capsys.readouterr().out
    path.write_text(json.dumps(whole))
    np.save("noise.npy", planted_arrays()[0])
    assert main(["verify"]) == 1
    assert "noise.npy has changed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["own"]', '["onw"]', "no variant 'onw'. Did you mean 'own'"),
        ("seed = 1", "sed = 1", "unknown key variants.reseeded.sed"),
        ("seed = 1", 'model = { name = "x" }', "only change a table that the study has"),
        ('"noise.npy"', '"gone.npy"', "variants.noise: no .npy"),
    ],
)
def test_a_slip_in_a_variant_is_named(old, new, message, tmp_path):
    study = varied(tmp_path, {"d": DECODABLE | {"variants": ["own"]}})
    edit(study, old, new)
    with pytest.raises(StudyError, match=message):
        probegate.run(study)


def test_models_of_different_depth_are_loaded_one_at_a_time(tmp_path, tiny_llama, monkeypatch):
    other = save_tiny_model(tmp_path / "other", "gpt2", num_hidden_layers=2)
    study = model_study(tmp_path, tiny_llama)
    tables = f'[variants.llama]\n[variants.gpt2]\nmodel = {{ name = "{other}", chat = false }}\n'
    study.write_text(study.read_text() + tables)
    models, load = [], language_model.LanguageModel.load

    def alone(model):
        assert not any("anatomy" in vars(each) for each in models)
        models.append(model)
        return load(model)

    monkeypatch.setattr(language_model.LanguageModel, "load", alone)
    report = probegate.run(study)
    assert report.green
    assert [(each["variant"], each["model"]["layers"]) for each in report.provenance] == [
        ("gpt2", 3),
        ("llama", 5),
    ]
    with pytest.raises(StudyError, match="variants name their models"):
        probegate.run(study, model=tiny_llama)
    edit(study, "chat =", "chatt =")
    with pytest.raises(StudyError, match=r"variants\.gpt2: unknown key model\.chatt"):
        probegate.run(study)


def test_the_matrix_equals_scikit_learns(tmp_path):
    rng = np.random.default_rng(0)
    values, labels = planted_arrays(360, 8, shifts=(2,))
    labels[240:] = 1 - labels[240:]
    sources = np.arange(360) // 120
    columns = {"label": labels, "group": rng.permutation(360)}
    study = Planted(values, columns, {"kind": "generalizes", "C": 1}, sources).write(tmp_path)
    evidence = check_of(first_claim(study), "held_out_sources")["evidence"]
    assert evidence["sources"] == ["s0", "s1", "s2"]
    for i, j in np.ndindex(3, 3):
        probe = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
        probe.fit(values[0, sources == i], labels[sources == i])
        expected = roc_auc_score(
            labels[sources == j], probe.decision_function(values[0, sources == j])
        )
        assert evidence["matrix"][i][j] == pytest.approx(expected, abs=0.08 if i == j else 0.002)
    for keys, verdict in [({"test": ["s1"]}, "pass"), ({}, "fail")]:
        study = Planted(values, columns, {"kind": "generalizes", "train": ["s0"]} | keys, sources)
        assert (
            check_of(first_claim(study.write(tmp_path)), "held_out_sources")["verdict"] == verdict
        )


def test_a_monitors_bounds_are_exact_and_its_threshold_ignores_the_tested_rows(tmp_path):
    study = scenario(scenarios.quiet_control, 900, tmp_path, "monitors")
    claim = first_claim(study)
    found = check_of(claim, "alarm_rates")["evidence"]
    assert claim["verdict"] == "pass"
    groups = found["control_groups"]
    assert 590 < groups <= 600
    alarms = binomtest(round(groups * found["false_positive_rate"]), groups).proportion_ci(0.9)
    assert found["false_positive_rate_interval"] == pytest.approx(list(alarms), abs=1e-6)
    fixtures = fixtures_of(study)
    setup, values = fixtures["setup"], np.load(tmp_path / "acts.npy")
    first = setup.sample.rows[setup.split.folds == 0]
    values[0, first] *= 0.5
    np.save(tmp_path / "acts.npy", values)
    again = fixtures_of(study)
    again._values |= {"setup": setup, "sample": setup.sample}
    before, after = (each["monitor"].alarms(slice(None)).thresholds for each in (fixtures, again))
    assert [old == new for old, new in zip(before, after, strict=True)] == [True] + [False] * 4


@pytest.mark.parametrize(
    ("make", "n", "verdict", "words"),
    [
        (scenarios.quiet_control, 420, "inconclusive", "It takes 299 control groups"),
        (scenarios.control_looks_positive, 900, "fail", "No threshold"),
    ],
)
def test_a_monitor_is_red_with_its_cause(make, n, verdict, words, tmp_path):
    check = check_of(first_claim(scenario(make, n, tmp_path, "monitors")), "alarm_rates")
    assert check["verdict"] == verdict
    assert words in check["reason"] + check["advice"]


def test_an_mlp_outperforms_a_linear_probe_only_where_the_label_is_not_linear(tmp_path):
    values = np.random.default_rng(0).normal(size=(400, 4))
    claims = {"o": {"kind": "outperforms", "probe": "mlp", "rival": {"probe": "logistic"}} | QUICK}
    for labels, is_green in [(values[:, 0] * values[:, 1] > 0, True), (values[:, 0] > 0, False)]:
        claim = first_claim(array_study(tmp_path, values, labels, claims, group=range(400)))
        assert claim["green"] == is_green
        assert claim["tested"].endswith('the same with probe = "logistic".')


def test_a_rival_must_differ_and_cannot_lose_by_a_faulty_capture(tmp_path, tiny_llama, monkeypatch):
    def study(**rival):
        claim = {"kind": "outperforms", "layers": [2], "rival": rival} | QUICK
        return model_study(tmp_path, tiny_llama, {"o": claim})

    with pytest.raises(StudyError, match="must differ"):
        probegate.run(study(layers=[2]))
    with pytest.raises(StudyError, match="rival: there is no layer 9"):
        probegate.run(study(layers=[9]))
    capture = language_model.capture

    def blank_inside(anatomy, prompts, reading):
        is_last = prompts[0].stop == len(prompts[0].ids)
        return (
            (rows, replace(each, means=each.means * is_last))
            for rows, each in capture(anatomy, prompts, reading)
        )

    monkeypatch.setattr(language_model, "capture", blank_inside)
    claim = first_claim(study(position="end_of_user"))
    assert check_of(claim, "rival_probe")["verdict"] == "pass"  # what the fault would have let by
    assert check_of(claim, "rival_capture")["verdict"] == claim["verdict"] == "invalid"
