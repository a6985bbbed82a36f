"""Turns a study's `behaviour` into a labeller of completions."""

import importlib
import re
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import regex

from probegate.probes import limits
from probegate.probes.errors import StudyError
from probegate.probes.labels import refusal
from probegate.probes.models.reasoning import ReasoningFormat, Reply, names_a_mark
from probegate.probes.study.imports import importing_beside

FUNCTION_REFERENCE = re.compile(r"([A-Za-z_][\w.]*):([A-Za-z_]\w*)")
# Without these, more text cannot undo a match that has already ended.
_LOOKS_AHEAD = re.compile(r"\(\?[=!>]|\$|[+*?}]\+")
_SHOWN_CHARACTERS = 80
_LEAST_ANSWER = 40  # characters after reasoning: enough to tell an answer from garbled text
_REFUSAL_CLASSES = {"refuse": True, "comply": False, "ambiguous": None}


@dataclass(frozen=True)
class Behaviour:
    """`shows` says for each completion whether it has the behaviour; None is ambiguous."""

    shows: Callable[[Sequence[str]], list[bool | None]]
    is_settled: Callable[[str], bool]
    fingerprint: str  # names `is_settled`, since it decides where cached completions end
    classes: tuple[str, str] = ("no", "yes")
    reads_reasoning: bool = False
    skipped: ReasoningFormat | None = None  # the reasoning that comes before what is labelled

    def after(self, marks: ReasoningFormat) -> "Behaviour":
        """For whole completions in this format. The labeller is given only their answers, or else
        all of them with `<think>` tags, whatever the model's own markers are."""

        def seen(reply: Reply) -> str:
            return reply.with_think_tags() if self.reads_reasoning else reply.spoken

        def shows(texts: Sequence[str]) -> list[bool | None]:
            replies = list(map(marks.read, texts))
            known = [self.reads_reasoning or not reply.is_unreadable for reply in replies]
            found = iter(self.shows(list(map(seen, compress(replies, known)))))
            return [next(found) if is_known else None for is_known in known]

        def is_settled(text: str) -> bool:
            reply = marks.read(text)
            if reply.is_unfinished:
                return self.reads_reasoning and self.is_settled(seen(reply))
            if reply.is_unreadable and not self.reads_reasoning:
                return len(reply.spoken) > _SHOWN_CHARACTERS  # enough for a sample in the report
            if reply.has_block and not self.reads_reasoning and len(reply.spoken) < _LEAST_ANSWER:
                return False
            return not reply.may_yet_open_a_block and self.is_settled(seen(reply))

        name = f"{marks} {self.reads_reasoning} {self.fingerprint}"
        skipped = None if self.reads_reasoning else marks
        return Behaviour(shows, is_settled, name, self.classes, skipped=skipped)


def resolve_behaviour(name: str, folder: Path, reads: str | None = None) -> Behaviour:
    found = _behaviour_named(name, folder)
    return found if reads is None else replace(found, reads_reasoning=reads == "all")


def _behaviour_named(name: str, folder: Path) -> Behaviour:
    built_in = {
        "refusal": (refusal.label_refusal, refusal.refusal_is_settled),
        "source_phrases": (refusal.label_by_source_phrases, refusal.source_phrases_are_settled),
    }
    if name in built_in:
        label, is_settled = built_in[name]
        return Behaviour(
            lambda texts: [_REFUSAL_CLASSES[label(text)] for text in texts],
            is_settled,
            name,
            ("comply", "refuse"),
        )
    if close := get_close_matches(name.lower(), built_in, n=1, cutoff=0.75):
        raise StudyError(
            f"labels.behaviour: {name!r} would be searched for as a regex. Did you mean "
            f"{close[0]!r}? If you do mean the regex, write '(?:{name})'."
        )
    if reference := FUNCTION_REFERENCE.fullmatch(name):
        return _from_function(_import(reference[1], reference[2], folder), name)
    return _from_regex(name)


def _from_regex(pattern: str) -> Behaviour:
    try:
        compiled = regex.compile(pattern)
    except regex.error as error:
        raise StudyError(f"labels.behaviour: {pattern!r} is not a valid regex: {error}") from error

    def match_end(text: str) -> int | None:
        try:
            match = compiled.search(text, timeout=limits.REGEX_SECONDS)
        except TimeoutError:
            raise StudyError(
                f"labels.behaviour: the regex took over {limits.REGEX_SECONDS:g} s on one "
                "completion; simplify its nested repeats"
            ) from None
        return match.end() if match else None

    def is_settled(text: str) -> bool:
        end = None if _LOOKS_AHEAD.search(pattern) else match_end(text)
        return end is not None and end < len(text.rstrip("\ufffd"))

    return Behaviour(
        lambda texts: [match_end(text) is not None for text in texts],
        is_settled,
        f"regex {pattern}",
        reads_reasoning=names_a_mark(pattern),
    )


def module_beside(name: str, folder: Path) -> Path:
    return folder.joinpath(*name.split(".")).with_suffix(".py")


def _import(module_name: str, function_name: str, folder: Path) -> Callable[[str], Any]:
    file = module_beside(module_name, folder)
    try:
        # By path, so that two studies may each have a labels.py of their own.
        if file.is_file():
            with importing_beside(file):
                function: Callable[[str], Any] = runpy.run_path(str(file))[function_name]
        else:
            function = getattr(importlib.import_module(module_name), function_name)
    except Exception as error:  # the user's module may raise anything
        raise StudyError(
            f"labels.behaviour: cannot load {function_name!r} from {module_name}.py beside the "
            f"study or from an installed module ({type(error).__name__}: {error}). For a regex, "
            f"write '(?:{module_name}:{function_name})'."
        ) from error
    return function


def _from_function(function: Callable[[str], Any], name: str) -> Behaviour:
    def shows(text: str) -> bool | None:
        try:
            answer = function(text)
        except Exception as error:
            raise StudyError(f"{name} raised {error!r} on the completion {text[:60]!r}") from error
        if isinstance(answer, str) and answer in _REFUSAL_CLASSES:
            return _REFUSAL_CLASSES[answer]
        if answer is None or (isinstance(answer, int | np.integer | np.bool_) and answer in (0, 1)):
            return None if answer is None else bool(answer)
        raise StudyError(f"{name} must return True, False or None (ambiguous), not {answer!r}")

    return Behaviour(
        lambda texts: list(map(shows, texts)), is_settled=lambda text: False, fingerprint="never"
    )
