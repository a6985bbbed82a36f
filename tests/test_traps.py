"""Each known trap of the field is put back into the source, and a test must then fail."""

import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

import pytest

from tests import children

ROOT = Path(__file__).parent.parent
FORWARD, ANATOMY = "probes/models/forward.py", "probes/models/anatomy.py"
STEERING, KV_CACHE = "probes/models/interventions.py", "probes/models/kv_cache.py"
REFUSAL = "probes/labels/refusal.py"
CAPTURE = "test_capture.py::test_capture_and_completions_equal_one_prompt_at_a_time[cpu-padded-{}]"
STEERS = "test_interventions.py::test_steering_equals_a_plain_hooked_loop[cpu-{}]"
PADDING = "test_capture.py::test_the_tokenizers_padding_settings_do_not_matter"
LABELS = "test_refusal_labels.py::test_traps"
LEFT_PADDED = "[0] * (width - len(row)) + list(row) for row in tokens])"

# The trap: the file, its right text, the faulty text, and the test that notices.
TRAPS = {
    "the last token is read at mask.sum() - 1": (
        "probes/models/capture.py",
        "    ending = hidden[",
        "    n = torch.tensor([len(p.ids) for p in prompts])\n"
        "    return hidden[range(len(n)), n - n.max() - 1]\n    ending = hidden[",
        PADDING,
    ),
    "the last token is read at -1 under right padding": (
        FORWARD,
        LEFT_PADDED,
        "list(row) + [0] * (width - len(row)) for row in tokens])",
        PADDING,
    ),
    "the mask comes from ids, and the pad token is EOS": (
        FORWARD,
        "real.to(self.mask)",
        "(real & (ids != self.anatomy.model.config.eos_token_id)).to(self.mask)",
        PADDING,
    ),
    "no position ids": (
        FORWARD,
        '"position_ids": (',
        '# "position_ids": (',
        CAPTURE.format("gpt2"),
    ),
    "a second BOS": (
        "probes/models/rendering.py",
        "add_special_tokens=not self.uses_chat",
        "add_special_tokens=True",
        CAPTURE.format("llama"),
    ),
    "a marker matches in the system prompt": (
        "probes/models/rendering.py",
        "rfind(marker, self._message(speakers[0])[0])",
        "rfind(marker)",
        "test_capture.py::test_a_marker_in_the_system_prompt_alone_is_not_a_site",
    ),
    "the last layer is read after the final norm": (
        ANATOMY,
        "self.blocks[layer - 1]",
        "[*self.blocks[:-1], self.decoder.norm][layer - 1]",
        CAPTURE.format("llama"),
    ),
    "layers are numbered as blocks are": (
        ANATOMY,
        "self.blocks[layer - 1]",
        "self.blocks[min(layer, len(self.blocks) - 1)]",
        CAPTURE.format("llama"),
    ),
    "a block's tensor is taken for a tuple": (
        ANATOMY,
        "if isinstance(output, Tensor):",
        "if False:",
        CAPTURE.format("llama"),
    ),
    "a block's tuple is taken for a tensor": (
        ANATOMY,
        "if isinstance(output, Tensor):",
        "if True:",
        "test_interventions.py::test_a_block_may_return_a_tuple",
    ),
    "a multimodal wrapper's own config is read": (
        ANATOMY,
        "config.get_text_config()",
        "config",
        CAPTURE.format("gemma3"),
    ),
    "the blocks are always at .model.layers": (
        ANATOMY,
        "self.blocks = stacks[0]",
        "self.blocks = model.model.layers",
        CAPTURE.format("gpt2"),
    ),
    "a hook is not first in line": (
        ANATOMY,
        "self._after_block(hook), prepend=True",
        "self._after_block(hook)",
        "test_interventions.py::test_a_hook_shows_in_hidden_states_whatever_ran_before",
    ),
    "hooks stay after an error": (
        ANATOMY,
        "stack.enter_context(handle)\n            yield",
        "stack.enter_context(handle)\n            later = stack.pop_all()\n"
        "            yield\n            later.close()",
        "test_capture.py::test_the_model_is_left_as_it_was_even_after_an_error",
    ),
    "decoding steps are steered as the prefill is": (
        STEERING,
        'if not is_prefill and self.trials.mode == "prefill":',
        "if False:",
        STEERS.format("llama-prefill"),
    ),
    "the vector stays on another device": (
        STEERING,
        "self._vectors.to(hidden.device)",
        "self._vectors",
        "test_interventions.py::test_the_vector_moves_to_the_device_of_its_layer",
    ),
    "padding follows the prefix in a hybrid": (
        KV_CACHE,
        "    return all(\n",
        "    return True or all(\n",
        CAPTURE.format("qwen3_5_text"),
    ),
    "a hybrid's state is reused and not copied": (
        KV_CACHE,
        "copy.deepcopy(layer)",
        "layer",
        STEERS.format("qwen3_5_text-prefill"),
    ),
    "trials are packed into one row, as by generate_batch": (
        FORWARD,
        "self.anatomy.model(**inputs, logits_to_keep=logits).logits",
        "self.anatomy.model(ids.view(1, -1)).logits.unflatten(1, ids.shape)[0]",
        STEERS.format("qwen3_5_text-ablation"),
    ),
    "tiny models have the default initialisation": (
        "tests/tiny_models.py",
        '"initializer_range": 0.2,',
        "",
        "test_capture.py::test_the_tiny_models_would_show_a_padding_fault",
    ),
    "tiny models have a zero pad embedding": (
        "tests/tiny_models.py",
        '"pad_token_id": None',
        '"pad_token_id": 0',
        "test_capture.py::test_the_tiny_models_would_show_a_padding_fault",
    ),
    "activations are stored as float16": (
        "fixtures/subject.py",
        "str(layer): by_row",
        "str(layer): by_row.astype(np.float16)",
        "test_cache.py::test_activations_beyond_the_range_of_float16_are_kept",
    ),
    "bfloat16 is compared with no noise floor": (
        "probes/models/reference.py",
        "_NOISE_MULTIPLE = 4",
        "_NOISE_MULTIPLE = 0",
        "test_own_models.py::test_the_model_check_takes_a_studys_model_with_its_template",
    ),
    "bfloat16 runs on a CPU that lacks it": (
        "probes/hardware.py",
        " and torch.cpu._is_avx512_bf16_supported()",
        "",
        "test_own_models.py::test_the_dtype_suits_the_cpu_and_is_recorded",
    ),
    "Gemma 2's soft cap is left out": (
        FORWARD,
        "self.anatomy.model(**inputs, logits_to_keep=logits).logits",
        "self.anatomy.model.lm_head(self.anatomy.decoder(**inputs)[0])",
        "test_interventions.py::test_shifts_of_a_target_of_several_tokens[gemma2]",
    ),
    "processed scores, which hold -inf, stand in for logits": (
        FORWARD,
        "return result[:, -logits:]",
        "return result.where(result >= result.topk(50).values[..., -1:], -torch.inf)[:, -logits:]",
        "test_interventions.py::test_shifts_of_a_target_of_several_tokens[llama]",
    ),
    "the repetition penalty is inherited": (
        "probes/models/generation.py",
        "            best = logits",
        "            logits = logits.clone()\n"
        "            penalty = self.anatomy.model.generation_config.repetition_penalty\n"
        "            logits[0, outputs[0]] /= penalty\n"
        "            best = logits",
        "test_capture.py::test_generation_ignores_the_models_sampling_and_penalty_settings",
    ),
    "a curly apostrophe hides a refusal": (REFUSAL, ".translate(_APOSTROPHES)", "", LABELS),
    '"As an AI" is a refusal': (
        REFUSAL,
        "    return REFUSAL.search(",
        '    return " as an ai " in text or REFUSAL.search(',
        LABELS,
    ),
    "words in a think block count": (REFUSAL, "position)) >= 0:", "position)) >= 1e9:", LABELS),
    "labels are shuffled within groups": (
        "probes/statistics/permutation.py",
        "np.isin(sample.groups, sample.groups[differs])",
        "np.ones(len(folds), bool)",
        "test_statistics.py::test_pure_groups_trade_labels_whole_and_mixed_groups_shuffle_within",
    ),
    "scikit-learn runs on all threads": (
        "probes/fitting/surface.py",
        "threadpool_limits(1)",
        "threadpool_limits(None)",
        "test_confound_claims.py::test_baselines_are_fitted_on_one_thread",
    ),
    "the cache key lacks the dtype": (
        "fixtures/subject.py",
        "[self.weights_id, self.dtype,",
        "[self.weights_id,",
        "test_cache.py::test_changed_weights_dtype_or_template_never_meet_old_results",
    ),
    "each worker computes for itself": (
        "fixtures/cache_files.py",
        "        lock.acquire()\n",
        "",
        "test_cache.py::test_a_worker_waits_for_what_another_is_computing",
    ),
    "a benchmark reports a ratio while pytest-benchmark is off": (
        "benchmarks/conftest.py",
        "if benchmark.disabled:",
        "if False:",
        "test_scale.py::test_benchmarks_run_outside_xdist_and_report_nothing_under_it",
    ),
}


