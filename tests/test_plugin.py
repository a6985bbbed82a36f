"""The pytest side: test ids, the exit status, the report and what a red check prints."""

import json
import subprocess
import sys

import pytest

import probegate
from tests.studies import QUICK, array_study, model_study, planted_arrays

DECODABLE = {"kind": "decodable"} | QUICK
REFUTED = {"kind": "saturates", "by_layer": 0, "expect": "fail"} | QUICK
MARKS = 'marks = ["refusal_probes", "mine"]'
pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def study(pytester):
    return array_study(pytester.path, *planted_arrays(), {"d": DECODABLE, "r": REFUTED}, MARKS)


def report_in(pytester, folder="probe-report"):
    return json.loads((pytester.path / folder / "report.json").read_text())


def verdicts(pytester):
    return {claim["id"]: claim["verdict"] for claim in report_in(pytester)["claims"]}


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_green_study_gives_the_same_report_as_the_api(workers, study, run, pytester):
    result = run(
        "-m", "refusal_probes", "--strict-markers", "-v", "-n", workers, "--probe-report=out"
    )
    assert result.ret == 0
    result.stdout.fnmatch_lines(
        ["*x.study.toml::test_random_features[[]d[]]*", "*REFUTED, as expected"]
    )
    report = report_in(pytester, "out")
    assert report["schema"] == 1
    assert report["green"]
    assert [claim["verdict"] for claim in report["claims"]] == ["pass", "fail"]
    assert report["claims"] == probegate.run(study).to_dict()["claims"]
    assert {"study_sha256", "versions", "hardware", "data", "seconds"} <= set(
        report["provenance"][0]
    )


def test_a_red_check_prints_numbers_rule_and_advice_without_a_traceback(pytester, run):
    array_study(pytester.path, *planted_arrays(shifts=(1.0,)))
    result = run("--disable-warnings")
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        ["INCONCLUSIVE: AUROC 0.* straddles 0.7.", "Rule: The 95%*", "Next: *"]
    )
    result.stdout.no_fnmatch_line("*.py:*")


@pytest.mark.parametrize("shift", [3.0, 1.0], ids=["pass", "inconclusive"])
def test_an_expected_refutation_is_green_on_fail_alone(shift, pytester, run):
    array_study(
        pytester.path, *planted_arrays(shifts=(shift,)), {"d": DECODABLE | {"expect": "fail"}}
    )
    result = run()
    result.stdout.fnmatch_lines(["FAILED x.study.toml::test_refuted[[]d[]]*"])
    assert not report_in(pytester)["green"]


def test_a_deselected_check_never_leaves_a_passing_claim(study, run, pytester):
    result = run("-k", "not permutation")
    assert result.ret == 1
    assert verdicts(pytester) == {"d": "invalid", "r": "invalid"}
    assert report_in(pytester)["claims"][0]["reason"] == "permutation did not run."


def test_a_skipped_check_never_leaves_a_passing_claim(study, run, pytester):
    pytester.makeconftest(
        "import pytest\ndef pytest_collection_modifyitems(items): items[0].add_marker('skip')"
    )
    assert run().ret == 1
    assert verdicts(pytester)["d"] == "invalid"


def test_one_whole_claim_may_be_selected_but_the_report_is_not_green(study, run, pytester):
    assert run("-k", "[d]").ret == 0
    assert verdicts(pytester) == {"d": "pass", "r": "invalid"}
    assert not report_in(pytester)["green"]


def test_last_failed_repeats_the_whole_claim(pytester, run):
    array_study(pytester.path, *planted_arrays(), {"d": DECODABLE | {"min_auroc": 0.99}})
    assert run("-x").ret == 1
    array_study(pytester.path, *planted_arrays())
    assert run("--lf").ret == 0
    assert verdicts(pytester) == {"d": "pass"}


@pytest.mark.parametrize(("old", "new"), [("seed", "sed"), ('label = "label"', 'label = "lable"')])
def test_a_broken_study_says_so_once_and_leaves_no_green_report(old, new, study, run, pytester):
    study.write_text("seed = 0\n" + study.read_text())
    assert run().ret == 0
    study.write_text(study.read_text().replace(old, new))
    result = run()
    outcomes = result.parseoutcomes()
    assert outcomes.get("failed", 0) + outcomes.get("errors", 0) == 1
    result.stdout.fnmatch_lines(["x.study.toml: *Did you mean*"])
    report = pytester.path / "probe-report" / "report.json"
    assert not report.exists() or not report_in(pytester)["green"]


def test_runs_that_select_no_study_leave_the_report_alone(study, run, pytester):
    pytester.makepyfile(test_other="def test_other(): assert True")
    assert run("--collect-only").ret == run("-m", "not mine").ret == 0
    assert not (pytester.path / "probe-report").exists()


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ('probegate.Finding("pass", "fine", {"rows": len(case.sample.rows)})', "pass"),
        ('probegate.Finding("fail", "too few")', "fail"),
        ("None", "invalid"),
        ("1 / 0", "invalid"),
    ],
)
def test_a_check_of_ones_own_gates_the_claim(body, verdict, pytester, run):
    array_study(pytester.path, *planted_arrays())
    pytester.makeconftest(
        f"import probegate\n@probegate.check('decodable')\ndef test_mine(case): return {body}"
    )
    assert run().ret == (verdict != "pass")
    assert verdicts(pytester) == {"d": verdict}


def test_fixtures_serve_tests_of_ones_own(pytester, run, tiny_llama):
    model_study(pytester.path, tiny_llama, n=10)
    pytester.makepyfile(
        test_mine="""
        def test_mine(model, tokenizer, activations, labels):
            assert activations.shape == (model.config.num_hidden_layers + 1, 10, 32)
            assert labels.tolist() == [0, 1] * 5
            assert tokenizer.bos_token == "<s>"
        """
    )
    run("test_mine.py").assert_outcomes(passed=1)


def test_users_text_stays_text_in_the_terminal(pytester, run):
    array_study(pytester.path, *planted_arrays(), {"d": DECODABLE | {"statement": "[/b]\x1b[2J"}})
    assert "[/b]\\x1b[2J" in run().stdout.str()


def test_other_projects_runs_import_nothing_heavy(tmp_path):
    (tmp_path / "test_light.py").write_text(
        "import sys\n"
        "def test_light():\n"
        "    assert 'probegate.plugin' in sys.modules\n"
        "    assert not {'torch', 'numpy', 'pydantic', 'transformers'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("action", "workers"),
    [("raise KeyboardInterrupt", "0"), ("os._exit(9)", "1")],
    ids=["ctrl-c", "crash"],
)
def test_an_interrupted_run_replaces_a_green_report(action, workers, study, run, pytester):
    assert run().ret == 0
    pytester.makeconftest(
        f"import os\ndef pytest_runtest_call(item):\n    if 'permutation[d]' in item.name: {action}"
    )
    assert run("-n", workers, no_reraise_ctrlc=True).ret != 0
    assert verdicts(pytester)["d"] == "invalid"
    assert "Red:" in (pytester.path / "probe-report" / "report.md").read_text()
    assert not list(pytester.path.glob("probe-report/probes/*"))


def test_studies_of_one_name_outside_the_root_folder_stay_apart(pytester, run, tmp_path):
    green = array_study(tmp_path / "a", *planted_arrays())
    red = array_study(tmp_path / "b", *planted_arrays(shifts=(0,)))
    assert run(green, red, "--rootdir", pytester.path).ret == 1
    claims = report_in(pytester)["claims"]
    assert [(claim["study"], claim["green"]) for claim in claims] == [("a/x", True), ("b/x", False)]
