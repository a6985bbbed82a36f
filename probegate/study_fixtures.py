"""Makes every fixture a pytest fixture too, without importing any until a test asks for it."""

import ast
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from probegate import fixtures
from probegate.checks import kinds
from probegate.gate import STUDY_SUFFIX


def register(session: pytest.Session) -> None:
    """Once the other plugins are known, since the short names yield to theirs."""
    plugin = ModuleType("probegate-fixtures")
    for name, docstring in declared().items():
        is_taken = session._fixturemanager.getfixturedefs(name, session)
        for alias in [f"probe_{name}"] + [name] * (not is_taken):
            setattr(plugin, alias, pytest.fixture(name=alias)(_getter(name, docstring)))
    session.config.pluginmanager.register(plugin, plugin.__name__)


@cache
def declared() -> dict[str, str | None]:
    """Each fixture's docstring, by its name."""
    files = [file for each in (fixtures, kinds) for file in Path(each.__path__[0]).glob("*.py")]
    return {"claim": "The claim's keys.", "scope": "Gives any fixture, as scope[name]."} | {
        node.name: ast.get_docstring(node)
        for file in files
        for node in ast.parse(file.read_bytes()).body
        if isinstance(node, ast.FunctionDef) and "fixture" in map(ast.unparse, node.decorator_list)
    }


def _getter(name: str, docstring: str | None) -> Callable[..., Any]:
    def get(request: pytest.FixtureRequest) -> Any:
        folder, mark = request.path.parent, request.node.get_closest_marker("probe_study")
        paths = [folder / each for each in getattr(mark, "args", ())]
        if len(paths := paths or sorted(folder.glob(f"*{STUDY_SUFFIX}"))) != 1:
            request.raiseerror(  # as if there were no such fixture
                f"The fixture {name!r} is probegate's, and {len(paths)} study files lie beside "
                f'{request.path.name}. Name one with @pytest.mark.probe_study("x{STUDY_SUFFIX}").'
            )
        from probegate.collection import fixture_value

        return fixture_value(request.config, paths[0], mark and mark.kwargs.get("claim"), name)

    get.__doc__ = docstring
    return get
