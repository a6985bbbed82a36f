"""Slips on the command line, or in a mark, that would quietly change what the gate covers."""

import inspect
import os
import re
import shlex
from collections.abc import Iterable
from difflib import SequenceMatcher

import pytest
from _pytest.config.findpaths import determine_setup

OPTIONS = ("--probe-report", "--probe-cache", "--probe-model", "--probe-device")
_ALIKE = 0.8


def check_options(config: pytest.Config) -> None:
    """Pytest looks for its configuration before it knows our options, and takes a value that
    follows one after a space for a test path, if such a file or folder exists."""
    for option in OPTIONS:
        if config.getoption(option) == "":
            raise pytest.UsageError(f"{option} is empty")
    words = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *config.invocation_params.args]
    if not (spaced := [word for word in words if word in OPTIONS]):
        return
    known = {
        "inifile": config.getoption("inifilename"),
        "override_ini": None,
        "args": config.getoption("file_or_dir"),
        "rootdir_cmd_arg": config.getoption("rootdir") or None,
        "invocation_dir": config.invocation_params.dir,
    }
    root, ini, *_ = determine_setup(
        **{name: known[name] for name in inspect.signature(determine_setup).parameters}
    )
    # Pytest also loads each conftest.py from its root folder down.
    beyond = [each for each in root.parents if each.is_relative_to(config.rootpath)]
    if ini != config.inipath or any((each / "conftest.py").is_file() for each in beyond):
        raise pytest.UsageError(
            f"pytest took the value of {' or '.join(map(str, spaced))} for a test path, and so "
            f"read another configuration than it should. Write {spaced[0]}=VALUE, with no space."
        )


def mistyped_mark(expression: str, marks: Iterable[str], declared: set[str]) -> str | None:
    """What is wrong, if a study that was left out has a mark that nearly matches a wanted one."""
    wanted = set(re.findall(r"\w+", re.sub(r"\bnot\s+(\w+|\([^)]*\))", "", expression)))
    for name in sorted(wanted - {*marks, "and", "or"}):
        for mark in marks:
            is_meant = {name, mark} <= declared or re.sub(r"\d", "", name) == re.sub(
                r"\d", "", mark
            )
            if not is_meant and SequenceMatcher(None, name.lower(), mark.lower()).ratio() >= _ALIKE:
                return (
                    f"Its mark {mark!r} nearly matches {name!r}, which was selected, so it did not "
                    "run. Mend the spelling; if both are meant, list them under markers in "
                    "pytest's configuration."
                )
    return None
