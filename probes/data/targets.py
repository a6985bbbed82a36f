"""Labels as the probes see them."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from probegate.probes.arrays import Floats, Ints
from probegate.probes.errors import BrokenMeasurement, StudyError, nearest

_YES = {"1", "true", "yes", "y"}
_NO = {"0", "false", "no", "n"}
_POSITIVE_WORDS = ("1", "refuse", "positive")
_MISSING = {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "null", "nil", "?", "-", "--", "."}
_MAX_CLASSES = 20
_FORMATTED_NUMBER = re.compile(r"[-+]?\d[\d.\s]*([,．][\d.,]+|[\d.,]* ?%)")


@dataclass(frozen=True)
class Targets:
    """One row of values for two classes or a continuous target; else one row for each class."""

    values: Floats  # [outputs, rows]
    classes: tuple[str, ...]  # the positive class is the last of two; empty if continuous
    positive_is_known: bool = True

    @property
    def is_continuous(self) -> bool:
        return not self.classes

    def require_sign(self, what: str) -> None:
        if len(self.classes) != 2 or not self.positive_is_known:
            raise StudyError(
                f"{what} needs two classes and a sign: name the class that it points to with "
                f"positive under [labels]. The classes are {list(self.classes)}."
            )

    def by_row(self) -> Floats | Ints:
        """Each row's class number, or its value if the target is continuous."""
        if self.is_continuous:
            return np.asarray(self.values[0])
        is_binary = len(self.values) == 1
        return np.asarray(self.values[0] if is_binary else self.values.argmax(axis=0), np.int64)


def constant_label(label: bool | int | None, positives: Sequence[Any]) -> Any:
    """The label of a whole source, in the words that the other sources' columns use."""
    names = [_yes_or_no(_name(value)) for value in positives]
    is_word = any(_number(name) is None for name in names)
    if not names or label not in (0, 1) or not (is_word or isinstance(label, bool)):
        return label
    if names == ["1"] or (names == ["0"] and isinstance(positives[0], str | bool)):
        return int(label)  # `positive` names true or false itself
    return positives[0] if label else Negative(f"not {positives[0]}")


class Negative(str):
    """The label of a row that is declared negative, and so is no stray word among numbers."""


def require_plain_numbers(cells: Sequence[Any], places: Sequence[str], what: str) -> None:
    """A column of measurements must not turn into one of categories through how it was saved."""
    names = list(map(_name, cells))
    numbers = {name for name in set(names) if _number(name) is not None}
    is_numeric = len(numbers) > max(4, len(set(names)) / 2)
    for cell, name, place in zip(cells, names, places, strict=True):
        is_stray = is_numeric and name not in numbers and not isinstance(cell, Negative)
        if is_stray or _FORMATTED_NUMBER.fullmatch(name):
            raise StudyError(f"{place}: {what} is {name[:40]!r}; write a plain number, such as 1.5")


def require_labels(cells: Sequence[Any], places: Sequence[str]) -> None:
    """R, pandas and spreadsheets write a missing value as a word, which is no class."""
    names = list(map(_name, cells))
    has_words = any(_number(_yes_or_no(name)) is None for name in set(names) - {"none"})
    for cell, name, place in zip(cells, names, places, strict=True):
        if cell is not None and (name in _MISSING or (name == "none" and not has_words)):
            raise StudyError(
                f"{place}: the label is {str(cell).strip()!r}, which marks a missing value. Label "
                "the row or remove it; if this is a class, give it another name."
            )


def encode_targets(
    labels: Sequence[Any], positives: Sequence[Any], origin: str, scale: str | None = None
) -> Targets:
    names = [_name(label) for label in labels]
    if set(names) <= _YES | _NO:
        names = list(map(_yes_or_no, names))
    counts = Counter(names)
    if len(counts) < 2:
        found = f"all {len(names)} rows have the label {labels[0]!r}" if names else "no row has one"
        raise BrokenMeasurement(f"{origin}: a probe needs two classes of label, but {found}.")
    declared = {
        _name(label)
        for label in labels
        if isinstance(label, Negative) and _number(label[4:]) is not None
    }
    words = sorted(name for name in counts.keys() - declared - _YES - _NO if _number(name) is None)
    if scale == "ordered" and words:
        raise StudyError(f'{origin}: scale = "ordered" needs numbers, not {words[0][:40]!r}')
    answers = sorted(set(counts) & (_YES | _NO))
    chosen = [n if n in counts else _yes_or_no(n) for n in dict.fromkeys(map(_name, positives))]
    if words and answers and len(counts) <= _MAX_CLASSES and not set(chosen) & set(answers):
        raise StudyError(
            f"{origin}: the labels mix {answers[0]!r} with {words[0]!r}, so it is unclear which "
            "belong together. Spell them one way; beside label = true or false, set positive "
            "under [labels]."
        )
    if chosen:
        for name in (name for name in chosen if name not in counts):
            raise StudyError(f"labels.positive: no row is {name!r}. {nearest(name, counts)}")
        if not (rest := " or ".join(sorted(set(counts) - set(chosen)))):
            raise StudyError("labels.positive names every label, which leaves no negative class")
        values = _indicators(names, chosen).max(axis=0, keepdims=True)
        return Targets(values, (rest, " or ".join(chosen)))
    classes = sorted(counts, key=lambda name: (name in _POSITIVE_WORDS, name))
    if len(classes) == 2:
        return Targets(
            _indicators(names, classes[1:]), tuple(classes), classes[1] in _POSITIVE_WORDS
        )
    odd = next((name for name in classes if _number(name) is None), None)
    if odd is None and scale != "classes":
        if scale is None and len(classes) <= _MAX_CLASSES and "." not in "".join(classes):
            raise StudyError(
                f"{origin}: the labels are {len(classes)} different whole numbers. Under [labels], "
                'set scale = "ordered" if they are ratings or counts, or scale = "classes" if '
                "they only name classes."
            )
        return Targets(np.array([[float(name) for name in names]]), ())
    if len(classes) > _MAX_CLASSES:
        cause = f", and {odd[:40]!r} is not a number such as 1.5" if odd else ""
        raise StudyError(
            f"{origin}: {len(classes)} different labels are too many for classes (at most "
            f"{_MAX_CLASSES}){cause}"
        )
    return Targets(_indicators(names, classes), tuple(classes))


def _name(label: Any) -> str:
    """One spelling for 1, 1.0 and " 1", and for "Safe" and "safe"."""
    name = str(label).strip().casefold()
    number = _number(name)
    return name if number is None else repr(number).removesuffix(".0")


def _yes_or_no(name: str) -> str:
    return "1" if name in _YES else "0" if name in _NO else name


def _number(name: str) -> float | None:
    try:
        number = float(name)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _indicators(names: Sequence[str], classes: Sequence[str]) -> Floats:
    return np.array([[name == chosen for name in names] for chosen in classes], dtype=np.float32)
