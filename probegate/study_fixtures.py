"""What users' own tests can ask for. The short names yield to any other plugin's."""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from probegate.fixtures.experiment import Experiment


def model(probe_study: "Experiment") -> Any:
    """The study's transformers model."""
    return probe_study.subject.anatomy.model


def tokenizer(probe_study: "Experiment") -> Any:
    """The study's tokenizer."""
    return probe_study.subject.tokenizer


def activations(probe_study: "Experiment") -> Any:
    """A float32 array [layers, rows, width] at the last token, for the rows in `labels`."""
    import numpy as np

    from probegate.probes.hardware import exact_arithmetic

    with exact_arithmetic():
        stored = probe_study.activations()
    return np.stack([stored.layer(layer, probe_study.labelled_rows) for layer in stored.layers])


def labels(probe_study: "Experiment") -> Any:
    """Class numbers (1 is positive) or continuous values, in data order, less ambiguous rows."""
    return probe_study.targets.by_row()


def register(session: pytest.Session) -> None:
    """Once the other plugins are known. A conftest's fixtures override a plugin's anyway."""
    plugin = ModuleType("probegate-fixtures")
    functions: list[Callable[..., Any]] = [model, tokenizer, activations, labels]
    for function in functions:
        name = function.__name__
        is_taken = session._fixturemanager.getfixturedefs(name, session)
        for alias in [f"probe_{name}"] + [name] * (not is_taken):
            setattr(plugin, alias, pytest.fixture(name=alias)(function))
    session.config.pluginmanager.register(plugin, plugin.__name__)
