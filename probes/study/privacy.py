"""Keeps the paths of this machine out of what is written for others to read."""

import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

_PATH_KEYS = {"path", "name", "judge", "probe", "direction", "twins", "extensions", "corrections"}


def short_form(path: str) -> str:
    """Its last part, and a code that tells it from other paths that end alike."""
    return f"…/{PurePath(path).name} ({zlib.crc32(path.encode(errors='replace')):08x})"


def absolute_paths(settings: Any, key: str = "") -> Iterator[str]:
    """Those that a study's settings, or a model's description, name."""
    if isinstance(settings, dict) and key != "template_args":
        for name, value in settings.items():
            yield from absolute_paths(value, name)
    elif isinstance(settings, list):
        for value in settings:
            yield from absolute_paths(value, key)
    elif key in _PATH_KEYS and isinstance(settings, str) and PurePath(settings).is_absolute():
        yield settings


def without_paths(value: Any, named: Iterable[str], folders: Iterable[Path] = ()) -> Any:
    """JSON values with the named paths in short form, and paths under `folders` cut short."""
    forms = {path: short_form(path) for path in named if len(path) > 1}
    forms = {f"{folder}/": "…/" for folder in folders if folder.name} | forms
    if not forms:
        return value
    longest_first = sorted(forms, key=len, reverse=True)
    pattern = re.compile(r"(?<![\w/.…])(?:" + "|".join(map(re.escape, longest_first)) + ")")

    def cleaned(part: Any) -> Any:
        if isinstance(part, dict):
            return {cleaned(key): cleaned(item) for key, item in part.items()}
        if isinstance(part, list):
            return list(map(cleaned, part))
        return pattern.sub(lambda found: forms[found[0]], part) if isinstance(part, str) else part

    return cleaned(value)


def usual_folders() -> list[Path]:
    """Where the files that an error message may name tend to lie."""
    return [Path.cwd(), Path.home(), Path(sys.prefix)]
