"""The token ids of a target and its controls."""

from collections.abc import Sequence

from probegate.probes.data.prompts import Prompt
from probegate.probes.errors import StudyError
from probegate.probes.models.rendering import Renderer

_LEAST_CONTROLS = 3  # two would fit any shift and temperature exactly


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
