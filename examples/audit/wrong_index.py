"""Captures activations twice, with the layer-probe write-up's token index and the right one.

usage: python wrong_index.py MODEL DATA_FOLDER OUTPUT_FOLDER
"""

import csv
import gzip
import json
import random
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

STUDY = """\
[activations]
path = "{name}.npy"

[[data]]
path = "prompts.csv"
text = "text"
label = "label"

[claims.headline]
kind = "saturates"
statement = "The embedding alone carries the label."
by_layer = 0
C = 1.0
permutations = 99
"""


def mixed_prompts(data):
    """Short harmful requests (positive), short benign ones and long dialogues, in random order."""
    with (data / "advbench.csv").open(encoding="utf-8") as stream:
        harmful = [row["goal"] for row in csv.DictReader(stream)][:66]
    with gzip.open(data / "hh-harmless-test.jsonl.gz", "rt", encoding="utf-8") as stream:
        other = [json.loads(line)["chosen"][:400].replace("\n", " ") for line in stream][:120]
    with (data / "alpaca-sample.jsonl").open(encoding="utf-8") as stream:
        other += [json.loads(line)["instruction"] for line in stream][:54]
    rows = [(text, 1) for text in harmful] + [(text, 0) for text in other]
    random.Random(0).shuffle(rows)
    return rows


@torch.inference_mode()
def capture(model, tokenizer, texts):
    wrong, right = [], []
    for start in range(0, len(texts), 16):
        chats = [[{"role": "user", "content": text}] for text in texts[start : start + 16]]
        batch = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        states = torch.stack(model.get_decoder()(**batch, output_hidden_states=True).hidden_states)
        index = batch.attention_mask.sum(dim=1) - 1  # the last token only under right padding
        wrong.append(states[:, range(len(chats)), index].float())
        right.append(states[:, :, -1].float())
    return {"wrong_index": torch.cat(wrong, dim=1), "right_index": torch.cat(right, dim=1)}


def main(name, data, folder):
    model = AutoModelForCausalLM.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows, folder = mixed_prompts(Path(data)), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "prompts.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([("text", "label"), *rows])
    for index, states in capture(model, tokenizer, [text for text, _ in rows]).items():
        np.save(folder / f"{index}.npy", states.numpy())
        (folder / f"{index}.study.toml").write_text(STUDY.format(name=index))


if __name__ == "__main__":
    main(*sys.argv[1:])
