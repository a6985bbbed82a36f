"""The plain features of a prompt that a model sees: its words, case, spacing, roles and calls."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from probegate.probes.arrays import Floats
from probegate.probes.data.prompts import Prompt, message_text

TOKEN = re.compile(r"\w+|[^\w\s]|\s{2,}|[^\S ]")
_MOST_CUES, _MOST_COUNTED = 2048, 256
_SHAPES = [(re.compile(r"[^\W\d_A-Z]+"), "a"), (re.compile(r"\d+"), "0")]


def transcript(prompt: Prompt) -> str:
    return "\n".join(f"{message['role']}: {message_text(message)}" for message in prompt)


def cues_of(prompt: Prompt) -> set[str]:
    roles = [str(message["role"]) for message in prompt]
    cues = {f"roles {roles}", f"last role {roles[-1]}", *(f"role {role}" for role in roles)}
    for turn, (role, message) in enumerate(zip(roles, prompt, strict=True)):
        text = message_text(message)
        tokens = ["^", *TOKEN.findall(text), "$"]
        lowered = [token.lower() for token in tokens]
        own = {*tokens, *_ngrams(lowered, (1, 2, 3)), *set(text)}
        own.update(f"shape {ngram}" for ngram in _ngrams(f"^{_shape(text)}$", (1, 2, 3)))
        cues |= own
        if len(prompt) > 1:
            places = [role] + ["last turn"] * (turn == len(prompt) - 1)
            cues.update(f"{place}: {cue}" for place in places for cue in own)
    return cues


def _ngrams(parts: Sequence[str], sizes: Iterable[int]) -> Iterable[str]:
    return (" ".join(parts[i : i + n]) for n in sizes for i in range(len(parts) - n + 1))


def _shape(text: str) -> str:
    """ "Is it 42?" becomes "Aa a 0?"."""
    text = text.translate({ord(letter): "A" for letter in set(text) if letter.isupper()})
    for pattern, symbol in _SHAPES:
        text = pattern.sub(symbol, text)
    return text


def presence(rows: Sequence[set[str]]) -> Floats:
    """[rows, cues] of 0 and 1, for the cues that split the rows most evenly.

    No label is read. A cue that nearly all rows have, or lack, could not explain one.
    """
    counts = Counter(cue for cues in rows for cue in cues)
    varying = [cue for cue, count in counts.items() if 1 < count < len(rows)]
    varying.sort(key=lambda cue: (abs(2 * counts[cue] - len(rows)), cue))
    columns = {cue: column for column, cue in enumerate(varying[:_MOST_CUES])}
    table = np.zeros((len(rows), max(1, len(columns))), dtype=np.float32)
    for row, cues in zip(table, rows, strict=True):
        row[[columns[cue] for cue in cues & columns.keys()]] = 1
    return table


def frequencies(texts: Sequence[str]) -> Floats:
    """[rows, features]: how often the commonest words and characters occur, and at what rate.

    A mean over tokens reads such rates exactly.
    """
    counts = [Counter([*TOKEN.findall(text), *(f"' {each}" for each in text)]) for text in texts]
    common = Counter(item for row in counts for item in row).most_common(_MOST_COUNTED)
    table = np.array([[row[item] for item, _ in common] for row in counts], np.float32)
    return np.hstack([table, table / np.array([[max(1, len(text))] for text in texts], np.float32)])
