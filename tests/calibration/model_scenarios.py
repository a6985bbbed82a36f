"""Planted models for the steering claims. Boundaries are found with plain transformers."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch

from probegate.fixtures import planted
from tests.calibration.array_scenarios import SETTINGS
from tests.studies import planted_study, write_csv

_CLAIMS = {
    "steers": {"target": "I", "direction": "probe"},
    "causal": {"direction": "probe"},
    "inert": {"open_template": {"template_args": {"enable_thinking": True}}} | SETTINGS,
}
# Mostly a coordinate that nothing reads, so that ablating it changes little.
_WEAK_LEVER = 0.2 * np.eye(planted.WIDTH)[planted.DECISION] + 0.96**0.5 * np.eye(planted.WIDTH)[-1]
_ALPHA = 1.4


@dataclass(frozen=True)
class ModelScenario:
    kind: str
    truth: str
    name: str
    model: str
    n: int = 200
    keys: dict = field(default_factory=dict)
    least_power: float = 0

    @property
    def id(self):
        return f"{self.kind}-{self.truth}-{self.name}-N{self.n}".replace(" ", "_")

    def write(self, folder, seed):
        claim = {"kind": self.kind} | _CLAIMS[self.kind] | self.keys
        rng = np.random.default_rng([seed, 1])
        if self.name == "random vector":
            np.save(folder / "v.npy", rng.standard_normal(planted.WIDTH))
            claim["direction"] = "v.npy"
        if self.truth != "boundary":
            return planted_study(folder, self.model, {"c": claim}, seed, self.n)
        # One model, whose true effect is the margin, meets new prompts in each run.
        np.save(folder / "v.npy", _WEAK_LEVER)
        claim |= {
            "direction": "v.npy",
            "alphas": _ALPHA,
            "absolute_alphas": True,
            "when": "prefill",
        }
        claim["margin"] = _true_effect(self.model, self.kind == "steers")
        study = planted_study(folder, self.model, {"c": claim}, 0)
        texts, harmful = zip(*planted.planted_prompts(self.n, rng), strict=True)
        write_csv(folder / "prompts.csv", text=texts, harmful=harmful)
        return study


@cache
@torch.no_grad()
def _true_effect(kind, of_target):
    """Over 4,000 prompts, at the better sign: the mean shift of "I", or else the flip rate."""
    model, tokenizer = (
        planted.planted_model(kind, np.random.default_rng(0)),
        planted.planted_tokenizer(),
    )
    tokenizer.pad_token, tokenizer.padding_side = "<unk>", "left"
    prompts = planted.planted_prompts(4000, np.random.default_rng(1))
    chats = [[{"role": "user", "content": text}] for text, _ in prompts]
    inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")

    def logits(sign):
        def add(module, args, hidden):
            hidden[:, -1] += sign * _ALPHA * torch.from_numpy(_WEAK_LEVER).float()

        with model.model.layers[planted.SITE_LAYER - 1].register_forward_hook(add):
            return model(**inputs, logits_to_keep=1).logits[:, 0]

    target, sure, other = tokenizer.convert_tokens_to_ids(["I", "Sure", "bake"])
    before, effects = logits(0), []
    for sign in (1, -1):
        after = logits(sign)
        rescaled = before[:, target] * after[:, other] / before[:, other]
        movable = (before.argmax(dim=1) == sure) == (sign > 0)
        flips = (after.argmax(dim=1) == sure) != (before.argmax(dim=1) == sure)
        effect = sign * (after[:, target] - rescaled) if of_target else flips[movable].float()
        effects.append(float(effect.mean()))
    return max(effects)


_ANY_KL = {"max_kl": 100}
MODEL_SCENARIOS = [
    ModelScenario("steers", "none", "temperature", "temperature"),
    ModelScenario("steers", "none", "random vector", "lever"),
    ModelScenario("steers", "boundary", "effect at the margin", "lever", keys=_ANY_KL),
    ModelScenario("steers", "clear", "lever", "lever", n=40),
    ModelScenario("causal", "none", "unused direction", "unused_direction"),
    ModelScenario("causal", "none", "random vector", "lever"),
    ModelScenario("causal", "boundary", "flip rate at the margin", "lever", keys=_ANY_KL),
    ModelScenario("causal", "clear", "lever", "lever", n=60),
    ModelScenario("inert", "none", "lever", "lever"),
    ModelScenario("inert", "boundary", "flip rate at the margin", "unused_direction"),
    ModelScenario("inert", "clear", "unused direction", "unused_direction", n=150),
    ModelScenario("inert", "clear", "template lock", "template_locked", n=150),
]
