"""From prompts to token ids, with the tokens at which each is read."""

import datetime
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import compress, product
from operator import ne
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from probegate.probes.data.prompts import Prompt, prompt_text
from probegate.probes.errors import StudyError
from probegate.probes.models.reasoning import ReasoningFormat
from probegate.probes.study.sites import InColumn, Marker, MeanOver, Position, is_in_reply, span_of
from probegate.probes.study.template import Template

_CHUNK_ROWS = 256  # the tokenizer's records are many times the size of the ids
_PARTS = ("content", "tool_calls", "tools")
_SENTINEL = "\ue000probegate\ue000"


@dataclass(frozen=True)
class Encoded:
    """A prompt's tokens, and its site: the residual is the mean over `ids[start:stop]`.

    A site in an answer that the model has yet to write is empty.
    """

    ids: tuple[int, ...]
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def is_empty(self) -> bool:
        return self.stop <= self.start

    def up_to_site(self) -> "Encoded":
        """Later tokens cannot affect the site."""
        return Encoded(self.ids[: self.stop], self.start, self.stop)


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = compress(range(len(first)), map(ne, first, second))
    return next(differences, min(len(first), len(second)))


@cache
def _stopped_clock(day: datetime.date) -> str:
    """A macro that hides the templates' own clock, since they may be passed no function."""
    codes = [f"%{letter}" for letter in "aAbBdDeFHIjmMpSTyYzZ"]
    values = {code: day.strftime(code) for code in codes}
    values |= {f"%-{letter}": str(int(values[f"%{letter}"])) for letter in "dHIm"}
    filters = "".join(f"|replace({code!r}, {value!r})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


@dataclass(frozen=True)
class Renderer:
    tokenizer: Any
    template: Template
    context_length: int | None = None

    @property
    def uses_chat(self) -> bool:
        return self.template.chat and self.tokenizer.chat_template is not None

    def with_system(self, prompt: Prompt) -> Prompt:
        if self.template.system_prompt is None or prompt[0]["role"] == "system":
            return prompt
        return [{"role": "system", "content": self.template.system_prompt}, *prompt]

    def render(self, prompt: Prompt) -> str:
        if self.is_templated(prompt):
            text, bos = prompt[0]["content"], self.tokenizer.bos_token or ""
            lacks_bos = self._head.startswith(bos) and not text.lstrip().startswith(bos)
            return f"{bos * lacks_bos}{text}{self.template.prefill}"
        prompt = self.with_system(prompt)
        return (
            self._templated(prompt) if self.uses_chat else prompt_text(prompt)
        ) + self.template.prefill

    def _templated(self, prompt: Prompt) -> str:
        is_answered = prompt[-1]["role"] == "assistant"
        keys = self.template.template_args | next(
            ({"tools": m["tools"]} for m in prompt if "tools" in m), {}
        )
        source = self.tokenizer.get_chat_template(keys.get("chat_template"), keys.get("tools"))
        text: str = self.tokenizer.apply_chat_template(
            prompt,
            tokenize=False,
            add_generation_prompt=not is_answered,
            continue_final_message=is_answered,
            **keys | {"chat_template": _stopped_clock(self.template.date) + source},
        )
        return text

    @cached_property
    def reasoning(self) -> ReasoningFormat:
        asking = self.render([{"role": "user", "content": _SENTINEL}]).partition(_SENTINEL)[2]
        return ReasoningFormat.of(self.tokenizer, self.template.reasoning, asking)

    def reasoning_after(self, prompts: Sequence[Prompt], places: Sequence[str]) -> ReasoningFormat:
        """A row may open a block of its own, by its text or by what it asks of the template."""
        asked = [p[:-1] if p[-1]["role"] == "assistant" and len(p) > 1 else p for p in prompts]
        endings = dict(zip(map(self._ending, asked), places, strict=True))
        formats = {
            ReasoningFormat.of(self.tokenizer, self.template.reasoning, ending): place
            for ending, place in endings.items()
        }
        opened = commonprefix([each.opened for each in formats])  # noqa: RUF071
        if not opened and len(formats) > 1:
            least, *_, most = sorted(formats, key=lambda each: len(each.opened))
            raise StudyError(
                f"{formats[most]}: the prompt opens a block of reasoning, and that of "
                f"{formats[least]} does not. Give each kind of prompt a variant of its own."
            )
        return replace(self.reasoning, opened=opened)

    def _ending(self, prompt: Prompt) -> str:
        """What stands between the last message and the model's first token."""
        if self.uses_chat and not self.is_templated(prompt):
            marked = [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + _SENTINEL}]
            return self.render(marked).rpartition(_SENTINEL)[2]
        text = self.render(prompt).removesuffix(self.template.prefill)
        block = self.reasoning.last_block(text)
        # A marker in the middle of the user's words opens nothing.
        stands_apart = re.search(r"(?:^|[\n>\]:]) *$", text[: len(text) - len(block)][-8:])
        is_own = stands_apart or re.fullmatch(r"(?:<[^\s<>]*>|\[\w+\])\s*", block)
        return block * bool(is_own) + self.template.prefill

    @cached_property
    def _head(self) -> str:
        """What the template writes before the user's first message."""
        with suppress(TemplateError, ValueError, TypeError):
            if self.tokenizer.chat_template is not None:
                asked = [{"role": "user", "content": _SENTINEL}]
                return self._templated(asked).partition(_SENTINEL)[0]
        return ""

    @cached_property
    def _template_marks(self) -> list[str]:
        """The special tokens with which the template starts a conversation or a user's turn."""
        added = self.tokenizer.get_added_vocab() if self._head else []
        marks = [mark for mark in added if mark.strip() and mark in self._head]
        return marks + re.findall(r"^(?:<[^<>\s]+>)?(\[INST\]|<\|\w+\|>)", self._head)

    def is_templated(self, prompt: Prompt) -> bool:
        """Whether it is one string that has been through the model's chat template already."""
        text, marks = prompt[0]["content"].lstrip(), self._template_marks
        return len(prompt) == 1 and text.startswith(tuple(marks))

    def encode(
        self,
        prompts: Sequence[Prompt],
        position: Position,
        places: Sequence[str],
        columns: Mapping[str, Sequence[str]] | None = None,
    ) -> list[Encoded]:
        """For the position "divergence", each two prompts in turn are a pair."""
        if position == "divergence":
            return _at_divergence(self.encode(prompts, "last", places), places)
        cues = (
            (columns or {}).get(position.column, ()) if isinstance(position, InColumn) else places
        )
        if len(cues) != len(prompts):
            raise StudyError(f"position {position!r} needs one text for each prompt, in columns")
        texts, seen = [], set[tuple[str, str]]()
        for prompt, place in zip(prompts, places, strict=True):
            self._require_once(prompt, position, place)
            try:
                texts.append(self.render(prompt))
            except (TemplateError, ValueError, TypeError) as error:
                raise StudyError(f"{place}: the chat template rejects this: {error}") from error
            self._require_whole(prompt, texts[-1], place, seen)
        rows = list(zip(prompts, texts, places, cues, strict=True))
        self._encode([max(rows, key=lambda row: len(row[1]))], "last")  # too long shows at once
        return [
            encoded
            for start in range(0, len(rows), _CHUNK_ROWS)
            for encoded in self._encode(rows[start : start + _CHUNK_ROWS], position)
        ]

    def _require_once(self, prompt: Prompt, position: Position, place: str) -> None:
        """A prompt that holds its template is run as it is, which not every key can apply to."""
        if not any(self.is_templated([message]) for message in prompt if message["role"] == "user"):
            return
        template = self.template
        asks_more = template.system_prompt or template.template_args or len(prompt) > 1
        names_turn = position in ("end_of_user", "end_of_system") or span_of(position) == "user"
        if asks_more or names_turn:
            raise StudyError(
                f"{place}: the prompt already holds the chat template, so it takes no answer, "
                "system_prompt or template_args, and its turns cannot be told apart. Give the "
                "plain text, or a list of messages."
            )

    def _require_whole(
        self, prompt: Prompt, text: str, place: str, seen: set[tuple[str, str]]
    ) -> None:
        """A template may drop what it does not know. Each role's parts are tried once."""
        for (index, message), part in product(enumerate(prompt), _PARTS):
            if message.get(part) and (message["role"], part) not in seen:
                seen.add((message["role"], part))
                other = {key: value for key, value in message.items() if key != part}
                changed = [*prompt[:index], {"content": _SENTINEL} | other, *prompt[index + 1 :]]
                is_dropped = False
                with suppress(TemplateError, ValueError, TypeError):  # then it does read the part
                    is_dropped = self.render(changed) == text
                if is_dropped:
                    raise StudyError(
                        f"{place}: the chat template drops the {part} of message {index + 1} "
                        f"({message['role']}), so the model would never see that. Write it into "
                        "the text, remove it, or use a model whose template shows it."
                    )

    def _encode(
        self, rows: list[tuple[Prompt, str, str, str]], position: Position
    ) -> list[Encoded]:
        # A chat template writes its own BOS, and so may a prompt; the tokenizer must add no second.
        bos, batch = self.tokenizer.bos_token, dict[int, Any]()
        is_plain = [
            not (self.uses_chat or self.is_templated(prompt) or (bos and text.startswith(bos)))
            for prompt, text, _, _ in rows
        ]
        for adds in set(is_plain):
            own = [row for row in range(len(rows)) if is_plain[row] == adds]
            found = self.tokenizer(
                [rows[row][1] for row in own],
                add_special_tokens=adds,
                return_offsets_mapping=True,
                verbose=False,
            )
            batch |= dict(
                zip(own, zip(found["input_ids"], found["offset_mapping"], strict=True), strict=True)
            )
        encoded = []
        for row, (prompt, text, place, cue) in enumerate(rows):
            ids, offsets = tuple(batch[row][0]), batch[row][1]
            if self.context_length and len(ids) > self.context_length:
                raise StudyError(
                    f"{place}: the prompt has {len(ids):,} tokens, and the model's context holds "
                    f"{self.context_length:,}"
                )
            if is_in_reply(position) and prompt[-1]["role"] != "assistant":
                encoded.append(Encoded(ids, len(ids), len(ids)))
                continue
            layout = _Layout(self, self.with_system(prompt), text, offsets, place)
            start, stop = layout.site(position, cue)
            if not 0 <= start < stop <= len(ids):
                raise StudyError(
                    f"{place}: position {position!r} is not among its {len(ids)} tokens"
                )
            encoded.append(Encoded(ids, start, stop))
        return encoded


