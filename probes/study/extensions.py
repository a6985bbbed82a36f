"""Python files in which a study defines kinds of claim and probes of its own."""

import sys
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from probegate.probes.errors import StudyError
from probegate.probes.study.imports import importing_beside

EXTENSION_PREFIX = "probegate_extension_"


def load_extensions(names: Any, folder: Path) -> list[ModuleType]:
    """Each is run anew, by its path, so that two studies may each have a file of one name."""
    if not isinstance(names, list) or not all(str(name).endswith(".py") for name in names):
        raise StudyError('extensions: use a list of Python files, such as ["mine.py"]')
    modules = [ModuleType(f"{EXTENSION_PREFIX}{uuid.uuid4().hex}") for _ in names]
    for name, module in zip(names, modules, strict=True):
        path = folder / Path(name).expanduser()
        module.__file__, sys.modules[module.__name__] = str(path), module
        try:
            with importing_beside(path):
                exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except Exception as error:  # the user's module may raise anything
            raise StudyError(f"extensions: cannot load {name}: {error!r}") from error
    return modules


def defined_in(
    modules: Iterable[ModuleType], base: type[Any], name_of: Callable[[Any], str | None]
) -> dict[str, Any]:
    """The subclasses that have a name. None can take another's, and so pass for it in a report."""
    found: dict[str, Any] = {}
    for value in (value for module in modules for value in vars(module).values()):
        name = isinstance(value, type) and base in value.__mro__ and name_of(value)
        if name and found.setdefault(name, value) is not value:
            raise StudyError(f"{value.__name__} needs a name of its own, because {name!r} is taken")
    return found
