"""probegate init, lock and verify."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import probegate
from probegate import scaffold
from probegate.checks.registry import load_study
from probegate.cli import main
from probegate.probes.models import loading
from probegate.verification import read_report
from tests.studies import QUICK, array_study, model_study, planted_arrays
from tests.tiny_models import save_tiny_model

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.usefixtures("no_figures")


def replace_in(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A green report on a local model."""
    folder = tmp_path / "project"
    save_tiny_model(folder / "model")
    probegate.run(model_study(folder, "model"), report=folder / "probe-report")
    monkeypatch.setattr(loading, "load_model", lambda *args: pytest.fail("loaded the model"))
    return folder


def verify(folder, capsys, *options):
    capsys.readouterr()
    status = main(["verify", str(folder / "probe-report"), *options])
    return status, "".join(capsys.readouterr())


def test_a_green_report_verifies_also_after_the_project_has_moved(project, tmp_path, capsys):
    assert str(tmp_path) not in (project / "probe-report" / "report.json").read_text()
    moved = project.rename(tmp_path / "moved")
    replace_in(moved / "x.study.toml", "[model]", "# a comment changes nothing\n[model]")
    assert verify(moved, capsys)[0] == 0


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("data.csv", "?,1", "?,0", "the data in data.csv has changed"),
        (
            "x.study.toml",
            "resamples",
            "min_auroc = 0.6\nresamples",
            "min_auroc was 0.7 and is now 0.6",
        ),
        ("x.study.toml", '"model"', '"other"', 'model.name was "model" and is now "other"'),
        (
            "x.study.toml",
            "[claims.d]",
            '[claims.e]\nkind = "decodable"\n[claims.d]',
            "claim e is not in",
        ),
        (
            "model/chat_template.jinja",
            "kind",
            "rude",
            "model model: chat_template.jinja has changed",
        ),
        (
            "probe-report/claims.tex",
            "{0.500}",
            "{0.900}",
            "claims.tex is missing, or does not match",
        ),
        (
            "probe-report/report.json",
            '"name": "permutation"',
            '"name": "x"',
            "permutation did not run",
        ),
        ("probe-report/report.json", "{", "", "is not a probegate report"),
    ],
)
def test_a_change_is_named(file, old, new, message, project, capsys):
    replace_in(project / file, old, new)
    status, output = verify(project, capsys)
    assert status == 1
    assert message in output


def test_changed_weights_are_named(project, capsys):
    save_tiny_model(project / "model", seed=1)
    assert verify(project, capsys) == (
        1,
        "NOT VERIFIED\n- x: model model: model.safetensors has changed\n",
    )


def test_a_hub_model_that_has_moved_on_is_named(tmp_path, tiny_llama, monkeypatch, capsys):
    def at(commit):
        snapshot = shutil.copytree(tiny_llama, tmp_path / commit)
        monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *args, **options: snapshot)

    at("aaa")
    probegate.run(model_study(tmp_path, "org/name"), report=tmp_path / "probe-report")
    assert verify(tmp_path, capsys)[0] == 0
    at("bbb")
    assert "org/name was at aaa, and is now at bbb" in verify(tmp_path, capsys)[1]


def test_a_report_made_on_another_model_verifies_only_as_that(tmp_path, tiny_llama, capsys):
    probegate.run(
        model_study(tmp_path, "org/name"), model=tiny_llama, report=tmp_path / "probe-report"
    )
    assert "not on 'org/name'" in verify(tmp_path, capsys)[1]
    assert verify(tmp_path, capsys, f"--probe-model={tiny_llama}")[0] == 0


def test_changed_activations_a_red_report_and_no_report(tmp_path, capsys):
    assert "no run has finished there" in verify(tmp_path, capsys)[1]
    rows, labels = planted_arrays()
    probegate.run(array_study(tmp_path, rows, labels), report=tmp_path / "probe-report")
    np.save(tmp_path / "acts.npy", rows[:1])
    assert verify(tmp_path, capsys) == (1, "NOT VERIFIED\n- x: acts.npy has changed\n")
    probegate.run(tmp_path / "x.study.toml", report=tmp_path / "probe-report")
    assert "claim x/d is not green" in verify(tmp_path, capsys)[1]


def test_changes_after_locking_show_in_every_report(tmp_path, capsys):
    claims = {name: {"kind": "decodable", "min_auroc": 0.999} | QUICK for name in ("a", "b")}
    study = array_study(tmp_path, *planted_arrays(), claims)
    assert main(["lock", str(study)]) == 0
    assert probegate.run(study).claims[0].registration.changes == []
    array_study(
        tmp_path, *planted_arrays(), {"a": claims["a"] | {"min_auroc": 0.7}}, head="seed = 5"
    )
    main(["lock", str(study)])  # must not cover the change up
    report = probegate.run(study, report=tmp_path / "probe-report")
    changes = ["seed was 0 and is now 5", "claims.a.min_auroc was 0.999 and is now 0.7"]
    assert report.claims[0].registration.changes == changes
    assert report.provenance[0]["dropped_claims"] == ["b"]
    for name in ("report.html", "report.md", "claims.tex"):
        text = (tmp_path / "probe-report" / name).read_text()
        assert "CHANGED since: seed was 0" in text
        assert "then dropped" in text
    assert "CHANGED since" in verify(tmp_path, capsys)[1]


def test_init_writes_a_valid_study_and_overwrites_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("refusal_prompts.csv").write_text("mine")
    assert main(["init"]) == 0
    assert "kept refusal_prompts.csv" in capsys.readouterr().out
    assert Path("refusal_prompts.csv").read_text() == "mine"
    study = Path("refusal.study.toml")
    assert load_study(study).study.marks == ("refusal_probes",)
    text = re.sub(r"(?m)^# (\[claims|(?!label)\w+ = )", r"\1", study.read_text())
    study.write_text(text)
    assert len(load_study(study).study.claims) == 5


def test_the_workflows_pass_actionlint_and_ours_is_the_starter(tmp_path):
    assert (ROOT / scaffold.WORKFLOW).read_text() == scaffold.workflow(".[dev]")
    scaffold.write_starter(tmp_path)
    actionlint = shutil.which("actionlint") or pytest.skip("actionlint is not installed")
    ours = (ROOT / ".github" / "workflows").glob("*.yml")
    subprocess.run([actionlint, tmp_path / scaffold.WORKFLOW, *ours], check=True)


@pytest.mark.parametrize("archive", sorted(ROOT.glob("tests/data/stored-by-*.zip")))
def test_what_earlier_releases_stored_still_opens(archive, tmp_path, capsys):
    """Each archive holds a study, its lock, and the report and probe that the release wrote."""
    shutil.unpack_archive(archive, tmp_path)
    assert main(["verify", str(tmp_path / "report")]) == 1
    assert capsys.readouterr().out.endswith(
        "other rules than this probegate's, and needs a new run\n"
    )
    assert read_report(tmp_path / "report").claims[0].checks[-1].evidence["auroc"] > 0.9
    probe = probegate.load_probe(tmp_path / "report" / "probes" / "x.d.json")
    assert probe.decide(probe.score_activations([[-3] * 4, [5] * 4])) == ["skip", "proceed"]
    # Without a manifest, nothing shows that the old files are probegate's to replace.
    folder = tmp_path / ("report" if (tmp_path / "report/.probegate-files").exists() else "new")
    again = probegate.run(tmp_path / "x.study.toml", report=folder)
    assert [claim.registration.changes for claim in again.claims] == [[]] * len(again.claims)
    assert main(["verify", str(folder)]) == 0
