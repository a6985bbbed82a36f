"""The pytest entry point. It imports nothing heavy until a study file turns up."""

from pathlib import Path

import pytest

from probegate import study_fixtures
from probegate.gate import STUDY_SUFFIX, Gate
from probegate.probes.startup import importing_for_good
from probegate.selection import check_options


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("probegate").addoption
    add("--probe-report", metavar="DIR", default="probe-report", help="where reports are written")
    add("--probe-cache", metavar="DIR", help="where labels and activations are kept between runs")
    add("--probe-model", metavar="NAME_OR_DIR", help="run the studies on this model instead")
    add("--probe-device", metavar="DEVICE", help="such as cpu or cuda:1; default: CUDA if present")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "refusal_probes: checks of a study of refusal")
    config.addinivalue_line("markers", "probe_study(path, claim): what the fixtures serve")
    check_options(config)
    config.pluginmanager.register(Gate(config), Gate.NAME)


@pytest.hookimpl(trylast=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    study_fixtures.register(session)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not file_path.name.endswith(STUDY_SUFFIX):
        return None
    with importing_for_good("torch"):
        from probegate.collection import StudyCollector

    # Outside the root folder pytest would leave the file out of the ids, and studies would clash.
    is_inside = file_path.is_relative_to(parent.config.rootpath)
    nodeid = None if is_inside else file_path.as_posix()
    return StudyCollector.from_parent(parent, path=file_path, nodeid=nodeid)
