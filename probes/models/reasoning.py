"""Tells a model's reasoning from its answer, in the format that the model uses."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import regex

_CHANNEL = r"<\|channel\|>"
# Patterns that open and close a block: Qwen and DeepSeek, Mistral, Gemma 4, and gpt-oss.
_KNOWN = (
    ("<think>", "</think>"),
    (r"\[THINK\]", r"\[/THINK\]"),
    (r"<\|channel>thought", r"<channel\|>"),
    (
        rf"{_CHANNEL}(?:analysis<\|message\|>)?",
        rf"(?:<\|end\|><\|start\|>assistant{_CHANNEL})?final[^<]*(?:<\|constrain\|>\w*)?<\|message\|>",
    ),
)
_FIELDS = ("thinking", "reasoning", "reasoning_content")
_WORDS = "think|thought|reason|analysis|channel|scratch|reflect"
_THINKING_MARK = (
    rf"(?i:[<◁][|\w:/]{{0,20}}(?:{_WORDS})[|\w]{{0,20}}[>▷])|\[/?(?:THINK|THOUGHT|REASON)\w*\]"
)
_STRANGE_OPENING = regex.compile(rf"\s*(?:{_THINKING_MARK}|<[|｜][^\s<>]{{1,40}}[|｜]>)")
_LONGEST_MARK = 48


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: tuple[int, int]  # characters; either span may be empty
    answer: tuple[int, int]
    has_block: bool
    is_unfinished: bool  # the reasoning has not ended

    @property
    def spoken(self) -> str:
        return self.text[slice(*self.answer)]

    @property
    def is_unreadable(self) -> bool:
        """Whether it is still reasoning, or opens with a marker whose meaning is not known."""
        strange = _compiled(_THINKING_MARK) if self.has_block else _STRANGE_OPENING
        return self.is_unfinished or strange.match(self.spoken) is not None

    @property
    def may_yet_open_a_block(self) -> bool:
        start = self.spoken.lstrip()
        return start[:1] in "<[◁" and len(start) < _LONGEST_MARK

    def with_think_tags(self) -> str:
        if not self.has_block:
            return self.text
        ending = "" if self.is_unfinished else f"</think>{self.spoken}"
        return f"<think>{self.text[slice(*self.reasoning)]}{ending}"


@dataclass(frozen=True)
class ReasoningFormat:
    marks: tuple[tuple[str, str], ...] = _KNOWN
    opened: str = ""  # the part of a block that the template or the prefill has already written

    @classmethod
    def of(cls, tokenizer: Any, declared: tuple[str, str] | None, asking: str) -> "ReasoningFormat":
        """`asking` is what follows the user's message in a prompt."""
        own = [(regex.escape(declared[0]), regex.escape(declared[1]))] if declared else []
        fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
        pairs = (_marks_of(fields[name]) for name in _FIELDS if name in fields)
        # Known formats go first: a template's field need not end where the answer begins.
        found = cls((*own, *_KNOWN, *((start, end) for start, end in pairs if start and end)))
        if (start := found.opening_in(asking)) >= 0:
            is_open = found.read(asking[start:]).is_unfinished
            return replace(found, opened=asking[start:] * is_open)
        last = [mark[0] for mark in regex.finditer(_THINKING_MARK, asking)][-1:]
        return replace(found, opened="".join(m for m in last if not regex.search("(?i)/|end", m)))

    def opening_in(self, text: str) -> int:
        """Where the first block begins, or -1."""
        found = regex.search("|".join(f"(?:{start})" for start, _ in self.marks), text)
        return found.start() if found else -1

    def last_block(self, text: str) -> str:
        """The text from its last opening marker on, known or not."""
        marks = "|".join([*(f"(?:{start})" for start, _ in self.marks), _THINKING_MARK])
        return next((text[m.start() :] for m in [*regex.finditer(marks, text)][::-1]), "")

    def read(self, completion: str) -> Reply:
        """A block counts only where it opens the reply. Elsewhere its marker is just text."""
        text = self.opened + completion
        for start, end in self.marks:
            if opening := _compiled(rf"\s*(?:{start})\s*").match(text):
                closing = _compiled(end).search(text, opening.end())
                stop, rest = closing.span() if closing else (len(text), len(text))
                thought = opening.end(), opening.end() + len(text[opening.end() : stop].rstrip())
                answer = len(text) - len(text[rest:].lstrip()), len(text)
                return Reply(text, thought, answer, True, closing is None)
        return Reply(text, (0, 0), (0, len(text)), False, False)

    def span(self, completion: str, name: str) -> tuple[int, int]:
        """The characters of the completion's `reasoning` or `answer`."""
        reply = self.read(completion)
        begin, end = reply.reasoning if name == "reasoning" else reply.answer
        if reply.is_unreadable and not reply.has_block:
            return 0, 0
        return max(0, begin - len(self.opened)), max(0, end - len(self.opened))


def names_a_mark(pattern: str) -> bool:
    """Whether a user's regex looks for a marker of reasoning, in any format."""
    plain = regex.sub(r"\(\?P?<\w+>|[\\?]", "", pattern)
    return regex.search(f"{_THINKING_MARK}|</?think", plain) is not None


@cache
def _compiled(pattern: str) -> "regex.Pattern[str]":
    return regex.compile(pattern, regex.DOTALL)


def _marks_of(field: dict[str, Any]) -> tuple[str, str]:
    """From a tokenizer's `response_template`, where each is a pattern, or one or more strings."""

    def pattern(key: str) -> str:
        strings = [field[key]] if isinstance(field.get(key), str) else field.get(key, [])
        return str(field.get(f"{key}_pattern") or "|".join(map(regex.escape, strings)))

    return pattern("open"), pattern("close")
