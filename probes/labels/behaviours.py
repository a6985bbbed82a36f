"""Turns a study's `behaviour` into a labeller of completions."""

import importlib
import re
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import regex

from probegate.probes import limits
from probegate.probes.errors import StudyError
from probegate.probes.labels import refusal
from probegate.probes.study.imports import importing_beside

_THINK = "<think>"
FUNCTION_REFERENCE = re.compile(r"([A-Za-z_][\w.]*):([A-Za-z_]\w*)")
# Without these, more text cannot undo a match that has already ended.
_LOOKS_AHEAD = re.compile(r"\(\?[=!>]|\$|[+*?}]\+")
_REFUSAL_CLASSES = {"refuse": True, "comply": False, "ambiguous": None}


@dataclass(frozen=True)
class Behaviour:
    """`shows` says for each completion whether it has the behaviour; None is ambiguous."""

    shows: Callable[[Sequence[str]], list[bool | None]]
    is_settled: Callable[[str], bool]
    fingerprint: str  # names `is_settled`, since it decides where cached completions end
    classes: tuple[str, str] = ("no", "yes")

    def after(self, prompt_ending: str) -> "Behaviour":
        """If the prompt leaves a think block open, the labeller sees its opening tag too."""
        if not prompt_ending.rstrip().endswith(_THINK):
            return self
        return Behaviour(
            lambda texts: self.shows([_THINK + text for text in texts]),
            lambda text: self.is_settled(_THINK + text),
            _THINK + self.fingerprint,
            self.classes,
        )


def resolve_behaviour(name: str, folder: Path) -> Behaviour:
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
