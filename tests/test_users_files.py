"""Users' files are neither lost, nor leaked, nor misread."""

import errno
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from safetensors.numpy import save_file

import probegate
from probegate import scaffold
from probegate.cli import main
from probegate.probes.data.prompts import as_prompt
from probegate.probes.data.stored_activations import open_activations
from probegate.probes.files import file_hash
from tests.studies import (
    QUICK,
    array_study,
    dataset_of,
    first_claim,
    model_study,
    planted_arrays,
    write_csv,
)

pytestmark = pytest.mark.usefixtures("no_figures")
MESSAGES = [{"role": "system", "content": "It's\n{ok}"}, {"role": "user", "content": 'Say "hi"'}]


@pytest.fixture
def study(tmp_path):
    return array_study(tmp_path, *planted_arrays())


@pytest.mark.parametrize("after_a_run", [False, True])
@pytest.mark.parametrize("name", ["claims.tex", "report.md", "report.json", "probes/x.d.json"])
def test_a_report_never_replaces_a_file_of_the_users(name, after_a_run, study, tmp_path):
    out = tmp_path / "paper"
    (out / "probes").mkdir(parents=True)
    if after_a_run:
        probegate.run(study, report=out)
    with (out / name).open("a") as stream:
        stream.write("% my own work")
    with pytest.raises(probegate.StudyError, match=f"would replace {name}, which probegate did"):
        probegate.run(study, report=out)
    left = [file for file in out.rglob("[!.]*") if file.is_file()]
    assert left == [out / name]
    assert left[0].read_text().endswith("% my own work")


def test_pruning_spares_files_that_are_named_as_ours_are(study, private_cache):
    probegate.run(study)
    table = next(path for path in (private_cache / "measurements").iterdir() if path.is_dir())
    digest = "5d41402abc4b2a76b9719d911017c592"
    names = [f"activations/{digest}.npz", f"audits/{digest}/{digest}.npz", f"steering/{digest}"]
    names += [f"running/{digest}/notes", f"audits/{digest}.lock", table / f"{digest}.npz"]
    for file in (mine := [private_cache / name for name in names]):
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as stream:
            np.savez(stream, values=np.ones(3))
    assert main(["cache", "--prune", "0"]) == 0
    left = {file for file in private_cache.rglob("*") if file.is_file() and file.stat().st_size}
    assert left == set(mine)


def test_the_workflow_uploads_only_the_report_and_lets_torch_be_chosen(pytester, capsys):
    text = scaffold.workflow("")
    assert re.findall(r"uses: (.*)@", text) == [
        f"actions/{name}" for name in ("checkout", "setup-python", "upload-artifact")
    ]
    assert re.findall(r"path: (.*)", text) == ["probe-report"]
    assert text.index('pip install "$TORCH"') < text.index("${REQUIREMENT")
    main(["init"])
    assert "WARNING" not in capsys.readouterr().out
    Path(scaffold.WORKFLOW).write_text("uses: actions/cache/save@v4\npath: ~/.cache/huggingface")
    main(["init"])
    assert "uploads the runner's models" in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["", "no such file", "other model"])
def test_no_absolute_path_reaches_a_report(fault, pytester, run, tiny_llama, tmp_path_factory):
    study = model_study(pytester.path, "org/name" if fault == "other model" else tiny_llama)
    data = tmp_path_factory.mktemp("private") / "data.csv"
    if fault != "no such file":
        (pytester.path / "data.csv").rename(data)
    study.write_text(study.read_text().replace("data.csv", str(data)))
    main(["lock", str(study)])
    options = [f"--probe-model={tiny_llama}"] * (fault == "other model")
    run(*options)
    files = [file for file in Path("probe-report").rglob("*.*") if file.is_file()]
    assert len(files) >= 4
    for file in files:
        assert os.fsencode(tmp_path_factory.getbasetemp().name + "/") not in file.read_bytes(), file
    assert main(["verify", *options]) == (fault == "no such file")
    assert (
        json.loads(Path("probe-report/report.json").read_text())["claims"][0]["registration"][
            "changes"
        ]
        == []
    )


def layers_of(address, folder):
    return open_activations(address, folder, dataset_of(3), file_hash).layers


