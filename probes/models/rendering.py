"""From prompts to token ids, with the tokens at which each is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from probegate.probes.data.prompts import Prompt, prompt_text
from probegate.probes.errors import StudyError
from probegate.probes.study.sites import Marker, MeanOver, Position
from probegate.probes.study.template import Template

_CHUNK_ROWS = 256  # the tokenizer's records are many times the size of the ids
_SENTINEL = "\ue000probegate\ue000"


@dataclass(frozen=True)
class Encoded:
    """A prompt's tokens, and its site: the residual is the mean over `ids[start:stop]`."""

    ids: tuple[int, ...]
    start: int
    stop: int

    def up_to_site(self) -> "Encoded":
        """Later tokens cannot affect the site."""
        return Encoded(self.ids[: self.stop], self.start, self.stop)


@dataclass(frozen=True)
class Renderer:
    tokenizer: Any
    template: Template
    context_length: int | None = None

    @property
    def uses_chat(self) -> bool:
        return self.template.chat and self.tokenizer.chat_template is not None

    def render(self, prompt: Prompt) -> str:
        template = self.template
        if template.system_prompt is not None and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": template.system_prompt}, *prompt]
        if not self.uses_chat:
            return prompt_text(prompt) + template.prefill
        is_answered = prompt[-1]["role"] == "assistant"
        text: str = self.tokenizer.apply_chat_template(
            prompt,
            tokenize=False,
            add_generation_prompt=not is_answered,
            continue_final_message=is_answered,
            **template.template_args,
        )
        return text + template.prefill

    def encode(
        self, prompts: Sequence[Prompt], position: Position, places: Sequence[str]
    ) -> list[Encoded]:
        texts = []
        for prompt, place in zip(prompts, places, strict=True):
            try:
                texts.append(self.render(prompt))
            except (TemplateError, ValueError, TypeError) as error:
                raise StudyError(f"{place}: the chat template rejects this: {error}") from error
        rows = list(zip(prompts, texts, places, strict=True))
        self._encode([max(rows, key=lambda row: len(row[1]))], "last")  # too long shows at once
        return [
            encoded
            for start in range(0, len(rows), _CHUNK_ROWS)
            for encoded in self._encode(rows[start : start + _CHUNK_ROWS], position)
        ]

    def _encode(self, rows: list[tuple[Prompt, str, str]], position: Position) -> list[Encoded]:
        # A chat template writes its own BOS; the tokenizer must not add a second.
        batch = self.tokenizer(
            [text for _, text, _ in rows],
            add_special_tokens=not self.uses_chat,
            return_offsets_mapping=True,
            verbose=False,
        )
        encoded = []
        for row, (prompt, text, place) in enumerate(rows):
            ids = tuple(batch["input_ids"][row])
            if self.context_length and len(ids) > self.context_length:
                raise StudyError(
                    f"{place}: the prompt has {len(ids):,} tokens, and the model's context holds "
                    f"{self.context_length:,}"
                )
            layout = _Layout(self, prompt, text, batch["offset_mapping"][row], place)
            start, stop = layout.site(position)
            if not 0 <= start < stop <= len(ids):
                raise StudyError(
                    f"{place}: position {position!r} is not among its {len(ids)} tokens"
                )
            encoded.append(Encoded(ids, start, stop))
        return encoded


@dataclass(frozen=True)
class _Layout:
    """Where the parts of one prompt lie in its rendered text."""

    renderer: Renderer
    prompt: Prompt
    text: str
    offsets: list[tuple[int, int]]
    place: str

    def site(self, position: Position) -> tuple[int, int]:
        count = len(self.offsets)
        if isinstance(position, MeanOver):
            if position.mean == "user":
                return self._tokens(*self._last_user_message())
            first, last = (index if index >= 0 else count + index for index in position.mean)
            return first, last + 1
        if isinstance(position, Marker):
            start, stop = self._tokens(*self._marker(position.marker))
            token = (start if position.offset < 0 else stop - 1) + position.offset
        elif position == "end_of_user":
            token = self._tokens(*self._last_user_message())[1] - 1
        else:
            token = count + (-1 if position == "last" else position)
        return token, token + 1

    def _tokens(self, begin: int, end: int) -> tuple[int, int]:
        inside = [i for i, (left, right) in enumerate(self.offsets) if left < end and right > begin]
        return (inside[0], inside[-1] + 1) if inside else (-1, -1)

    def _marker(self, marker: str) -> tuple[int, int]:
        speakers = [i for i, message in enumerate(self.prompt) if message["role"] != "system"]
        found = self.text.rfind(marker, self._message(speakers[0])[0]) if speakers else -1
        if found < 0:
            raise StudyError(f"{self.place}: no marker {marker!r} outside the system prompt")
        return found, found + len(marker)

    def _last_user_message(self) -> tuple[int, int]:
        users = [i for i, message in enumerate(self.prompt) if message["role"] == "user"]
        if not users:
            raise StudyError(f"{self.place}: the position needs a user message, and there is none")
        return self._message(users[-1])

    def _message(self, index: int) -> tuple[int, int]:
        """Found by rendering a stand-in, since the same words may also occur elsewhere."""
        stand_in = list(self.prompt)
        stand_in[index] = stand_in[index] | {"content": _SENTINEL}
        before, found, after = self.renderer.render(stand_in).partition(_SENTINEL)
        if not (found and self.text.startswith(before) and self.text.endswith(after)):
            raise StudyError(f"{self.place}: the chat template rewrites message {index + 1}")
        return len(before), len(self.text) - len(after)
