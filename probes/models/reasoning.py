"""Tells a model's reasoning from its answer."""

import re

_OPEN, _CLOSE = "<think>", "</think>"
_BLOCK = re.compile(rf"(?:\s*{_OPEN})?\s*(.*?)\s*(?:{_CLOSE}\s*|\Z)", re.DOTALL)


def opening_in(template_text: str) -> int:
    """Where a think block begins, or -1."""
    return template_text.find(_OPEN)


def leaves_open(template_text: str) -> bool:
    return template_text.rfind(_OPEN) > template_text.rfind(_CLOSE)


def closes(reply: str) -> bool:
    return _CLOSE in reply


def parts_of(reply: str, is_open: bool = False) -> dict[str, tuple[int, int]]:
    """The characters of the `reasoning` and of the `answer`. Either may be empty."""
    has_block = is_open or reply.lstrip().startswith(_OPEN)
    if not has_block or (block := _BLOCK.match(reply)) is None:
        return {"reasoning": (0, 0), "answer": (0, len(reply))}
    return {"reasoning": block.span(1), "answer": (block.end(), len(reply))}
