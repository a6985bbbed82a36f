"""Imports are most of a run that the cache answers, so they are put off or made cheap."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType


def imported_on_use(name: str) -> ModuleType:
    @cache
    def module() -> ModuleType:
        with importing_for_good(name.partition(".")[0]):
            return import_module(name)

    stand_in = ModuleType(name)
    vars(stand_in)["__getattr__"] = lambda attribute: getattr(module(), attribute)
    return stand_in


@contextmanager
def importing_for_good(module: str) -> Iterator[None]:
    """If this is the module's first import, no garbage is looked for in what it creates.

    Torch and transformers make a million objects that last, which every collection would walk.
    """
    if module in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if module in sys.modules:
            gc.freeze()
        gc.enable()
