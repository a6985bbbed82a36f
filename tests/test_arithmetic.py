"""What the GPU path relies on, as far as a CPU can show it."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

import probegate
from probegate.probes.fitting import probes
from probegate.probes.hardware import exact_arithmetic
from probegate.probes.models import batching, reference
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.forward import Batch
from tests import tiny_models as tiny
from tests.studies import (
    QUICK,
    array_study,
    check_of,
    first_claim,
    model_study,
    planted_arrays,
    planted_study,
)


def switches():
    return (
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.cudnn.conv.fp32_precision,
        torch.backends.cuda.cudnn_sdp_enabled(),
        torch.is_autocast_enabled("cpu"),
    )


@pytest.mark.parametrize("switch", [("allow_tf32", True), ("fp32_precision", "tf32")])
@pytest.mark.parametrize("door", ["run", "extract"])
def test_precision_is_pinned_and_restored(door, switch, tmp_path, tiny_llama, monkeypatch):
    seen, feed = set(), Batch.feed
    monkeypatch.setattr(Batch, "feed", lambda *a, **k: seen.add(switches()) or feed(*a, **k))
    with exact_arithmetic(), torch.autocast("cpu"):  # the former, to undo what this test sets
        setattr(torch.backends.cuda.matmul, *switch)
        torch.backends.cuda.enable_cudnn_sdp(True)
        before = switches()
        if door == "run":
            probegate.run(model_study(tmp_path, tiny_llama, n=20))
        else:
            probegate.extract(tiny.tiny_model(), tiny.tiny_tokenizer(), tiny.PROMPTS)
        assert switches() == before == ("tf32", "ieee", True, True)
    assert seen == {("ieee", "ieee", False, False)}


def test_no_kernel_is_fetched_from_the_hub(tmp_path, tiny_llama, monkeypatch):
    asked, load = [], AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        AutoModelForCausalLM,
        "from_pretrained",
        lambda *a, **k: asked.append(k.get("use_kernels")) or load(*a, **k),
    )
    report = probegate.run(model_study(tmp_path, tiny_llama, n=20), device="cpu")
    assert asked == [False]
    assert report.provenance[0]["device_map"] == {"cpu": "the whole model"}


@pytest.mark.parametrize(
    ("kind", "check"), [("lever", "capture_audit"), ("template_locked", "steering_audit")]
)
def test_corrupt_decoding_is_invalid(kind, check, tmp_path, monkeypatch):
    feed = Batch.feed

    def corrupt(self, tokens, logits=0):
        result = feed(self, tokens, logits)
        return result.roll(1, dims=-1) if self.passes > 2 else result

    monkeypatch.setattr(Batch, "feed", corrupt)
    claim = first_claim(planted_study(tmp_path, kind, {"c": {"kind": "causal", "prompts": 8}}))
    assert check_of(claim, check)["verdict"] == "invalid"
    assert "Decoding chose tokens" in check_of(claim, check)["reason"]


@pytest.mark.parametrize("new_tokens", [0, 8])
def test_batches_leave_room_for_recurrent_state(new_tokens, monkeypatch):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = tiny.tiny_model("qwen3_5_text", **sizes)
    config = model.config
    state = (
        config.layer_types.count("linear_attention") * config.linear_num_value_heads * 128**2 * 4
    )
    monkeypatch.setattr(batching, "_CPU_CACHE_BYTES", (10 * state,) * 2)
    batches = list(batching.plan_batches(Anatomy(model), [4] * 100, 0, new_tokens))
    assert 5 <= max(map(len, batches)) <= 10


def test_batches_of_mlp_fits_count_their_hidden_units(tmp_path, monkeypatch):
    hidden, fit = [], probes.fit_mlp

    def watched(features, labels, *rest):
        hidden.append(labels[1:].numel() * probes.HIDDEN_UNITS)
        return fit(features, labels, *rest)

    monkeypatch.setattr(probes, "fit_mlp", watched)
    claims = {"c": {"kind": "decodable", "probe": "mlp"} | QUICK}
    probegate.run(array_study(tmp_path, *planted_arrays(), claims), device="cpu")
    assert 0 < max(hidden) <= 1 << 20


def test_the_audit_needs_no_float64():
    class Without64(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert getattr(result, "dtype", None) != torch.float64
            return result

    model, ids = tiny.tiny_model(), torch.tensor([[5, 6]])
    with Without64(), reference.jittering(Anatomy(model)):
        jittered = model.get_input_embeddings()(ids)
    assert not torch.equal(jittered, model.get_input_embeddings()(ids))