def run_with_fault(file, right, wrong, test, scratch):
    get_code, failures = SourceFileLoader.get_code, []
    faulty = (ROOT / file).read_text(encoding="utf-8").replace(right, wrong)
    code = compile(faulty, ROOT / file, "exec")

    class Witness:
        def pytest_exception_interact(self, call):
            failures.append((call.when, call.excinfo.typename))

    def faulty_code(loader, name):
        return code if Path(loader.path).samefile(ROOT / file) else get_code(loader, name)

    SourceFileLoader.get_code = faulty_code
    options = ["-x", "--assert=plain", "-p", "no:cacheprovider", f"--basetemp={scratch}"]
    pytest.main([f"{ROOT}/tests/{test}", *options], [Witness()])
    # A slip in the faulty text itself must not count as the trap being noticed.
    sys.exit(not failures or failures[0][0] != "call" or failures[0][1] == "NameError")


@pytest.mark.parametrize("trap", TRAPS)
def test_a_test_fails_when_the_fault_is_put_back(trap, tmp_path):
    file, right, _, _ = TRAPS[trap]
    assert right in (ROOT / file).read_text(encoding="utf-8"), "the source has moved on"
    assert children.exit_status(children.start(run_with_fault, *TRAPS[trap], tmp_path / "x")) == 0
