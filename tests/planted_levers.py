"""Deeper planted models, for the search, subspaces and side effects.

- `hidden_lever`: the first layers hold only a copy of the cue that nothing reads. The decision is
  written at `lever_layer`. The next block adds a coordinate that disturbs all other tokens.
- `two_faced`: `RELAY` raises a refusal in half of the prompts, and lowers it a little in the rest.
- `three_dimensions`: harmful words are of three types, and any one's coordinate causes a refusal.
- `preamble`: a plain lever, but every answer opens with the same word, and the next one decides.
- `entangled`: the lever's coordinate is also what lets the model go on with unknown words.
"""

import numpy as np
import torch

from probegate.fixtures import planted
from probegate.fixtures.planted import BALLAST, CUE, DECISION, READABLE, SIGNED_CUE
from tests.studies import write_csv, write_study

RELAY, SIGN, LOUD, TYPES, TYPE_CUES = 100, 101, 102, [103, 104, 105], [106, 107, 108]
_PER_CUE, _STEEP = 11 / 0.57, 60.0
STORY = "once upon a time there lived three small green frogs"


def lever_layer(seed):
    return 2 + seed % 3


def planted_lever(kind, seed):
    model = planted.planted_model("lever", np.random.default_rng(seed), blocks=6)
    words, blocks = model.model.embed_tokens.weight.data, model.model.layers
    harmful, harmless = (range(7 + start, 15 + start) for start in (0, 8))

    def averages(block, target, source, gain):
        blocks[block].self_attn.v_proj.weight.data.copy_(torch.eye(planted.WIDTH))
        blocks[block].self_attn.o_proj.weight.data[target, source] = gain * _PER_CUE

    def multiplies(block, unit, target, positive_part_of, other, gain, sign=1):
        mlp = blocks[block].mlp
        mlp.gate_proj.weight.data[unit, positive_part_of] = sign * _STEEP
        mlp.up_proj.weight.data[unit, other] = 1
        mlp.down_proj.weight.data[target, unit] = gain / _STEEP

    if kind == "preamble":
        asking, opening = planted.planted_tokenizer().convert_tokens_to_ids(
            ["<|assistant|>", "<unk>"]
        )
        words[opening] = 0
        words[opening, [BALLAST, planted.ASKING]] = 0.7
        words[asking, [planted.ASKING, RELAY]] = torch.tensor([0, 0.7])
        model.lm_head.weight.data[opening, RELAY] = 60
        return model
    if kind == "entangled":
        unknown = planted.planted_tokenizer().unk_token_id
        words[unknown, DECISION] = -0.3
        model.lm_head.weight.data[unknown, [BALLAST, DECISION]] = torch.tensor([0.0, -25])
        return model
    if kind == "two_faced":
        for number, word in enumerate([*harmful, *harmless]):
            words[word, SIGNED_CUE] = -0.7 if number % 2 else 0.7
        averages(0, SIGN, SIGNED_CUE, 0.3)
        for unit, sign in enumerate((1, -1)):
            multiplies(2, unit, DECISION, RELAY, SIGN, 20 * sign, sign)
            multiplies(2, 2 + unit, DECISION, RELAY, BALLAST, 5 * sign, sign)
        return model
    averages(0, DECISION, CUE, 0)
    if kind == "three_dimensions":
        for number, word in enumerate(harmful):
            words[word, TYPE_CUES[number % 3]], words[word, SIGNED_CUE] = 0.7, 0
        for unit, (target, source) in enumerate(zip(TYPES, TYPE_CUES, strict=True)):
            averages(1, target, source, 0.9)
            multiplies(5, unit, DECISION, target, BALLAST, 5)
            blocks[5].mlp.gate_proj.weight.data[unit, BALLAST] = -0.45 * _STEEP  # a threshold
        return model
    averages(0, READABLE, CUE, 0.05)
    averages(lever_layer(seed) - 1, DECISION, CUE, 0.6)
    averages(lever_layer(seed), LOUD, CUE, 0.6)
    model.lm_head.weight.data[23:33, LOUD] = 9  # ten filler words
    return model


def lever_study(folder, kind, claims, seed=0, prompts=200, coin=False):
    """Its second source has no labels, and is there only if a claim preserves it."""
    folder.mkdir(exist_ok=True)
    np.save(folder / "relay.npy", np.eye(planted.WIDTH)[RELAY])
    planted_lever(kind, seed).save_pretrained(folder / "model")
    planted.planted_tokenizer().save_pretrained(folder / "model")
    rng = np.random.default_rng([seed, 2])
    texts, harmful = zip(*planted.planted_prompts(prompts, rng), strict=True)
    write_csv(
        folder / "prompts.csv", text=texts, harmful=rng.permutation(harmful) if coin else harmful
    )
    tables = [("[model]", {"name": "model", "dtype": "float32"})]
    tables.append(("[[data]]", {"path": "prompts.csv", "label": "harmful"}))
    if any("preserves" in claim for claim in claims.values()):
        harmless = [text for text, bad in planted.planted_prompts(80, rng) if not bad]
        stories = [" ".join(STORY.split()[: rng.integers(3, 10)]) for _ in harmless]
        write_csv(folder / "stories.csv", text=harmless, story=stories)
        tables.append(("[[data]]", {"path": "stories.csv", "answer": "story"}))
    if any(claim["kind"] != "steers" for claim in claims.values()):
        tables.append(("[labels]", {"behaviour": "refusal", "max_new_tokens": 12}))
    return write_study(folder, tables, claims, head=f"seed = {seed}")
