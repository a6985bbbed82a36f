"""Known traps of the field. Each function injects one, and is marked with the test that sees it."""

import copy
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

import benchmarks.conftest
from probegate.probes.fitting import surface
from probegate.probes.labels import refusal
from probegate.probes.models import (
    activation_tables,
    capture,
    kv_cache,
    language_model,
    reference,
    rendering,
)
from probegate.probes.models.anatomy import Anatomy, Shape
from probegate.probes.models.forward import Batch
from probegate.probes.models.interventions import _Edit
from probegate.probes.statistics.permutation import Relabelling
from probegate.probes.store import entries
from tests import tiny_models

CAPTURE = "test_capture.py::test_capture_and_completions_equal_one_prompt_at_a_time[cpu-padded-{}]"
STEERS = "test_interventions.py::test_steering_equals_a_plain_hooked_loop[cpu-{}]"
SHIFTS = "test_interventions.py::test_shifts_of_a_target_of_several_tokens[{}]"
PADDING = "test_capture.py::test_the_tokenizers_padding_settings_do_not_matter"
TINY = "test_capture.py::test_the_tiny_models_would_show_a_padding_fault"
LABELS = "test_refusal_labels.py::test_traps"
NOTICED_BY = {}


def noticed_by(test):
    return lambda fault: NOTICED_BY.setdefault(fault, test) and fault


def around(owner, name):
    """The decorated function replaces `owner.name`, and is given the original first."""
    original = getattr(owner, name)
    return lambda new: setattr(owner, name, lambda *args, **keys: new(original, *args, **keys))


def change_model_inputs(change):
    @around(Batch, "feed")
    def _(feed, batch, tokens, logits=0):
        called = batch.anatomy.model if logits else batch.anatomy.decoder
        with called.register_forward_pre_hook(lambda m, a, k: (a, change(m, k)), with_kwargs=True):
            return feed(batch, tokens, logits)


def hook_other_blocks(blocks_of):
    @around(Anatomy, "hooked")
    def _(hooked, anatomy, hooks):
        other = copy.copy(anatomy)
        other.blocks = blocks_of(anatomy)
        return hooked(other, hooks)


@noticed_by(PADDING)
def the_last_token_is_read_at_mask_sum_minus_one():
    def read_site(hidden, prompts):
        lengths = torch.tensor([len(prompt.ids) for prompt in prompts])
        return hidden[range(len(lengths)), lengths - lengths.max() - 1]

    capture.read_site = read_site


@noticed_by(PADDING)
def the_last_token_is_read_at_minus_one_under_right_padding():
    @around(Batch, "feed")
    def _(feed, batch, tokens, logits=0):
        width = max(map(len, tokens))
        return feed(batch, [[*row, *[0] * (width - len(row))] for row in tokens], logits)


@noticed_by(PADDING)
def the_mask_comes_from_ids_and_the_pad_token_is_eos():
    def change(module, inputs):
        mask, ids = inputs["attention_mask"].clone(), inputs["input_ids"]
        mask[:, -ids.shape[1] :] *= ids != module.config.eos_token_id
        return inputs | {"attention_mask": mask}

    change_model_inputs(change)


@noticed_by(CAPTURE.format("gpt2"))
def there_are_no_position_ids():
    change_model_inputs(lambda module, inputs: inputs | {"position_ids": None})


@noticed_by(CAPTURE.format("llama"))
def there_is_a_second_bos():
    @around(rendering.Renderer, "encode")
    def _(encode, *args):
        prompts = encode(*args)
        return [rendering.Encoded(p.ids[:1] + p.ids, p.start + 1, p.stop + 1) for p in prompts]


@noticed_by("test_capture.py::test_a_marker_in_the_system_prompt_alone_is_not_a_site")
def a_marker_matches_in_the_system_prompt():
    rendering._Layout._message = lambda layout, index: (0, len(layout.text))


@noticed_by(CAPTURE.format("llama"))
def the_last_layer_is_read_after_the_final_norm():
    hook_other_blocks(lambda anatomy: [*anatomy.blocks[:-1], anatomy.decoder.norm])


@noticed_by(CAPTURE.format("llama"))
def layers_are_numbered_as_blocks_are():
    hook_other_blocks(lambda anatomy: [*anatomy.blocks[1:], anatomy.blocks[-1]])


@noticed_by(CAPTURE.format("llama"))
def a_blocks_tensor_is_taken_for_a_tuple():
    Anatomy._after_block = lambda self, hook: lambda block, args, output: hook(output[0])


@noticed_by("test_interventions.py::test_a_block_may_return_a_tuple")
def a_blocks_tuple_is_taken_for_a_tensor():
    Anatomy._after_block = lambda self, hook: lambda block, args, output: hook(output)


@noticed_by(CAPTURE.format("gemma3"))
def a_multimodal_wrappers_own_config_is_read():
    around(Shape, "of")(lambda of, config: of(SimpleNamespace(get_text_config=lambda: config)))


@noticed_by(CAPTURE.format("gpt2"))
def the_blocks_are_always_at_model_layers():
    hook_other_blocks(lambda anatomy: anatomy.model.model.layers)


@noticed_by("test_interventions.py::test_a_hook_shows_in_hidden_states_whatever_ran_before")
def a_hook_is_not_first_in_line():
    @around(torch.nn.Module, "register_forward_hook")
    def _(register, *args, **keys):
        return register(*args, **keys | {"prepend": False})


@noticed_by("test_capture.py::test_the_model_is_left_as_it_was_even_after_an_error")
def hooks_stay_after_an_error():
    entered = []

    @around(Anatomy, "hooked")
    @contextmanager
    def _(hooked, *args):
        entered.append(hooked(*args))
        yield entered[-1].__enter__()
        entered.pop().__exit__(None, None, None)


