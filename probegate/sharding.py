"""Fills the cache with one process's share of a study's labels and activations."""

import os
from collections.abc import Sequence
from pathlib import Path

from probegate.checks.registry import load_study
from probegate.fixtures.labelling import labeller
from probegate.fixtures.study import Options, encode, language_model, own_answers
from probegate.probes.hardware import device_of_worker, exact_arithmetic
from probegate.probes.models.rendering import Encoded
from probegate.runner import StudyRunner


@exact_arithmetic()
def prepare_share(study: Path, cache: Path | None, model: str | None, device: str | None) -> str:
    """torchrun and accelerate both set these variables. The processes share only the cache."""
    rank, count = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    file = load_study(study)
    if count > 1 and not (file.study.model and file.study.model.max_memory):
        device = device_of_worker(device, int(os.environ.get("LOCAL_RANK", "0")))
    options = Options(cache, model, device, rank if count > 1 else None)
    runner, prepared = StudyRunner(file, options), 0
    if runner.input_error is not None:
        raise runner.input_error

    def share(prompts: Sequence[Encoded]) -> list[Encoded]:
        """Dealt in order of length, so that every process has as much to do."""
        return sorted(set(prompts), key=lambda p: (len(p.ids), p.ids, p.start))[rank::count]

    for run in runner.runs.values():
        get, labels = run.scope.get, file.study.labels
        loaded, answers = get(language_model), get(own_answers)
        asked = share(get(encode)(template=labels.template))
        if unanswered := share(answers.questions):
            answers.generate(unanswered)
        if asked and file.study.labels_by_behaviour and asked != unanswered:
            loaded.completions(asked, get(labeller), labels.max_new_tokens)
        for reading in answers.readings:
            supplied = [each for each in get(encode)(reading.position) if not each.is_empty]
            loaded.activations(share(supplied), reading)
        prepared += len(asked)
        run.release_models()
    return f"Process {rank + 1} of {count}: {prepared} prompts are in the cache."
