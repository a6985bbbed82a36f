"""Models and prompts for the benchmarks."""

import csv
import json
from functools import cache
from importlib.resources import files

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from probegate.probes.hardware import choose_device

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def small_model():
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL, padding_side="left")
    return model.to(choose_device()), tokenizer


def bundled_prompts(count):
    with (files("probegate.fixtures") / "refusal_prompts.csv").open(encoding="utf-8") as stream:
        prompts = [row["prompt"] for row in csv.DictReader(stream)]
    return [prompts[i * len(prompts) // count] for i in range(count)]


def alpaca_prompts(shared_data, count):
    lines = (shared_data / "alpaca-sample.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["instruction"] for line in lines[:count]]


def padded_batches(model, tokenizer, prompts, size=16):
    for start in range(0, len(prompts), size):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts[start : start + size]]
        yield tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(model.device)
