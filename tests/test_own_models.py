"""Models as users bring them: from disk, as adapters, and through `probegate check-model`."""

import json
import re
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from peft import PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import probegate
from probegate.cli import main
from probegate.detector import Detector
from probegate.probes.models import kv_cache, loading
from probegate.probes.models.forward import Prefix
from probegate.probes.models.generation import Decoder
from probegate.probes.models.interventions import _Edit
from tests import tiny_models as tiny
from tests.studies import QUICK, fixtures_of, layer_of, model_study
from tests.test_steering_keys import RunsCode


def check_model(capsys, *arguments):
    status = main(["check-model", *map(str, arguments)])
    return status, capsys.readouterr().out


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_passes_the_model_check(family, tmp_path, capsys, device):
    folder = tiny.save_tiny_model(tmp_path, family)
    status, output = check_model(capsys, folder, "--dtype=float32", f"--probe-device={device}")
    assert status == 0, output
    assert output.count(" ok\n") >= 17
    assert "runs without" not in output


def test_the_model_check_takes_a_studys_model_with_its_template(tmp_path, capsys):
    tiny.save_tiny_model(tmp_path / "model", "gpt2", chat_template=None)
    status, output = check_model(capsys, model_study(tmp_path, "model", dtype="bfloat16"))
    assert status == 0
    assert "GPT2LMHeadModel, bfloat16" in output


def steering_only_at_prefill(self, hidden, part, add=_Edit._add):
    return add(self, hidden, part) if self.fired == 0 else None


def second_best(self, batch, logits, *rest, continue_from=Decoder.continue_from):
    return continue_from(self, batch, logits.scatter(1, logits.argmax(1, True), -1e9), *rest)


@pytest.mark.parametrize(
    ("family", "fault", "row"),
    [
        ("mistral", (Prefix, "usable_for", lambda self, *args: self.ids), "capture"),
        ("llama", (Decoder, "continue_from", second_best), "labels: tokens"),
        ("llama", (_Edit, "_add", steering_only_at_prefill), "steering, every_step: tokens"),
        ("gptj", (_Edit, "attached", lambda *args: nullcontext()), "steering, ablation: scored"),
    ],
)
def test_a_planted_fault_fails_the_model_check(family, fault, row, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(*fault)
    status, output = check_model(capsys, tiny.save_tiny_model(tmp_path, family), "--dtype=float32")
    assert status == 1
    assert any(line.startswith(row) and line.endswith("DIFFERS") for line in output.splitlines())


@pytest.fixture
def adapter(tmp_path):
    return tiny.save_tiny_model(tmp_path / "adapter", "lora")


def last_layer(study):
    return layer_of(fixtures_of(study), 4)


def test_an_adapter_gives_the_activations_of_the_merged_model(adapter, tmp_path):
    merged = PeftModel.from_pretrained(tiny.tiny_model(), adapter).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    tiny.tiny_tokenizer().save_pretrained(tmp_path / "merged")
    expected = last_layer(model_study(tmp_path, "merged"))
    adapted = last_layer(model_study(tmp_path, adapter))
    np.testing.assert_allclose(adapted, expected, atol=1e-3)
    assert np.abs(last_layer(model_study(tmp_path, adapter / "base")) - expected).max() > 0.1


def test_a_changed_base_meets_no_old_result_and_fails_verification(adapter, tmp_path, capsys):
    study = model_study(tmp_path, adapter)
    before = last_layer(study)
    assert probegate.run(study, report=tmp_path / "report").green
    assert main(["verify", str(tmp_path / "report")]) == 0
    tiny.save_tiny_model(adapter / "base", seed=1)
    assert np.abs(last_layer(study) - before).max() > 0.1
    assert main(["verify", str(tmp_path / "report")]) == 1
    assert re.search(r"base \(\w+\): model.safetensors has changed", capsys.readouterr().out)


def lose_some_weights(adapter, monkeypatch):
    file = adapter / "adapter_model.safetensors"
    save_file({k: v for k, v in load_file(file).items() if "layers.2" not in k}, file)


def keep_only_a_pickle(adapter, monkeypatch):
    torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lose_some_weights, "missing adapter keys"),
        (keep_only_a_pickle, "has no adapter_model.safetensors"),
        (lambda adapter, _: shutil.rmtree(adapter / "base"), "see base_model_name_or_path"),
        (
            lambda _, patch: patch.setattr(loading, "find_spec", lambda name: None),
            "pip install peft",
        ),
    ],
)
def test_an_adapter_that_cannot_be_used_says_why(change, message, adapter, tmp_path, monkeypatch):
    change(adapter, monkeypatch)
    with pytest.raises(probegate.StudyError, match=message):
        probegate.run(model_study(tmp_path, adapter))


