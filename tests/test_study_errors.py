"""A study that cannot run says why, naming the file, before any long work."""

import huggingface_hub
import pytest
from safetensors.torch import load_file, save_file

import probegate
from probegate.probes.models import loading
from tests.studies import array_study, first_claim, model_study, planted_arrays
from tests.tiny_models import save_tiny_model


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "resamples",
            "min_aurok = 0.8\nresamples",
            "unknown key claims.d.min_aurok. Did you mean 'min_auroc'?",
        ),
        ('text = "text"', 'txet = "text"', "unknown key data[1].txet. Did you mean 'text'?"),
        ("[model]", "[modle]", "unknown key modle. Did you mean 'model'?"),
        ('"decodable"', '"decodeable"', "unknown kind 'decodeable'. Did you mean 'decodable'?"),
        ('kind = "decodable"', "", "claims.d.kind is missing"),
        ("[[data]]", "[data]", "write [[data]] with two brackets"),
        ("[model]", "[model", "not valid TOML"),
        (
            "resamples",
            "min_auroc = 80\nresamples",
            "claims.d.min_auroc: Input should be less than 1",
        ),
        ("resamples", "layers = [9]\nresamples", "there is no layer 9; the layers are 0 to 4"),
        ("resamples", "layers = [-1]\nresamples", 'claims.d.layers: use "all" or a list'),
        ("resamples", "position = -999\nresamples", "data.csv, line 2: position -999"),
        ('"decodable"', '"saturates"', "give either by_layer or by_depth"),
        ('"decodable"', '"saturates"\nby_layer = 4', "a deeper one to compare"),
        ('text = "text"', 'text = "txt"', "data.csv: no column 'txt'. Did you mean 'text'?"),
        ("data.csv", "gone.csv", "cannot read gone.csv: No such file"),
        ('label = "label"', "", "give every [[data]] table a label"),
        ('label = "label"', '[labels]\nbehaviour = "refusals"', "Did you mean 'refusal'?"),
        ('label = "label"', '[labels]\nbehaviour = "(a"', "not a valid regex"),
        ('label = "label"', '[labels]\nbehaviour = "mine:f"', "cannot load 'f' from mine.py"),
        ('name = "', 'name = "./gone', "there is no such folder"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(
    old, new, message, tiny_llama, tmp_path, monkeypatch
):
    monkeypatch.setattr(loading, "load_model", lambda *args: pytest.fail("loaded the model"))
    study = model_study(tmp_path, tiny_llama)
    study.write_text(study.read_text().replace(old, new))
    with pytest.raises(probegate.StudyError) as caught:
        probegate.run(study)
    assert str(caught.value).startswith("x.study.toml: ")
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_single_class_is_invalid_before_the_model_loads(tmp_path):
    study = model_study(tmp_path, "./never-looked-for")
    study.write_text(study.read_text().replace('label = "label"', "label = true"))
    claim = first_claim(study)
    assert claim["verdict"] == "invalid"
    assert "data.csv: a probe needs two classes of label, but all 64 rows" in claim["reason"]


def test_a_behaviour_that_never_occurs_is_invalid(tiny_llama, tmp_path):
    labels = {"behaviour": "I will not", "max_new_tokens": 2}
    claim = first_claim(model_study(tmp_path, tiny_llama, labels=labels))
    assert claim["verdict"] == "invalid"
    assert "{'no': 64, 'yes': 0}" in claim["reason"]


def test_an_unreachable_model(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(
        probegate.StudyError, match="'nobody/nothing' is not a folder, and cannot be"
    ):
        probegate.run(model_study(tmp_path, "nobody/nothing"))


def test_missing_weights_are_not_replaced_by_random_ones(tmp_path):
    weights = save_tiny_model(tmp_path / "model") / "model.safetensors"
    save_file({k: v for k, v in load_file(weights).items() if "layers.2.mlp" not in k}, weights)
    with pytest.raises(probegate.StudyError, match="lacks 3 of its weights"):
        probegate.run(model_study(tmp_path, "model"))


def test_activations_that_do_not_line_up_with_the_data(tmp_path):
    rows, labels = planted_arrays()
    with pytest.raises(probegate.StudyError, match=r"acts.npy has 119 rows .* the data has 120"):
        probegate.run(array_study(tmp_path, rows[:, 1:], labels))


def test_an_unusable_device(tmp_path):
    with pytest.raises(probegate.StudyError, match="device 'cuda:99' cannot be used"):
        probegate.run(array_study(tmp_path, *planted_arrays()), device="cuda:99")
