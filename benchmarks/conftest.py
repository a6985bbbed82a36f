"""Each benchmark sets a figure beside its target, and the run ends with a table of them."""

import time

import pytest
import torch

from probegate.probes import hardware

_ROWS = pytest.StashKey[list]()


@pytest.fixture
def figure(request):
    def note(measured, target):
        request.config.stash.setdefault(_ROWS, []).append((request.node.name, measured, target))

    return note


@pytest.fixture
def versus(benchmark, figure):
    """Times both, after a warm-up of ours. A baseline run on 1/`scale` of the work is scaled up."""

    def compare(ours, baseline, target, scale=1, rounds=1):
        result = benchmark.pedantic(ours, rounds=rounds, warmup_rounds=1)
        if benchmark.disabled:
            pytest.skip("pytest-benchmark is off; under xdist, pass -n0")
        start = time.perf_counter()
        expected = baseline()
        theirs, mine = (time.perf_counter() - start) * scale, benchmark.stats.stats.mean
        benchmark.extra_info |= {"baseline_seconds": theirs, "ratio": theirs / mine}
        figure(f"{mine:.2f} s against {theirs:.2f} s is {theirs / mine:.1f}x", f"{target}x")
        return result, expected

    return compare


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    """A table for docs/speed.md."""
    if rows := config.stash.get(_ROWS, []):
        machine = hardware.describe(hardware.choose_device())
        lines = [f"On {machine['device']} ({machine['name']}), torch {torch.__version__}:", ""]
        lines += ["| benchmark | measured | target |", "|---" * 3 + "|"]
        terminalreporter.write_line("\n".join(lines + [f"| {' | '.join(row)} |" for row in rows]))
