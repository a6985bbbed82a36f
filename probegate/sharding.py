"""Fills the cache for a study, as one of several processes that share the work."""

import os
from contextlib import closing
from pathlib import Path

from probegate.checks.registry import load_study
from probegate.fixtures.study import Options
from probegate.probes.errors import BrokenMeasurement
from probegate.probes.hardware import device_of_worker
from probegate.probes.verdicts import Verdict
from probegate.runner import StudyRunner


def prepare_share(study: Path, cache: Path | None, model: str | None, device: str | None) -> str:
    """torchrun and accelerate both set these variables. The processes share only the cache."""
    rank, count = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    file = load_study(study)
    if count > 1 and not (file.study.model and file.study.model.max_memory):
        device = device_of_worker(device, int(os.environ.get("LOCAL_RANK", "0")))
    with closing(runner := StudyRunner(file, Options(cache, model, device, (rank, count)))):
        results = {
            f"{claim}, check {check}": runner.outcome(claim, check)["result"]
            for claim, checks in runner.checks.items()
            for check in checks
        }
    if error := runner.input_error:
        raise error
    for name, result in results.items():
        if result["verdict"] == Verdict.INVALID:
            raise BrokenMeasurement(f"claim {name}, is invalid. {result['reason']}")
    done = [run.store.worker.computed for run in runner.runs.values()]
    prompts, trials = (sum(each[unit] for each in done) for unit in ("prompt", "trial"))
    return f"Process {rank + 1} of {count} ran {prompts:,} prompts and {trials:,} steering trials."