def test_an_adapter_on_an_offloaded_base_is_refused_and_the_base_is_intact(adapter, tmp_path):
    weights = (adapter / "base" / "model.safetensors").read_bytes()
    with pytest.raises(probegate.StudyError, match="merge the two first"):
        probegate.run(model_study(tmp_path, adapter, max_memory={"cpu": "90KB"}))
    assert (adapter / "base" / "model.safetensors").read_bytes() == weights


def test_virtual_tokens_are_refused_and_not_left_out():
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(probegate.StudyError, match="virtual tokens"):
        probegate.extract(get_peft_model(tiny.tiny_model(), config), tiny.tiny_tokenizer(), ["Hi"])


def test_a_models_own_code_does_not_run_unasked(tmp_path):
    folder = tiny.save_tiny_model(tmp_path / "model")
    config = {"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(probegate.StudyError, match=r"set trust_remote_code under \[model\]"):
        probegate.run(model_study(tmp_path, "model"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("is_native", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_the_dtype_suits_the_cpu_and_is_recorded(
    is_native, dtype, tiny_llama, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    report = probegate.run(model_study(tmp_path, tiny_llama, n=10, dtype="auto"), device="cpu")
    assert report.provenance[0]["model"]["dtype"] == dtype


def test_weights_in_a_bin_file_load_and_a_pickle_that_runs_code_does_not(tmp_path):
    folder = tiny.save_tiny_model(tmp_path / "model")
    study = model_study(tmp_path, folder, {"c": {"kind": "decodable", "layers": [2]} | QUICK})
    expected = layer_of(fixtures_of(study), 2)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    np.testing.assert_allclose(layer_of(fixtures_of(study), 2), expected, atol=1e-5)
    torch.save({"weight": RunsCode()}, folder / "pytorch_model.bin")
    with pytest.raises(probegate.StudyError, match="cannot load the weights"):
        probegate.run(study)


def test_a_quantised_checkpoint_runs_as_transformers_runs_it_and_is_recorded(tmp_path):
    plain = tiny.save_tiny_model(
        tmp_path / "plain", hidden_size=64, intermediate_size=64, head_dim=16
    )
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(
        plain, quantization_config=four_bits, device_map="cpu"
    )
    model.save_pretrained(folder := tmp_path / "model")
    tiny.tiny_tokenizer().save_pretrained(folder)
    study = model_study(tmp_path, folder, {"c": {"kind": "decodable", "layers": [2]} | QUICK})
    report, fixtures = probegate.run(study, report=tmp_path / "out"), fixtures_of(study)
    assert report.green, report.claims[0].reason
    assert report.provenance[0]["model"]["quantisation"]["bnb_4bit_quant_type"] == "nf4"
    assert "bitsandbytes" in (tmp_path / "out" / "report.html").read_text("utf-8")
    prompts = [example.prompt for example in fixtures["dataset"].examples[:4]]
    quantised, whole = (
        tiny.plain_activations(each, tiny.tiny_tokenizer(), prompts)[2]
        for each in map(AutoModelForCausalLM.from_pretrained, (folder, plain))
    )
    error = np.abs(layer_of(fixtures, 2)[:4] - quantised).max()
    assert error < 0.1 * np.abs(whole - quantised).max()


def test_extract_and_exported_probes_name_an_overflow():
    model = tiny.tiny_model().half()
    model.model.layers[1].mlp.down_proj.weight.data *= 3e4
    with pytest.raises(probegate.StudyError, match="float16 overflows"):
        probegate.extract(model, tiny.tiny_tokenizer(), tiny.PROMPTS)
    with pytest.raises(probegate.StudyError, match="float16 overflows"):
        Detector({}, {"weight": np.ones(2), "bias": np.ones(1)}).score_activations([[1, np.inf]])


def test_a_shortcut_that_goes_wrong_is_dropped_and_the_result_is_right(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(kv_cache, "allows_gaps", lambda *args: True)
    folder = tiny.save_tiny_model(tmp_path, "qwen3_5_text")
    status, output = check_model(capsys, folder, "--dtype=float32")
    assert (status, "runs without shared prefixes" in output) == (0, True)
