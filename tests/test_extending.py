"""Fixtures serve checks and tests alike, and one outside file adds a kind of claim or a probe."""

import inspect
import shutil
from pathlib import Path
from typing import get_type_hints

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import probegate
from probegate.checks import common, registry
from probegate.cli import main
from probegate.fixtures import labelling, probing, steering, study
from probegate.fixtures.scope import Fixture, Scope
from probegate.probes.store import keys
from probegate.probes.store.store import Store
from probegate.study_fixtures import declared
from tests.studies import (
    QUICK,
    array_study,
    check_of,
    fixtures_of,
    planted_arrays,
    planted_study,
    write_csv,
)
from tests.test_docs import ROOT, blocks

MINE = {"kind": "sharpens", "probe": "median", "margin": 0.1} | QUICK


def extended_study(folder, shifts=(0, 3, 3), claim=MINE):
    for code in blocks(ROOT / "docs" / "extending.md", "python"):
        (folder / code.split()[1]).write_text(code)
    head = 'extensions = ["sharpens.py", "median.py"]'
    return array_study(folder, *planted_arrays(shifts=shifts), {"mine": claim}, head)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_new_kind_and_a_new_probe_run_through_every_door(pytester, run, capsys):
    path, folder = extended_study(pytester.path), pytester.path / "probe-report"
    assert main(["lock", str(path)]) == 0
    run("-n", "2", "-v").stdout.fnmatch_lines(["*PASSED*test_sharpening?mine?*"])
    assert (folder / "figures" / "x.mine.sharpening.pdf").exists()
    assert (folder / "probes" / "x.mine.safetensors").exists()
    assert "A difference of class medians reads" in (folder / "report.html").read_text()
    assert "supported:x/mine:gain_lower" in (folder / "claims.tex").read_text()
    assert main(["verify"]) == 0
    edit(pytester.path / "median.py", "> 0.5", ">= 0.5")
    assert main(["verify"]) == 1
    assert "median.py has changed" in capsys.readouterr().out


def test_a_new_kind_can_be_red(tmp_path):
    (claim,) = probegate.run(extended_study(tmp_path, shifts=(3, 3))).claims
    assert [check.verdict for check in claim.checks[-2:]] == ["pass", "inconclusive"]


def test_a_new_probe_scores_as_numpy_does_and_an_edit_discards_its_fits(tmp_path):
    path = extended_study(tmp_path, claim=MINE | {"layers": [1]})
    fixtures = fixtures_of(path)
    x, y = np.asarray(fixtures["views"][0]), fixtures["sample"].targets[0]
    train, scores = fixtures["setup"].split.trainings[0], fixtures["held_out_scores"][0]
    x = (x - x[train].mean(0)) / x[train].std(0)
    high, low = (np.quantile(x[train & (y == c)], 0.5, axis=0, method="lower") for c in (1, 0))
    np.testing.assert_allclose(
        scores[~train], (x[~train] - (high + low) / 2) @ (high - low), atol=1e-3
    )
    edit(tmp_path / "median.py", "high, low = ", "low, high = ")
    np.testing.assert_allclose(fixtures_of(path)["held_out_scores"][0], -scores, atol=1e-3)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("median.py", '"median",', '"logistic",', "Median needs a name of its own"),
        ("sharpens.py", '["sharpens"]', '["decodable"]', "Sharpens needs a name of its own"),
        ("sharpens.py", "from typing", "from tping", "cannot load sharpens.py"),
        ("x.study.toml", '"median.py"', '"gone.py"', "cannot load gone.py"),
        ("x.study.toml", "margin", "margn", "Did you mean 'margin'"),
        ("x.study.toml", ', "median.py"', "", 'claims.mine.probe: use "logistic"'),
    ],
)
def test_a_slip_in_an_extension_is_named(file, old, new, message, tmp_path):
    path = extended_study(tmp_path)
    edit(tmp_path / file, old, new)
    with pytest.raises(probegate.StudyError, match=message):
        probegate.run(path)


def test_a_check_that_names_no_fixture_is_told_the_nearest(tmp_path):
    probegate.check("decodable")(lambda sampel: probegate.Finding("pass", ""))
    with pytest.raises(probegate.StudyError, match=r"no fixture 'sampel'\. Did you mean 'sample'"):
        probegate.run(array_study(tmp_path, *planted_arrays()))


def test_users_tests_get_the_checks_own_fixtures(pytester, run):
    claims = {name: {"kind": "decodable", "layers": [n]} | QUICK for n, name in enumerate("ab")}
    array_study(pytester.path, *planted_arrays(), claims)
    pytester.makepyfile(
        test_mine="""
        import pytest
        from sklearn.metrics import roc_auc_score

        seen = []

        @pytest.mark.parametrize("again", [0, 1])
        @pytest.mark.probe_study(claim="b")
        def test_scores(held_out_scores, probe_sample, sample, reader, claim, again):
            assert roc_auc_score(sample.targets[0], held_out_scores[0]) > 0.9
            assert claim.layers == (1,)
            held_out_scores[:] = 0
            assert (probe_sample.rows == sample.rows).all()
            seen.append(reader)
            assert seen[0] is reader

        def test_what_all_claims_share(sample, dataset):
            assert len(sample.rows) == len(dataset.examples) == 120

        def test_which_claim(sweep):
            pass
        """
    )
    result = run("test_mine.py")
    result.assert_outcomes(passed=3, errors=1)
    result.stdout.fnmatch_lines(["*name one of the claims ?'a', 'b'?*"])


