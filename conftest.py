"""Fixtures shared by the project's own tests and benchmarks. Studies need no conftest."""

from pathlib import Path

import pytest

pytest_plugins = ["pytester"]


def pytest_ignore_collect(collection_path, config):
    """Importing the project's tests would add seconds to a run that selects none of them."""
    is_study_run = config.option.markexpr == "refusal_probes"
    return (is_study_run and collection_path.is_relative_to(config.rootpath / "tests")) or None


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parent.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder
