"""The pytest entry point. It imports nothing heavy until a study file turns up."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from probegate.gate import Gate

if TYPE_CHECKING:
    from probegate.fixtures.experiment import Experiment

STUDY_SUFFIX = ".study.toml"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("probegate").addoption
    add("--probe-report", metavar="DIR", default="probe-report", help="where reports are written")
    add("--probe-cache", metavar="DIR", help="where labels and activations are kept between runs")
    add("--probe-model", metavar="NAME_OR_DIR", help="run the studies on this model instead")
    add("--probe-device", metavar="DEVICE", help="such as cpu or cuda:1; default: CUDA if present")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "refusal_probes: checks of a study of refusal")
    config.addinivalue_line("markers", "probe_study(path): the study behind probegate's fixtures")
    config.pluginmanager.register(Gate(config), Gate.NAME)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not file_path.name.endswith(STUDY_SUFFIX):
        return None
    from probegate.collection import StudyCollector

    # Outside the root folder pytest would leave the file out of the ids, and studies would clash.
    is_inside = file_path.is_relative_to(parent.config.rootpath)
    nodeid = None if is_inside else file_path.as_posix()
    return StudyCollector.from_parent(parent, path=file_path, nodeid=nodeid)


@pytest.fixture
def probe_study(request: pytest.FixtureRequest) -> "Experiment":
    """The study named by the `probe_study` mark, or else the only one beside the test file."""
    from probegate.collection import experiment_for

    folder = request.path.parent
    mark = request.node.get_closest_marker("probe_study")
    paths = [folder / mark.args[0]] if mark else sorted(folder.glob(f"*{STUDY_SUFFIX}"))
    if len(paths) != 1:
        pytest.fail(
            f"{len(paths)} study files lie beside {request.path.name}. Name one with "
            f'@pytest.mark.probe_study("name{STUDY_SUFFIX}").',
            pytrace=False,
        )
    return experiment_for(request.config, paths[0])


@pytest.fixture
def model(probe_study: "Experiment") -> Any:
    """The study's transformers model."""
    return probe_study.subject.anatomy.model


@pytest.fixture
def tokenizer(probe_study: "Experiment") -> Any:
    """The study's tokenizer."""
    return probe_study.subject.tokenizer


@pytest.fixture
def activations(probe_study: "Experiment") -> Any:
    """A float32 array [layers, rows, width] at the last token, for the rows in `labels`."""
    import numpy as np

    rows = probe_study.labelled_rows
    stored = probe_study.activations()
    return np.stack([stored.layer(layer, rows) for layer in stored.layers])


@pytest.fixture
def labels(probe_study: "Experiment") -> Any:
    """Class numbers (1 is positive) or continuous values, in data order, less ambiguous rows."""
    return probe_study.targets.by_row()