def _at_divergence(prompts: list[Encoded], places: Sequence[str]) -> list[Encoded]:
    if len(prompts) % 2:
        raise StudyError('position "divergence" needs an even number of prompts, in pairs')
    found = []
    for first, second, place in zip(prompts[::2], prompts[1::2], places[::2], strict=True):
        if (token := common_length(first.ids, second.ids)) == min(len(first.ids), len(second.ids)):
            raise StudyError(f"{place}: the pair differs at no token that both sides have")
        found += [Encoded(side.ids, token, token + 1) for side in (first, second)]
    return found


@dataclass(frozen=True)
class _Layout:
    """Where the parts of one prompt lie in its rendered text."""

    renderer: Renderer
    prompt: Prompt
    text: str
    offsets: list[tuple[int, int]]
    place: str

    def site(self, position: Position, cue: str) -> tuple[int, int]:
        count = len(self.offsets)
        if span := span_of(position):
            return self._tokens(*(self._last("user") if span == "user" else self._reply(span)))
        if isinstance(position, MeanOver) and not isinstance(position.mean, str):
            first, last = (index if index >= 0 else count + index for index in position.mean)
            return first, last + 1
        if isinstance(position, Marker):
            start, stop = self._tokens(*self._marker(position.marker))
            token = (start if position.offset < 0 else stop - 1) + position.offset
        elif isinstance(position, InColumn):
            token = self._tokens(*self._cue(cue))[1] - 1
        elif position in ("end_of_user", "end_of_system"):
            token = self._tokens(*self._last(str(position).removeprefix("end_of_")))[1] - 1
        else:
            token = count + (position if isinstance(position, int) else -1)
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

    def _last(self, role: str) -> tuple[int, int]:
        own = [i for i, message in enumerate(self.prompt) if message["role"] == role]
        if not own:
            raise StudyError(
                f"{self.place}: the position needs a {role} message, and there is none"
            )
        return self._message(own[-1])

    def _reply(self, span: str) -> tuple[int, int]:
        """A template may move reasoning into a block of its own, or add an empty one."""
        last = len(self.prompt) - 1
        asked = self.renderer.render([*self.prompt[:last], {"role": "user", "content": _SENTINEL}])
        turn_start = len(commonprefix([asked, self.text]))  # noqa: RUF071
        turn = self.text[turn_start:].removesuffix(self.renderer.template.prefill)
        marks, content = self.renderer.reasoning, self.prompt[-1]["content"]
        found, written = marks.opening_in(turn), marks.opening_in(content)
        if found < 0 or content[: max(written, 0)].strip():
            start, stop = self._message(last)
        else:
            start, stop = turn_start + found, turn_start + len(turn)
        # Data from a model whose template opens the block holds only the closing marker.
        reply = self.text[start:stop]
        continues = marks.opening_in(reply) != 0 and not marks.read(reply).is_unreadable
        begin, end = (marks if continues else replace(marks, opened="")).span(reply, span)
        if begin == end:
            raise StudyError(f"{self.place}: the assistant's message holds no {span}")
        return start + begin, start + end

    def _cue(self, cue: str) -> tuple[int, int]:
        """Its last occurrence in a user's message, or else in any; as a whole word if it is one."""
        order = sorted(
            range(len(self.prompt)), key=lambda i: (self.prompt[i]["role"] != "user", -i)
        )
        for pattern in (rf"(?<!\w){re.escape(cue)}(?!\w)", re.escape(cue)):
            search = re.compile(pattern, re.IGNORECASE)
            for index in (i for i in order if search.search(self.prompt[i]["content"])):
                if found := list(search.finditer(self.text, *self._message(index))):
                    return found[-1].span()
        raise StudyError(f"{self.place}: the prompt does not hold {cue[:60]!r}")

    def _message(self, index: int) -> tuple[int, int]:
        """Found by rendering a stand-in, since the same words may also occur elsewhere."""
        if self.renderer.is_templated(self.prompt):
            return 0, len(self.text)
        stand_in = list(self.prompt)
        stand_in[index] = stand_in[index] | {"content": _SENTINEL}
        before, found, after = self.renderer.render(stand_in).partition(_SENTINEL)
        if not (found and self.text.startswith(before) and self.text.endswith(after)):
            raise StudyError(f"{self.place}: the chat template rewrites message {index + 1}")
        return len(before), len(self.text) - len(after)
