"""The gate is green only on all that was found, and `verify` covers all that decided."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import probegate
from probegate import verification
from probegate.cli import main
from probegate.probes.models import language_model
from tests.studies import array_study, first_claim, model_study, planted_arrays
from tests.tiny_models import save_tiny_model

CHECK = """
import probegate
@probegate.check("decodable")
def test_mine(case):
    return probegate.Finding({}, "Seen.")
"""
PASSING, FAILING = CHECK.format("'pass'"), CHECK.format("'fail'")

pytestmark = pytest.mark.usefixtures("no_figures")


def study_in(folder, mark="refusal_probes", name="x"):
    study = array_study(folder, *planted_arrays(shifts=(3,)), head=f'marks = ["{mark}"]')
    return study.rename(study.with_name(f"{name}.study.toml"))


def claims_in(pytester):
    report = json.loads((pytester.path / "probe-report" / "report.json").read_text())
    return {claim["study"]: claim for claim in report["claims"]}


@pytest.fixture
def verify(capsys, monkeypatch):
    def outcome(*options):
        """As a process of its own would, which has registered no check."""
        monkeypatch.setattr("probegate.checks.own_checks.registered", [])
        capsys.readouterr()
        return main(["verify", *options]), capsys.readouterr().out

    return outcome


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("conftest.py", FAILING, "../conftest.py has changed"),
        ("lab/limits.py", "VERDICT = 'fail'", "../lab/limits.py has changed"),
        ("a/conftest.py", "import lab.more", "../lab/more.py has checks that the report has not"),
        ("pytest.ini", "[pytest]\naddopts = -p lab.more", "more.py has checks"),
        ("lab/more.py", "# not imported", None),
        ("a/conftest.py", "LIMIT = 1  # with no check", None),
    ],
)
def test_verify_covers_own_checks(file, text, message, pytester, run, verify):
    study_in(pytester.path / "a")
    pytester.makepyfile(**{"lab/__init__": "from . import limits", "lab/more": PASSING})
    pytester.makepyfile(**{"lab/limits": "VERDICT = 'pass'"})
    pytester.makeconftest("import lab" + CHECK.format("lab.limits.VERDICT"))
    assert run().ret == 0
    (pytester.path / file).write_text(text)
    status, output = verify()
    assert status == (message is not None)
    assert (message or "Verified") in output


def test_verify_covers_what_a_label_function_imports(pytester, tiny_llama, verify):
    pytester.syspathinsert()
    pytester.makepyfile(
        mine="def label(text):\n    from parity import odd\n    return odd(text)",
        parity="def odd(text): return sum(map(ord, text)) % 2",
    )
    labels = {"behaviour": "mine:label", "max_new_tokens": 2}
    study = model_study(pytester.path, tiny_llama, labels=labels)
    record = probegate.run(study).provenance[0]
    file = verification.registry.load_study(study)
    assert list(verification.changes_in_code(record["code"], file)) == []
    pytester.makepyfile(parity="def odd(text): return True")
    assert list(verification.changes_in_code(record["code"], file)) == ["parity.py has changed"]


def test_verify_asks_for_a_new_run_under_other_rules(pytester, verify, monkeypatch):
    probegate.run(study_in(pytester.path), report="probe-report")
    monkeypatch.setattr(verification, "rules_version", lambda: "newer")
    assert "needs a new run" in verify()[1]


@pytest.mark.parametrize(
    ("broken", "workers"), [("x.study.toml", "0"), ("x.study.toml", "2"), ("conftest.py", "1")]
)
def test_a_study_that_does_not_load_makes_the_report_red(broken, workers, pytester, run, verify):
    study_in(pytester.path / "a")
    study_in(pytester.path / "b")
    (pytester.path / "b" / broken).write_text("sed = undefined")
    assert run("-n", workers).ret != 0
    claim = claims_in(pytester)["b/x"]
    assert claim["verdict"] == "invalid"
    assert "TOML" in claim["reason"] or "undefined" in claim["reason"]
    assert str(pytester.path) not in claim["reason"]
    assert verify()[0] == 1


@pytest.mark.parametrize(
    ("mark", "workers"), [("refusal_probe", "0"), ("Refusal_Probes", "0"), ("refusalprobes", "1")]
)
def test_a_mark_that_nearly_matches_is_an_error(mark, workers, pytester, run):
    study_in(pytester.path)
    study_in(pytester.path / "b", mark, "y")
    result = run("-m", "refusal_probes", "-n", workers)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*nearly matches*", "The gate is red: y/*"])
    assert not claims_in(pytester)["y"]["green"]


@pytest.mark.parametrize("mark", ["slow", "refusal_probes2", "refusal_probes_slow"])
def test_a_study_that_was_left_out_is_named(mark, pytester, run, verify):
    study_in(pytester.path)
    study_in(pytester.path / "b", mark, "y")
    pytester.makeini("[pytest]\nmarkers = refusal_probes_slow")
    result = run("-m", "refusal_probes")
    assert result.ret == 0
    texts = [
        (pytester.path / "probe-report" / f"report.{kind}").read_text() for kind in ("md", "html")
    ]
    for text in (*texts, result.stdout.str(), verify()[1]):
        assert "not selected for this run: y." in text


@pytest.mark.parametrize("option", ["--probe-cache", "--probe-report", "--probe-model"])
def test_no_spelling_of_an_option_drops_the_configuration(option, tmp_path):
    def collect(*words):
        command = [sys.executable, "-m", "pytest", "--collect-only", *words]
        return subprocess.run(command, cwd=tmp_path / "project", capture_output=True, text=True)

    for folder in ("project/inner", "outside"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "project" / "pytest.ini").write_text("[pytest]")
    assert f"Write {option}=VALUE" in collect(option, "../outside").stderr
    assert "configfile: pytest.ini" in collect(f"{option}=../outside").stdout
    assert "configfile: pytest.ini" in collect(option, "inner").stdout


def test_activations_that_change_during_a_run_poison_nothing(pytester, run):
    noise, labels = planted_arrays(shifts=(0,))
    study = array_study(pytester.path, noise, labels)
    np.save("good.npy", planted_arrays(shifts=(3,))[0])
    pytester.makeconftest(
        "import shutil\ndef pytest_runtest_teardown(item):\n"
        "    if 'split_leakage' in item.name: shutil.copy('good.npy', 'acts.npy')"
    )
    run().stdout.fnmatch_lines(["*acts.npy changed during the run*"])
    np.save("acts.npy", noise)
    assert first_claim(study)["verdict"] != "pass"


def test_weights_that_change_during_a_run_poison_nothing(tmp_path, monkeypatch, private_cache):
    study, capture = (
        model_study(tmp_path, save_tiny_model(tmp_path / "model")),
        language_model.capture,
    )

    def replacing(*arguments):
        other = save_tiny_model(tmp_path / "other", seed=1)
        (other / "model.safetensors").replace(tmp_path / "model" / "model.safetensors")
        return capture(*arguments)

    monkeypatch.setattr(language_model, "capture", replacing)
    with pytest.raises(probegate.StudyError, match=r"model\.safetensors changed during the run"):
        probegate.run(study)
    assert not list(private_cache.glob("activations/*/*.npz"))


def test_options_that_cannot_apply_are_errors(pytester, run, verify, tiny_llama, tmp_path):
    study = study_in(pytester.path)
    assert run("--probe-cache=").ret == pytest.ExitCode.USAGE_ERROR
    with pytest.raises(probegate.StudyError, match="--probe-model cannot apply"):
        probegate.run(study, model=tiny_llama)
    probegate.run(study, report="probe-report")
    assert "cannot apply" in verify("--probe-model=other")[1]
    with pytest.raises(probegate.StudyError, match="names card 0, which the device cpu cannot"):
        probegate.run(model_study(tmp_path, tiny_llama, max_memory={"0": "1GB"}), device="cpu")


def test_a_run_on_another_model_is_marked_in_every_report(pytester, run, tiny_llama):
    model_study(pytester.path, "org/name")
    shutil.copytree(tiny_llama, "other")
    result = run("--probe-model=other")
    names = ["report.html", "report.md", "report.json", "claims.tex", "probes/x.d.json"]
    for text in [result.stdout.str(), *(Path("probe-report", name).read_text() for name in names)]:
        assert "Run on other, NOT on the study" in " ".join(text.split())


def test_two_studies_never_share_a_key_or_a_file(pytester, run):
    for number, name in enumerate(["a b", "a-b", "a_b"]):
        study_in(pytester.path / str(number), name=name)
    assert run().ret == 0
    lines = Path("probe-report/claims.tex").read_text().splitlines()
    keys = [line for line in lines if line.startswith(r"\pg@set{status:")]
    assert len(set(keys)) == len(list(Path("probe-report/probes").glob("*.json"))) == 3
    assert r"\pg@set{status:a-b/d}{PASS}" in keys


def test_a_check_applies_below_each_conftest_that_registers_or_imports_it(pytester, run):
    pytester.syspathinsert()
    pytester.makepyfile(common=PASSING.replace("mine", "common"))
    for folder, text in {
        "a": FAILING,
        "b": PASSING,
        "c": "import common",
        "d": "",
        "e": "import common",
    }.items():
        study_in(pytester.path / folder)
        (pytester.path / folder / "conftest.py").write_text(text)
    run().stdout.fnmatch_lines(["The gate is red: a/x/d. *"])
    last = [claim["required_checks"][-1] for claim in claims_in(pytester).values()]
    assert last == ["mine", "mine", "common", "bootstrap", "common"]


@pytest.mark.parametrize("module", ["theirs", "conftest", "tests_here/conftest"])
def test_another_projects_fixtures_keep_their_names(module, pytester, run):
    study_in(pytester.path / "tests_here")
    pytester.syspathinsert()
    fixture = "import pytest\n@pytest.fixture(scope='session')\ndef labels(): return 7"
    test = "def test_it(labels, probe_labels): assert (labels, len(probe_labels)) == (7, 120)"
    pytester.makepyfile(**{module: fixture, "tests_here/test_theirs": test})
    run("tests_here/test_theirs.py", *["-p", module] * (module == "theirs")).assert_outcomes(1)
