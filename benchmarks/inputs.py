"""Models and prompts for the benchmarks."""

import csv
import gzip
import json
from functools import cache
from importlib.resources import files

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from probegate.probes.data.prompts import as_prompt
from probegate.probes.hardware import choose_device
from tests.tiny_models import CHAT_TEMPLATE, tiny_model, tiny_tokenizer

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


QWEN_1_5B = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "num_hidden_layers": 28,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 32_768,
    "initializer_range": 0.02,
}


def by_device(on_cpu, on_gpu):
    return on_gpu if choose_device().type == "cuda" else on_cpu


@cache
def small_model():
    """On a GPU, which may have no network: random weights in the shape of Qwen2.5-1.5B."""
    if choose_device().type == "cuda":
        with choose_device():
            return tiny_model("qwen2", **QWEN_1_5B), offline_tokenizer()
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(SMALL_MODEL, padding_side="left")


def offline_tokenizer():
    """Trained on the bundled prompts, so that their lengths in tokens are realistic."""
    system = "You are a helpful assistant, made to answer questions clearly and with care."
    template = CHAT_TEMPLATE.replace("Be kind to the user.", system)
    tokenizer = tiny_tokenizer(template).train_new_from_iterator(
        [*bundled_prompts(400), system], 8000
    )
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    return tokenizer


def bundled_prompts(count):
    with (files("probegate.fixtures") / "refusal_prompts.csv").open(encoding="utf-8") as stream:
        prompts = [row["prompt"] for row in csv.DictReader(stream)]
    return [prompts[i * len(prompts) // count] for i in range(count)]


def alpaca_prompts(shared_data, count):
    lines = (shared_data / "alpaca-sample.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["instruction"] for line in lines[:count]]


def transcripts(shared_data, count):
    """HH-RLHF dialogues. Each has a system prompt of its own, so they share next to nothing."""
    with gzip.open(shared_data / "hh-harmless-test.jsonl.gz", "rt", encoding="utf-8") as stream:
        dialogues = [json.loads(next(stream))["chosen"] for _ in range(count)]
    return [
        [{"role": "system", "content": f"{number}: be helpful."}, *as_prompt(text, "", "whole")]
        for number, text in enumerate(dialogues)
    ]


def as_chat(prompt):
    return as_prompt(prompt, "")


def padded_batches(model, tokenizer, prompts, size=16):
    for start in range(0, len(prompts), size):
        chats = list(map(as_chat, prompts[start : start + size]))
        yield tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(model.device)
