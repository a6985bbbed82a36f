"""The ways in which a study stops short of a measurement."""

import errno
import socket
from collections.abc import Iterable
from difflib import get_close_matches


class ProbegateError(Exception):
    """A problem whose message is meant for the user, with no traceback."""


class StudyError(ProbegateError, ValueError):
    """The study, or a file or model that it names, cannot be used as written."""


class BrokenMeasurement(ProbegateError):
    """The input was read, but nothing valid can be measured on it: `invalid`."""


class NoDirection(BrokenMeasurement):
    """The classes do not differ at this site at all."""


class TooLittleData(ProbegateError):
    """The measurement needs more independent examples than there are: `inconclusive`."""


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word closest to a misspelt one, or lists them all."""
    choices = list(known)
    if close := get_close_matches(word, choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Known: {', '.join(map(repr, choices[:30]))}."


def is_network_failure(error: BaseException | None) -> bool:
    """Whether no answer came, as opposed to a refusal."""
    while error is not None:
        if isinstance(error, ConnectionError | TimeoutError | socket.gaierror):
            return True
        if getattr(error, "errno", None) in (errno.ENETUNREACH, errno.EHOSTUNREACH):
            return True
        error = error.__cause__ or error.__context__
    return False
