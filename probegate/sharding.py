"""Fills the cache with one process's share of a study's labels and activations."""

import os
from collections.abc import Sequence
from pathlib import Path

from probegate.fixtures.experiment import Experiment, Options
from probegate.probes.hardware import device_of_worker, exact_arithmetic
from probegate.probes.models.rendering import Encoded
from probegate.probes.study.loading import load_study


@exact_arithmetic()
def prepare_share(study: Path, cache: Path | None, model: str | None, device: str | None) -> str:
    """torchrun and accelerate both set these variables. The processes share only the cache."""
    rank, count = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    file = load_study(study)
    if count > 1 and not (file.study.model and file.study.model.max_memory):
        device = device_of_worker(device, int(os.environ.get("LOCAL_RANK", "0")))
    options = Options(cache, model, device, rank if count > 1 else None)
    experiment = Experiment(file, options)
    experiment.check_input()

    def share(prompts: Sequence[Encoded]) -> list[Encoded]:
        """Dealt in order of length, so that every process has as much to do."""
        return sorted(set(prompts), key=lambda p: (len(p.ids), p.ids, p.start))[rank::count]

    subject, labels = experiment.subject, experiment.study.labels
    sites = {claim.position for claim in experiment.study.claims.values()}
    shares = [share(experiment.encoded(position)) for position in sites]
    if shares[0] and experiment.study.labels_by_behaviour:
        prompts = share(experiment.encoded(template=labels.template))
        subject.completions(prompts, experiment.behaviour, labels.max_new_tokens)
    for prompts in shares:
        subject.activations(prompts)
    return f"Process {rank + 1} of {count}: {len(shares[0])} prompts are in the cache."