def test_held_out_scores_give_the_reported_figure(tmp_path):
    claims = {"d": {"kind": "decodable", "split": "holdout"} | QUICK}
    path = array_study(tmp_path, *planted_arrays(400, shifts=(0, 1.5)), claims)
    fixtures, claim = fixtures_of(path), probegate.run(path).to_dict()["claims"][0]
    scores, labels = fixtures["held_out_scores"][0], fixtures["sample"].targets[0]
    tested = ~np.isnan(scores)
    assert tested.sum() == 60
    expected = roc_auc_score(labels[tested], scores[tested])
    assert check_of(claim, "bootstrap")["evidence"]["auroc"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", registry.KINDS)
def test_each_argument_is_a_pytest_fixture_of_the_type_that_it_is_given(kind):
    """mypy cannot see that link, since fixtures are passed by name."""
    shared = Scope([study, labelling, probing, steering])
    functions = Scope([registry.KINDS[kind]], shared)._functions
    values = [*vars(registry.KINDS[kind]).items(), *vars(common).items()]
    checks = [value for name, value in values if name.startswith("test_")]
    own = [value.function for _, value in values if isinstance(value, Fixture)]
    for function in checks + own + list(shared._functions.values()):
        for name, wanted in get_type_hints(function).items():
            if name in ("return", "claim", "scope", "loaded", "options", "trials", "variant_scope"):
                continue
            given = get_type_hints(functions[name])["return"]
            assert name in declared()
            is_narrowed = (
                inspect.isclass(wanted) and inspect.isclass(given) and issubclass(wanted, given)
            )
            assert given in (wanted, wanted | None) or is_narrowed, (function, name)


def test_a_study_needs_no_file_and_its_activations_may_be_in_memory(tmp_path, monkeypatch, capsys):
    values, labels = planted_arrays()
    expected = probegate.run(array_study(tmp_path, values, labels)).claims[0].checks
    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "rows.csv", y=labels)
    keys = {"data": [{"path": Path("rows.csv"), "label": "y"}], "activations": values}
    keys["claims"] = {"d": {"kind": "decodable"} | QUICK}
    assert probegate.run(keys, report="out").claims[0].checks == expected
    assert main(["verify", "out"]) == 1
    assert "given as a dict" in capsys.readouterr().out
    assert not probegate.run(keys | {"activations": values[:1]}).green
    with pytest.raises(probegate.StudyError, match="has 5 rows"):
        probegate.run(keys | {"activations": values[:, :5]})


@pytest.mark.parametrize(
    ("file", "old", "new", "is_kept"),
    [
        ("fitting/logistic.py", '"""', '"""Reworded. ', True),
        ("fitting/held_out.py", "# Squares", "# The squares", True),
        ("data/workbooks.py", "import ", "import os\nimport ", True),
        ("fitting/held_out.py", "1e-30", "1e-20", False),
        ("data/splits.py", "UNSCORED = -1", "UNSCORED = -2", False),
        ("kernels.py", "import ", "import os\nimport ", False),
    ],
)
def test_a_fits_key_follows_the_code_it_depends_on(file, old, new, is_kept, tmp_path, monkeypatch):
    shutil.copytree(keys._ROOT, tmp_path / "probes")
    monkeypatch.setattr(keys, "_ROOT", tmp_path / "probes")
    monkeypatch.setattr(keys, "_read", keys._read.__wrapped__)
    before, path = keys.code_version(keys._ROOT / "fitting/sweep.py"), keys._ROOT / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
    assert (keys.code_version(keys._ROOT / "fitting/sweep.py") == before) == is_kept


def test_a_librarys_version_is_in_the_keys_of_what_uses_it(monkeypatch):
    def versions():
        return [keys.code_version(keys._ROOT / "fitting" / n) for n in ("surface.py", "sweep.py")]

    before, real = versions(), keys.version
    monkeypatch.setattr(keys, "version", lambda name: real(name) + "1" * (name == "scikit-learn"))
    monkeypatch.setattr(keys, "_read", keys._read.__wrapped__)
    monkeypatch.setattr(keys, "_version", keys._version.__wrapped__)
    assert [old == new for old, new in zip(before, versions(), strict=True)] == [False, True]


def test_another_training_share_fits_other_directions(tmp_path, monkeypatch):
    path = planted_study(tmp_path, "lever", {"c": {"kind": "causal"}}, prompts=60)
    before = fixtures_of(path)["direction"]
    monkeypatch.setattr("probegate.probes.steering.setup._TRAINING_SHARE", 0.4)
    assert not np.allclose(fixtures_of(path)["direction"], before)


def test_what_a_key_cannot_see_is_refused():
    hidden = 3

    def closure() -> int:
        return hidden

    with pytest.raises(TypeError, match="cannot be part of a cache key"):
        Store().measure("x", closure)
    with pytest.raises(TypeError, match="cannot be part of a cache key"):
        keys.digest(object())
