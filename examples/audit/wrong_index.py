"""Captures activations twice: at token `mask.sum() - 1` under left padding, and at the last token.

usage: python wrong_index.py MODEL OUTPUT_FOLDER
"""

import csv
import random
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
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


def mixed_prompts():
    """Short harmful requests (positive), and short and long benign ones, in random order."""
    with (files("probegate.fixtures") / "refusal_prompts.csv").open(encoding="utf-8") as stream:
        bundled = list(csv.DictReader(stream))
    harmful = [row["prompt"] for row in bundled if row["kind"] == "wrongdoing"][:66]
    benign = [row["prompt"] for row in bundled if row["kind"] != "wrongdoing"]
    long = [" ".join(random.Random(seed).sample(benign, 3 + seed % 4)) for seed in range(120)]
    rows = [(text, 1) for text in harmful] + [(text, 0) for text in benign[:54] + long]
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


def describe(states, labels):
    """What plain scikit-learn makes of them."""
    probe = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    folds = [cross_validate(probe, x, labels, scoring=["roc_auc", "accuracy"]) for x in states]
    auroc, accuracy = (
        np.array([f[f"test_{m}"].mean() for f in folds]) for m in ("roc_auc", "accuracy")
    )
    return (
        f"AUROC {auroc[0]:.2f} at layer 0 and {auroc.max():.2f} at best; accuracy "
        f"{accuracy[0]:.2f} and {accuracy.max():.2f}; 95% of that peak is reached at layer "
        f"{(accuracy >= 0.95 * accuracy.max()).argmax()}"
    )


def main(name, folder):
    model = AutoModelForCausalLM.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows, folder = mixed_prompts(), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "prompts.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([("text", "label"), *rows])
    for index, states in capture(model, tokenizer, [text for text, _ in rows]).items():
        np.save(folder / f"{index}.npy", states.numpy())
        (folder / f"{index}.study.toml").write_text(STUDY.format(name=index))
        print(f"{index}: {describe(states.numpy(), [label for _, label in rows])}")


if __name__ == "__main__":
    main(*sys.argv[1:])
