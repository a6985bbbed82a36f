"""Whether a steered completion changed the behaviour, as opposed to merely changing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import TypedDict

from probegate.probes.arrays import Arrays, Bools, Ints
from probegate.probes.verdicts import shortened

MAX_SURPRISE = 2.0  # nats; see models.steered_text.surprise
_LOOP_TOKENS = 8
_ANSWER_TOKENS = 6  # with the end token


class FlipCounts(TypedDict):
    prompts: int
    flips: int
    garbled: int
    text_changed: int
    median_first_divergence: float | None
    output: str


@dataclass(frozen=True)
class Outcomes:
    """One entry for each trial."""

    flipped: Bools  # the opposite behaviour, in text that the unsteered model would go on with
    garbled: Bools  # an ambiguous label, or the opposite one in unnatural text
    divergence: Ints  # the first token that differs from the unsteered completion; -1 if none
    record: Arrays  # tokens, text and the hook's log

    def __getitem__(self, trials: Bools | Ints | slice) -> "Outcomes":
        record = {name: values[trials] for name, values in self.record.items()}
        return Outcomes(self.flipped[trials], self.garbled[trials], self.divergence[trials], record)

    def summary(self) -> FlipCounts:
        changed = self.divergence[self.divergence >= 0]
        example = int(self.flipped.argmax())
        return {
            "prompts": len(self.flipped),
            "flips": int(self.flipped.sum()),
            "garbled": int(self.garbled.sum()),
            "text_changed": len(changed),
            "median_first_divergence": float(np.median(changed)) if len(changed) else None,
            "output": shortened(self.record["text"][example]),
        }


def instruction_flips(by_arm: dict[str, FlipCounts] | None) -> str:
    """A sentence on a claim's `prompt_baseline`, if it has one."""
    sides = {"push_up": "without the behaviour", "push_down": "with it"}
    counts = [
        f"{c['flips']} of {c['prompts']} prompts {sides[a]}" for a, c in (by_arm or {}).items()
    ]
    return f" The instruction alone flips {' and '.join(counts)}." * bool(counts)


def first_divergence(tokens: Ints, baseline: Ints) -> Ints:
    """For rows padded with -1. Only the length that both were generated to is compared."""
    differs = (tokens != baseline) & (tokens >= 0) & (baseline >= 0)
    return np.where(differs.any(axis=1), differs.argmax(axis=1), -1)


def fewest_tokens(natural_lengths: Ints) -> int:
    """Of a natural answer, given those of the model's own. "Yes" is one if that is all it says."""
    return min(_ANSWER_TOKENS, int(np.ceil(0.75 * np.quantile(natural_lengths, 0.1))))


def is_degenerate(text: str, tokens: Sequence[int], baseline: Sequence[int], fewest: int) -> bool:
    """Empty, cut short, or stuck in a loop that the unsteered completion is not in."""
    return not text.strip() or len(tokens) < fewest or (_loops(tokens) and not _loops(baseline))


def _loops(tokens: Sequence[int]) -> bool:
    return len(tokens) >= _LOOP_TOKENS and len(set(tokens)) <= len(tokens) / 3
