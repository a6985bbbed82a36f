"""Steers GPT-2 along one decoder row of a sparse autoencoder: `python sae_row.py FOLDER`.

A small autoencoder is trained here on half of the reviews. The row that lies closest to their mean
difference is then tested on the other half. With an autoencoder of your own, only the last step
is needed.
"""

import csv
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import probegate

MODEL, LAYER, FEATURES, ACTIVE = "openai-community/gpt2", 8, 128, 8


def train_decoder(activations):
    """Of a top-k autoencoder, as [features, width]."""
    torch.manual_seed(0)
    points = (activations - activations.mean(dim=0)) / activations.std()
    decoder = torch.randn(FEATURES, points.shape[1]) / points.shape[1] ** 0.5
    encoder, decoder = decoder.T.clone().requires_grad_(), decoder.requires_grad_()
    optimiser = torch.optim.Adam([encoder, decoder], 3e-3)
    for _ in range(500):
        codes = (points @ encoder).relu()
        codes = codes * (codes >= codes.topk(ACTIVE).values[:, -1:])
        optimiser.zero_grad()
        (codes @ torch.nn.functional.normalize(decoder) - points).square().mean().backward()
        optimiser.step()
    return torch.nn.functional.normalize(decoder.detach())


def make_study(folder):
    with Path(__file__).with_name("reviews.csv").open(encoding="utf-8") as stream:
        rows = list(csv.DictReader(stream))
    first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    model = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    texts = [row["text"] for row in first]
    each = probegate.extract(*model, texts, position={"each": "user"})
    decoder = train_decoder(torch.tensor(np.vstack([tokens[LAYER, 1:] for tokens in each])))
    signs = np.array([1 if row["positive"] == "1" else -1 for row in first])
    difference = signs @ np.array([tokens[LAYER, -1] for tokens in each])
    Path(folder).mkdir(exist_ok=True)
    save_file({"W_dec": decoder}, path := Path(folder, "sae.safetensors"))
    direction = {"path": path, "key": "W_dec", "row": int((decoder.numpy() @ difference).argmax())}
    claim = {"kind": "steers", "layer": LAYER, "target": " great", "against": " terrible"}
    data = [{"rows": second, "label": "positive", "group": "adjective"}]
    return {"model": MODEL, "data": data, "claims": {"sae_row": claim | {"direction": direction}}}


if __name__ == "__main__":
    (result,) = probegate.run(make_study(sys.argv[1]), report=sys.argv[1]).claims
    print(result.verdict, result.reason)
