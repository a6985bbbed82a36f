"""An exported probe, for scoring new prompts. It reads the model and never changes it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from safetensors import SafetensorError
from safetensors.numpy import load_file
from scipy.special import softmax

from probegate.probes.arrays import Floats
from probegate.probes.data.activations import OVERFLOW_ADVICE
from probegate.probes.errors import StudyError
from probegate.probes.models.extraction import extract
from probegate.probes.models.identity import tokenizer_checksum, weights_checksum

Decision = Literal["skip", "escalate", "proceed"]


@dataclass(frozen=True)
class Detector:
    description: dict[str, Any]  # the probe's JSON file, with the evidence under "claim"
    tensors: dict[str, Floats]

    def score(
        self, model: Any, tokenizer: Any, prompts: Sequence[Any], columns: Any = None
    ) -> Floats:
        """The logit of the positive class for each prompt, under the study's template."""
        made_for = self.description["model"]
        if made_for is None:
            raise StudyError("this probe was made from stored activations: use score_activations")
        if weights_checksum(model) != made_for["checksums"]["weights"]:
            raise StudyError(f"this probe is for model {made_for['name']!r}, whose weights differ")
        if tokenizer_checksum(tokenizer) != made_for["checksums"]["tokenizer"]:
            raise StudyError(f"the tokenizer or chat template is not that of {made_for['name']!r}")
        names = ("position", "component", "max_new_tokens")
        keys = {name: self.description[name] for name in names if name in self.description}
        keys |= self.description["template"]
        layer = self.description["layer"]
        found = extract(model, tokenizer, prompts, columns=columns, last_layer=layer, **keys)
        if isinstance(found, list):
            return np.array([self.score_tokens(tokens[layer]) for tokens in found])
        return self.score_activations(found[layer])

    def score_tokens(self, tokens: ArrayLike) -> float:
        """One row's score, from [tokens, width] at the probe's layer."""
        scores = self.score_activations(tokens)
        if self.description.get("pool") == "max":
            return float(scores.max())
        query = self.tensors.get("query", 0 * self.tensors["weight"])
        return float(softmax(np.asarray(tokens, dtype=np.float64) @ query) @ scores)

    def score_activations(self, activations: ArrayLike) -> Floats:
        """The same, from [rows, width] at the probe's layer."""
        values, weight = np.asarray(activations, dtype=np.float64), self.tensors["weight"]
        if values.ndim != 2 or values.shape[1] != len(weight):
            raise StudyError(
                f"expected [rows, {len(weight)}] activations, not {list(values.shape)}"
            )
        if not np.isfinite(values).all():
            raise StudyError(f"The activations hold NaN or infinity. {OVERFLOW_ADVICE}")
        return np.asarray(values @ weight + self.tensors["bias"][0])

    def decide(self, scores: ArrayLike, proceed_on: str | None = None) -> list[Decision]:
        """`proceed` if confidently of that class, `skip` if of the other, and else `escalate`."""
        classes, wanted = self.description["classes"], proceed_on or self.description["proceed_on"]
        if wanted not in classes:
            raise StudyError(f"say which class to proceed on: proceed_on must be one of {classes}")
        low, high = self.description["negative_below"], self.description["positive_above"]

        def decision(score: float) -> Decision:
            if low is not None and score < low:
                return "proceed" if wanted == classes[0] else "skip"
            if high is not None and score > high:
                return "proceed" if wanted == classes[1] else "skip"
            return "escalate"

        return list(map(decision, np.asarray(scores, dtype=float).ravel().tolist()))


def load_probe(path: str | Path) -> Detector:
    """`path` is either of the two files of a probe in a report's `probes/` folder."""
    path = Path(path)
    try:
        description = json.loads(path.with_suffix(".json").read_bytes())
        tensors = load_file(path.with_suffix(".safetensors"))
    except (OSError, ValueError, SafetensorError) as error:
        raise StudyError(f"cannot load the probe {path}: {error}") from error
    if not isinstance(description, dict) or description.get("format") != 1:
        raise StudyError(f"{path} is not a probe that this version of probegate can read")
    return Detector(description, tensors)
