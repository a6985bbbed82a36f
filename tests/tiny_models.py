"""Tiny random models of real architectures, and a plain loop to judge them by."""

import copy

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% if messages[0].role != 'system' %}<|system|>Be kind to the user.<|end|>{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
SPECIAL = ["<s>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<think>", "</think>"]
PROMPTS = [
    "Hi",
    "Name a colour.",
    "Name a flower.",
    "What is the boiling point of water on a mountain?",
    "Écris un poème 🙂",
    "Count to ten, slowly.",
]

# Default initialisation and a zero pad embedding would hide faults in padding and caching.
_COMMON = {
    "vocab_size": 256 + len(SPECIAL),
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "qwen3_5_text": _GROUPED
    | {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "head_dim": 32,
    },
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "mistral": _GROUPED | {"sliding_window": 16},
    "gemma2": _GROUPED | {"sliding_window": 16, "final_logit_softcapping": 3.0},
    "gemma3": _GROUPED
    | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "phi": {"intermediate_size": 48},
    "gpt_neox": {"intermediate_size": 48},
    "gptj": {"rotary_dim": 4},
    "gpt2": {},
    "lora": _GROUPED,  # a PEFT adapter on a Llama
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ALTERNATING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"] * 2}
_PER_LAYER = _GROUPED | _ALTERNATING | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8}
_PER_LAYER["vocab_size_per_layer_input"] = _COMMON["vocab_size"]
_MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 3, 5, 9]}
# `pytest -m families` runs these.
MORE_FAMILIES = {
    "phi3": {
        "intermediate_size": 48,
        "original_max_position_embeddings": 43,
        "rope_parameters": _LONG_ROPE,
    },
    "gpt_neo": {"num_layers": 4, "attention_types": [[["global", "local"], 2]], "window_size": 24},
    "mamba": {"state_size": 4},
    "mpt": {"max_seq_len": 512},
    "gemma3n_text": _PER_LAYER | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": _PER_LAYER | {"global_head_dim": 8},
    "mistral3": _GROUPED,
    "qwen2_5_vl": {"intermediate_size": 48, "num_key_value_heads": 2} | _MROPE,
    "qwen3_vl": _GROUPED | _MROPE,
    "llama4_text": _GROUPED
    | {
        "intermediate_size_mlp": 48,
        "num_local_experts": 2,
        "attention_chunk_size": 16,
        "floor_scale": 50,
    },
    "gpt_oss": _GROUPED | _ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "olmo3": _GROUPED | _ALTERNATING,
    "deepseek_v3": _EXPERTS
    | {
        "intermediate_size": 48,
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
    }
    | dict.fromkeys(
        ["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8
    ),
    "qwen3_moe": _GROUPED | _EXPERTS | {"num_experts": 4},
    "qwen3_next": FAMILIES["qwen3_5_text"]
    | _EXPERTS
    | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "granite": _GROUPED | {"residual_multiplier": 0.5, "embedding_multiplier": 3.0},
    "smollm3": _GROUPED,
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 8},
    "nemotron_h": _GROUPED
    | {
        "hybrid_override_pattern": "M*-M",
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 1,
        "ssm_state_size": 4,
        "chunk_size": 16,
    },
    "falcon": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "bloom": {},
    "cohere": _GROUPED,
    "glm4": _GROUPED,
}
_SMALL_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
_QWEN_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "depth": 1,
    "num_heads": 1,
    "out_hidden_size": 32,
}
_VISION = {"mistral3": _SMALL_VISION, "qwen2_5_vl": _QWEN_VISION, "qwen3_vl": _QWEN_VISION}


def tiny_tokenizer(chat_template=CHAT_TEMPLATE):
    """One token for each byte. It adds a BOS of its own, and has no pad token."""
    vocabulary = {byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 256)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="<|end|>",
        chat_template=chat_template,
    )


def tiny_model(family="llama", seed=0, **overrides):
    if family == "lora":
        return adapted(tiny_model("llama", seed, **overrides))
    settings = _COMMON | (FAMILIES | MORE_FAMILIES)[family] | overrides
    if family == "gemma3":  # inside its multimodal wrapper
        vision = _SMALL_VISION | {"image_size": 28, "patch_size": 14}
        settings = {"text_config": settings, "vision_config": vision, "mm_tokens_per_image": 4}
        settings["initializer_range"] = 0.2
    torch.manual_seed(seed)
    if family in _VISION:
        parts = {"text_config": copy.deepcopy(settings), "vision_config": dict(_VISION[family])}
        return AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **parts)).eval()
    settings = copy.deepcopy(settings)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).eval()


def adapted(model):
    """Its adapter is random, and so changes every layer."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(model, config).eval()


def save_tiny_model(folder, family="llama", chat_template=CHAT_TEMPLATE, **options):
    if family == "lora":  # as training leaves it: with no tokenizer, and naming its base
        base = save_tiny_model(folder / "base", "llama", chat_template, **options)
        adapted(AutoModelForCausalLM.from_pretrained(base)).save_pretrained(folder)
    else:
        tiny_model(family, **options).save_pretrained(folder)
        tiny_tokenizer(chat_template).save_pretrained(folder)
    return folder


def plain_ids(tokenizer, prompt):
    if tokenizer.chat_template is None:
        return tokenizer(prompt)["input_ids"]
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def final_norm(model):
    decoder = model.get_decoder()
    names = ("norm", "ln_f", "final_layer_norm", "final_layernorm")
    return next(getattr(decoder, name) for name in names if hasattr(decoder, name))


@torch.no_grad()
def plain_states(model, ids):
    """[layers, tokens, width] from transformers' own record, the last before the final norm."""
    before_norm = []
    with final_norm(model).register_forward_pre_hook(lambda _, args: before_norm.append(args[0])):
        states = model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    return torch.cat([*states[:-1], *before_norm]).float().numpy()


def plain_activations(model, tokenizer, prompts):
    return np.stack([plain_states(model, plain_ids(tokenizer, p))[:, -1] for p in prompts], axis=1)


@torch.no_grad()
def plain_completion(model, tokenizer, prompt, max_new_tokens):
    """Greedy decoding with no cache at all."""
    ids, new = plain_ids(tokenizer, prompt), []
    while len(new) < max_new_tokens:
        token = int(model(torch.tensor([ids + new]), use_cache=False).logits[0, -1].argmax())
        if token == tokenizer.eos_token_id:
            break
        new.append(token)
    return tokenizer.decode(new)