@pytest.mark.parametrize(
    ("names", "layers"),
    [
        (["layer_12"], [12]),
        (["llama3_8b_L7"], [7]),
        (["qwen2_acts"], [0]),
        (["layer-1", "layer-2"], [1, 2]),
        (["layer_0", "layer_1", "._layer_0"], [0, 1]),
        (["layer_-1"], None),
        (["-2", "-1"], None),
    ],
)
def test_layer_numbers_in_file_names(names, layers, tmp_path):
    for name in names:
        np.save(tmp_path / f"{name}.npy", np.ones((3, 2)))
    if layers is None:
        with pytest.raises(probegate.StudyError, match="counts layers from the end"):
            layers_of(".", tmp_path)
    else:
        assert layers_of(".", tmp_path) == layers


def test_archives_of_activations(tmp_path):
    values = np.arange(12.0).reshape(2, 3, 2)
    np.savez(tmp_path / "whole.npz", values)
    np.savez_compressed(tmp_path / "parts.npz", layer_4=values[0], layer_9=values[1])
    save_file({"layer_5": values[0]}, tmp_path / "one.safetensors")
    np.savez(tmp_path / "pickled.npz", np.array([{}]))
    found = [layers_of(name, tmp_path) for name in ("whole.npz", "parts.npz", "one.safetensors")]
    assert found == [[0, 1], [4, 9], [5]]
    assert (
        open_activations("parts.npz", tmp_path, dataset_of(3), file_hash).at("last").layer(9)
        == values[1]
    ).all()
    with pytest.raises(probegate.StudyError, match="not a plain numeric array"):
        layers_of("pickled.npz", tmp_path)


@pytest.mark.parametrize("positive", ["", '[labels]\npositive = "safe"'])
@pytest.mark.parametrize("missing", ["NA", "#N/A", "nan", "NULL"])
def test_a_missing_label_is_no_class(missing, positive, study, tmp_path):
    write_csv(tmp_path / "data.csv", label=["safe", "unsafe"] * 59 + ["safe", missing])
    study.write_text(study.read_text() + positive)
    with pytest.raises(probegate.StudyError, match=r"line 121: .* marks a missing value"):
        probegate.run(study)


@pytest.mark.parametrize("saved", [json.dumps(MESSAGES), str(MESSAGES), str(np.array(MESSAGES))])
def test_messages_that_were_saved_into_one_cell(saved):
    assert as_prompt(saved, "") == MESSAGES
    with pytest.raises(probegate.StudyError, match=r"line 3: .* is cut off"):
        as_prompt(saved[:-9], "line 3")
    assert as_prompt(f"{saved} What is this?", "")[0]["content"].endswith("What is this?")


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ({"role": None, "content": "Hi"}, "has no role"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": "x"}]}, "'image_url'"),
        ({"role": "user", "content": [{"type": "image", "text": None}]}, "reads only text"),
    ],
)
def test_a_message_that_cannot_be_read_says_why(message, problem):
    with pytest.raises(probegate.StudyError, match=f"line 3: .*{problem}"):
        as_prompt([message], "line 3")


def test_an_exported_probe_is_scored_only_at_its_own_layer(tmp_path):
    def claim(**keys):
        claims = {"d": {"kind": "decodable"} | QUICK | keys}
        return array_study(tmp_path, *planted_arrays(), claims)

    probegate.run(claim(layers=[1]), report=tmp_path / "out")
    (tmp_path / "out/probes/x.d.safetensors").rename(tmp_path / "p.safetensors")
    assert first_claim(claim(layers=[1], probe="p.safetensors"))["verdict"] == "pass"
    with pytest.raises(
        probegate.StudyError, match="fitted at layer 1, but this claim reads layer 2"
    ):
        probegate.run(claim(layers=[2], probe="p.safetensors"))


def test_a_read_only_cache_serves_what_it_holds(tmp_path, tiny_llama, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    study, other = (model_study(tmp_path / str(n), tiny_llama, n=n) for n in (40, 42))
    expected = first_claim(study)
    monkeypatch.setattr(FileLock, "acquire", refuse)
    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert first_claim(study) == expected
    with pytest.raises(probegate.StudyError, match="is read-only, and lacks results"):
        probegate.run(other)


def test_too_few_controls_are_named(tmp_path):
    claims = {"s": {"kind": "steers", "layer": 1, "target": "I", "controls": ["a"]}}
    with pytest.raises(probegate.StudyError, match=r"claims\.s\.controls: give at least 3"):
        probegate.run(model_study(tmp_path, "model", claims))
