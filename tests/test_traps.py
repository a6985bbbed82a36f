"""Each known trap of the field is injected in a process of its own, and a test must then fail."""

import sys
from pathlib import Path

import pytest

from tests import children
from tests.faults import NOTICED_BY

# These would be slips in a fault itself, unless the trap is that something is not there.
SLIPS = {"NameError", "TypeError", "AttributeError"}
CRASHES = ("own_config_is_read", "at_model_layers", "taken_for_a_tensor", "benchmark_is_off")


def run_with(fault, scratch):
    failures = []

    class Witness:
        def pytest_exception_interact(self, call):
            failures.append((call.when, call.excinfo.typename))

    fault()
    options = ["-x", "--assert=plain", "-p", "no:cacheprovider", f"--basetemp={scratch}"]
    pytest.main([f"{Path(__file__).parent}/{NOTICED_BY[fault]}", *options], [Witness()])
    ((stage, error),) = failures
    sys.exit(stage != "call" or (error in SLIPS and not fault.__name__.endswith(CRASHES)))


@pytest.mark.parametrize("fault", NOTICED_BY, ids=lambda fault: fault.__name__)
def test_a_test_fails_when_the_fault_is_injected(fault, tmp_path):
    assert children.exit_status(children.start(run_with, fault, tmp_path / "x")) == 0