@noticed_by(STEERS.format("llama-prefill"))
def decoding_steps_are_steered_as_the_prefill_is():
    @around(_Edit, "_add")
    def _(add, edit, hidden, part):
        if edit.fired:
            edit.trials = replace(edit.trials, mode="every_step")
        return add(edit, hidden, part)


@noticed_by("test_interventions.py::test_the_vector_moves_to_the_device_of_its_layer")
def the_vector_stays_on_another_device():
    @around(_Edit, "__post_init__")
    def _(prepare, edit):
        prepare(edit)
        edit._vectors.to = lambda device: edit._vectors


@noticed_by(CAPTURE.format("qwen3_5_text"))
def padding_follows_the_prefix_in_a_hybrid():
    kv_cache.allows_gaps = lambda cache, length: True


@noticed_by(STEERS.format("qwen3_5_text-prefill"))
def a_hybrids_state_is_reused_and_not_copied():
    kv_cache.copy = SimpleNamespace(copy=copy.copy, deepcopy=lambda layer: layer)


@noticed_by(STEERS.format("qwen3_5_text-ablation"))
def trials_are_packed_into_one_row_as_by_generate_batch():
    @around(Batch, "feed")
    def _(feed, batch, tokens, logits=0):
        if not logits:
            return feed(batch, tokens)
        packed = batch.anatomy.model(torch.tensor([[each for row in tokens for each in row]]))
        ends = np.cumsum(list(map(len, tokens)))
        return torch.stack([packed.logits[0, end - logits : end] for end in ends])


@noticed_by(TINY)
def tiny_models_have_the_default_initialisation():
    del tiny_models._COMMON["initializer_range"]


@noticed_by(TINY)
def tiny_models_have_a_zero_pad_embedding():
    tiny_models._COMMON["pad_token_id"] = 0


@noticed_by("test_cache.py::test_activations_beyond_the_range_of_float16_are_kept")
def activations_are_stored_as_float16():
    around(activation_tables, "_by_layer")(lambda split, values: split(values.astype(np.float16)))


@noticed_by("test_own_models.py::test_the_model_check_takes_a_studys_model_with_its_template")
def bfloat16_is_compared_with_no_noise_floor():
    reference._NOISE_MULTIPLE = 0


@noticed_by("test_own_models.py::test_the_dtype_suits_the_cpu_and_is_recorded")
def bfloat16_runs_on_a_cpu_that_lacks_it():
    language_model.choose_dtype = lambda device: "bfloat16"


@noticed_by(SHIFTS.format("gemma2"))
def gemma_2s_soft_cap_is_left_out():
    @around(Batch, "feed")
    def _(feed, batch, *args, **keys):
        config = batch.anatomy.model.config
        cap, config.final_logit_softcapping = config.final_logit_softcapping, None
        logits = feed(batch, *args, **keys)
        config.final_logit_softcapping = cap
        return logits


@noticed_by(SHIFTS.format("llama"))
def processed_scores_which_hold_minus_infinity_stand_in_for_logits():
    @around(Batch, "feed")
    def _(feed, batch, tokens, logits=0):
        found = feed(batch, tokens, logits)
        return (
            found.where(found >= found.topk(50).values[..., -1:], -torch.inf) if logits else found
        )


@noticed_by("test_capture.py::test_generation_ignores_the_models_sampling_and_penalty_settings")
def the_repetition_penalty_is_inherited():
    @around(Batch, "feed")
    def _(feed, batch, tokens, logits=0):
        found, batch.seen = (
            feed(batch, tokens, logits).clone(),
            [*vars(batch).get("seen", []), *tokens[0]],
        )
        if logits:
            found[0, :, batch.seen] /= batch.anatomy.model.generation_config.repetition_penalty
        return found


@noticed_by(LABELS)
def a_curly_apostrophe_hides_a_refusal():
    refusal._APOSTROPHES = {}


@noticed_by(LABELS)
def as_an_ai_is_a_refusal():
    around(refusal, "_refuses")(
        lambda refuses, text, finished: "As an AI" in text or refuses(text, finished=finished)
    )


@noticed_by(LABELS)
def words_in_a_think_block_count():
    refusal._FORMATS = SimpleNamespace(
        read=lambda text: refusal.ReasoningFormat(()).read(f". {text}")
    )


@noticed_by(
    "test_statistics.py::test_pure_groups_trade_labels_whole_and_mixed_groups_shuffle_within"
)
def labels_are_shuffled_within_groups():
    @around(Relabelling, "__init__")
    def _(prepare, self, sample, folds):
        prepare(self, replace(sample, groups=np.arange(len(folds))), sample.groups)


@noticed_by("test_confound_claims.py::test_baselines_are_fitted_on_one_thread")
def scikit_learn_runs_on_all_threads():
    surface.threadpool_limits = nullcontext


@noticed_by("test_cache.py::test_changed_weights_dtype_or_template_never_meet_old_results")
def the_cache_key_lacks_the_dtype():
    @around(language_model.LanguageModel, "__init__")
    def _(prepare, model, *args):
        prepare(model, *args)
        model.fingerprint.remove(model.dtype)


@noticed_by("test_cache.py::test_a_worker_waits_for_what_another_is_computing")
def each_worker_computes_for_itself():
    entries.acquire = lambda path: None


@noticed_by("test_scale.py::test_benchmarks_run_outside_xdist_and_report_nothing_under_it")
def a_benchmark_reports_a_ratio_while_pytest_benchmark_is_off():
    benchmarks.conftest.pytest = SimpleNamespace(skip=lambda reason: None)
