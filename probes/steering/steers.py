"""The trials of a `steers` claim: the direction and random ones, at both signs of each α."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probegate.probes.arrays import Arrays, Floats
from probegate.probes.data.prompts import Prompt
from probegate.probes.errors import StudyError
from probegate.probes.models.rendering import Renderer
from probegate.probes.steering.trials import TrialRunner

_LEAST_CONTROLS = 3  # two would fit any shift and temperature exactly


@dataclass(frozen=True)
class SteersTrials:
    alphas: Floats  # signed
    shifts: Arrays  # each measure as [directions, alphas, prompts, ...]
    count: int


def run_steers(
    runner: TrialRunner,
    vectors: Floats,
    magnitudes: Sequence[float],
    target: list[int],
    controls: list[int] | None,
) -> SteersTrials:
    alphas = np.concatenate([-np.array(magnitudes[::-1]), magnitudes])
    # Prompts vary slowest, so that a batch needs few rows of the cache.
    axes = np.arange(len(runner.prompts)), np.arange(len(vectors)), alphas
    prompt, vector, alpha = np.meshgrid(*axes, indexing="ij", sparse=True)
    trials = runner.trials(vectors, prompt, vector, alpha * runner.setup.alpha_unit)
    found = runner.shifts(trials, np.tile(target, (prompt.size, 1)), controls)
    shape = prompt.size, vector.size, alpha.size
    shifts = {name: np.moveaxis(v.reshape(*shape, *v.shape[1:]), 0, 2) for name, v in found.items()}
    return SteersTrials(alphas, shifts, runner.count)


def answer_tokens(renderer: Renderer, prompt: Prompt, text: str) -> list[int]:
    """The tokens of `text` as the start of an answer; alone, some tokenizers prepend a space."""
    tokenizer, before = renderer.tokenizer, renderer.render(prompt)
    head, whole, alone = tokenizer(
        [before, before + text, text], add_special_tokens=False
    ).input_ids
    tokens: list[int] = whole[len(head) :] if whole[: len(head)] == head else alone
    if not tokens:
        raise StudyError(f"{text!r} is empty once tokenized")
    if tokenizer.unk_token_id in tokens and tokenizer.unk_token not in text:
        raise StudyError(f"{text!r} is not in the model's vocabulary")
    return tokens


def control_tokens(
    renderer: Renderer, prompt: Prompt, controls: Sequence[str], target: Sequence[int]
) -> list[int]:
    """Each control's first token."""
    tokens = list(dict.fromkeys(answer_tokens(renderer, prompt, text)[0] for text in controls))
    if len(tokens) < _LEAST_CONTROLS or set(tokens) & set(target):
        raise StudyError(
            f"controls must begin with at least {_LEAST_CONTROLS} different tokens, none of "
            "which is in the target"
        )
    return tokens
