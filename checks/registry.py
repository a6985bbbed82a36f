"""Finds the kinds of claim, and the checks that each claim must pass."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from probegate.checks import kinds, own_checks
from probegate.checks.own_checks import own_checks_of
from probegate.probes.errors import StudyError, nearest
from probegate.probes.fitting.probes import probe_for
from probegate.probes.study.claims import Check, Claim
from probegate.probes.study.loading import LoadedStudy, read_study, variants_of

CheckT = TypeVar("CheckT", bound=Check)
KINDS = {
    module.name: import_module(f"{kinds.__name__}.{module.name}")
    for module in pkgutil.iter_modules(kinds.__path__)
}


def load_study(source: str | Path | Mapping[str, Any]) -> LoadedStudy:
    loaded = read_study(source, list(KINDS.values()))
    for name, claim in loaded.study.claims.items():
        try:
            probe_for(claim, loaded.extensions)
        except StudyError as error:
            raise StudyError(f"{loaded.title}: claims.{name}.probe: {error}") from error
    variants_of(loaded)  # raises for a variant with a wrong key
    return loaded


def name_of(function: Check) -> str:
    return function.__name__.removeprefix("test_")


def rule_of(function: Check) -> str:
    return " ".join((inspect.getdoc(function) or "").split())


def checks_for(file: LoadedStudy, claim: Claim) -> dict[str, Check]:
    checks: dict[str, Check] = {}
    own = [each.function for each in own_checks_of(file) if claim.kind in each.kinds]
    for function in claim.checks(file.study) + own:
        name = name_of(function)
        if checks.setdefault(name, function) is not function or name == "refuted":
            raise StudyError(
                f"{file.title}: there is already a check named {name!r}; rename the one in "
                f"{Path(inspect.getfile(inspect.unwrap(function))).name}"
            )
    return checks


def check(*kinds: str) -> Callable[[CheckT], CheckT]:
    """Adds the decorated function to the checks that every claim of these kinds must pass.

    From a conftest.py, it applies to the studies in and below that folder.
    """
    if not kinds or not all(isinstance(kind, str) for kind in kinds):
        raise TypeError('name the kinds of claim to check, as in @probegate.check("decodable")')
    for kind in set(kinds) - set(KINDS):
        raise ValueError(f"unknown kind of claim {kind!r}. {nearest(kind, KINDS)}")

    def register(function: CheckT) -> CheckT:
        own_checks.register(function, kinds)
        return function

    return register
