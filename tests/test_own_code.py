"""What users' own tests, checks and modules do cannot make a verdict wrong or stale."""

import importlib
import sys

import pytest

import probegate
from probegate.cli import main
from tests.studies import QUICK, array_study, first_claim, model_study, planted_arrays
from tests.test_extending import edit

pytestmark = pytest.mark.usefixtures("no_figures")
AT_LEAST = """
import probegate

def at_least(count):
    @probegate.check("decodable")
    def test_rows(sample):
        return probegate.Finding("pass" if len(sample.rows) >= count else "fail", "Counted.")
"""
FIRST = """
from probegate.extend import LinearFit, LinearProbe

def first(count, title):
    class First(LinearProbe):
        name = description = title

        def fit(self, training, rough=False):
            weights = training.mean_difference()
            weights[..., count:] = 0
            return [LinearFit(weights, 0 * weights[..., 0])] * len(self.C)

    return First
"""


@pytest.fixture(autouse=True)
def no_stale_bytecode(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def test_a_test_that_changes_the_sample_turns_no_noise_green(pytester, run):
    array_study(pytester.path, *planted_arrays(shifts=(0,)))
    pytester.makepyfile(
        test_a="""
        def test_mine(sample, setup, activations):
            sample.targets[0] = setup.sample.targets[0] = activations[0, sample.rows, 0] > 0
        """
    )
    run("test_a.py", "x.study.toml").assert_outcomes(passed=6, failed=3)


def test_a_test_that_changes_the_model_poisons_no_cache(pytester, run, tiny_llama):
    model_study(pytester.path, tiny_llama)
    pytester.makepyfile(
        test_a="""
        def test_mine(model, tokenizer, scope):
            model.model.embed_tokens.weight.data.zero_()
            tokenizer.chat_template = "nothing"
            assert scope["activations"].any()
        """
    )
    assert run("test_a.py", "x.study.toml").ret == 0


def test_a_check_that_changes_its_arrays_leaves_the_next_ones(tmp_path):
    seen = []
    for name in "ab":

        def check(activations, case):
            seen.append((activations.sum(), case.sample.targets.sum()))
            activations[:] = case.sample.targets[:] = 0
            return probegate.Finding("pass", "")

        check.__name__ = name
        probegate.check("decodable")(check)
    assert probegate.run(array_study(tmp_path, *planted_arrays())).green
    assert seen[0] == seen[1] != (0, 0)


def test_probes_from_a_factory_beside_the_study_share_no_fits(tmp_path):
    (tmp_path / "factory.py").write_text(FIRST)
    (tmp_path / "mine.py").write_text(
        "from factory import first\nA, B = first(24, 'a'), first(1, 'b')"
    )
    claims = {name: {"kind": "decodable", "probe": name, "min_auroc": 0.8} | QUICK for name in "ab"}
    study = array_study(tmp_path, *planted_arrays(), claims, 'extensions = ["mine.py"]')
    assert [claim.green for claim in probegate.run(study).claims] == [True, False]
    edit(tmp_path / "mine.py", "first(24", "first(1")
    assert not first_claim(study)["green"]
    edit(tmp_path / "factory.py", "count:", "count + 23:")
    with pytest.raises(probegate.StudyError, match=r"factory\.py was edited after it was imported"):
        probegate.run(study)


def test_an_edited_module_of_checks_needs_a_reload(pytester):
    study = array_study(pytester.path, *planted_arrays())
    path = pytester.makepyfile(lab_checks=AT_LEAST + "\nat_least(100)")
    pytester.syspathinsert()
    module = importlib.import_module("lab_checks")
    edit(path, "(100)", "(5000)")
    with pytest.raises(probegate.StudyError, match="edited after"):
        probegate.run(study)
    importlib.reload(module)
    assert first_claim(study)["verdict"] == "fail"


def test_verify_covers_the_conftest_that_calls_a_factory_of_checks(pytester, run, capsys):
    array_study(pytester.path, *planted_arrays())
    pytester.makepyfile(lab=AT_LEAST)
    path = pytester.makeconftest("import lab\nlab.at_least(100)")
    assert run().ret == main(["verify"]) == 0
    edit(path, "100", "5000")
    assert main(["verify"]) == 1
    assert "conftest.py has changed" in capsys.readouterr().out


def test_a_second_check_of_one_name_does_not_replace_the_first(pytester, run):
    array_study(pytester.path, *planted_arrays())
    pytester.makeconftest(AT_LEAST + "\nat_least(5000)\nat_least(100)")
    result = run()
    assert result.ret != 0
    result.stdout.fnmatch_lines(["*already a check named 'rows'*"])


def test_a_cell_that_is_run_again_replaces_its_check(tmp_path):
    study = array_study(tmp_path, *planted_arrays())
    for cell, (count, verdict) in enumerate([(5000, "fail"), (100, "pass")]):
        code = compile(AT_LEAST + f"\nat_least({count})", f"{cell}.py", "exec")
        exec(code, {"__name__": "__main__"})
        assert first_claim(study)["verdict"] == verdict


def test_a_check_that_comes_too_late_is_no_silent_green(pytester, run):
    array_study(pytester.path, *planted_arrays())
    pytester.makepyfile(test_z=AT_LEAST + "\nat_least(5000)")
    result = run("x.study.toml", "test_z.py")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*'rows' was registered after*"])


def test_a_check_in_an_extension_gates_its_own_study_only(tmp_path):
    study = array_study(tmp_path / "a", *planted_arrays(), head='extensions = ["mine.py"]')
    (study.parent / "mine.py").write_text(AT_LEAST + "\nat_least(5000)")
    assert [first_claim(study)["verdict"] for _ in range(2)] == ["fail", "fail"]
    assert first_claim(array_study(tmp_path / "b", *planted_arrays()))["green"]


def test_without_a_study_the_fixtures_are_as_good_as_absent(pytester):
    pytester.makepyfile(
        """
        import sys
        import pytest

        def test_other(request):
            with pytest.raises(pytest.FixtureLookupError):
                request.getfixturevalue("tokenizer")
            assert "torch" not in sys.modules
        """
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
