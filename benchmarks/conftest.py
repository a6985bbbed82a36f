"""Each benchmark times probegate beside its baseline, and the run ends with their ratios."""

import time

import pytest
import torch

from probegate.probes import hardware

_RATIOS = pytest.StashKey[list]()


@pytest.fixture
def versus(benchmark, request):
    """Times both, after a warm-up of ours. A baseline run on 1/`scale` of the work is scaled up."""

    def compare(ours, baseline, target, scale=1, rounds=1):
        result = benchmark.pedantic(ours, rounds=rounds, warmup_rounds=1)
        if benchmark.disabled:
            pytest.skip("pytest-benchmark is off; under xdist, pass -n0")
        start = time.perf_counter()
        expected = baseline()
        theirs, mine = (time.perf_counter() - start) * scale, benchmark.stats.stats.mean
        benchmark.extra_info |= {"baseline_seconds": theirs, "ratio": theirs / mine}
        request.config.stash.setdefault(_RATIOS, []).append(
            (request.node.name, mine, theirs, target)
        )
        return result, expected

    return compare


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    """A table for docs/speed.md."""
    if ratios := config.stash.get(_RATIOS, []):
        machine = hardware.describe(hardware.choose_device())
        lines = [f"On {machine['device']} ({machine['name']}), torch {torch.__version__}:", ""]
        lines += ["| benchmark | probegate | baseline | ratio | target |", "|---" * 5 + "|"]
        lines += [
            f"| {name} | {mine:.2f} s | {theirs:.2f} s | {theirs / mine:.1f}x | {target}x |"
            for name, mine, theirs, target in ratios
        ]
        terminalreporter.write_line("\n".join(lines))
