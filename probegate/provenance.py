"""What a reader needs in order to repeat a run."""

import platform
import subprocess
from collections import Counter, defaultdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from probegate.deciding_code import rules_version, users_code
from probegate.fixtures import labelling, study
from probegate.fixtures.scope import Scope
from probegate.probes import hardware
from probegate.probes.arrays import Arrays, random_stream
from probegate.probes.data.dataset import Dataset
from probegate.probes.labels.behaviours import Behaviour
from probegate.probes.models.language_model import LanguageModel
from probegate.probes.records import LabelsRecord, Provenance, ReviewRecord
from probegate.probes.study.loading import LoadedStudy
from probegate.probes.study.registration import Lock
from probegate.probes.study.schema import Study
from probegate.probes.verdicts import shortened

_SAMPLES_PER_LABEL = 3
_PACKAGES = ("pytest-probegate", "torch", "transformers", "scikit-learn", "numpy", "scipy")


def describe_start(
    file: LoadedStudy, lock: Lock, model_option: str | None, code: dict[Path, str]
) -> Provenance:
    return Provenance(
        study=file.name,
        study_file=file.path.name if file.path else None,
        study_sha256=file.sha256,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        git=_git_state(file.folder),
        seed=file.study.seed,
        settings=file.settings(),
        variant=file.variant,
        model_option=model_option,
        dropped_claims=sorted(set(lock.claims) - set(file.study.claims)),
        files={},
        versions={"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        seconds={},
        rules=rules_version(),
        code=users_code(file, code),
    )


def describe_progress(record: Provenance, scope: Scope) -> None:
    """Adds as much as the study has got to."""
    record["seconds"] = dict(scope.get(study.store).stopwatch.seconds)
    model = scope.made(study.language_model)
    record["device_map"] = model.device_map if model else None
    if model:
        record["model"] = model.describe()
    if device := scope.made(study.device):
        record["hardware"] = hardware.describe(device)
    if dataset := scope.made(study.dataset):
        record["data"] = dataset.files
    is_labelled = None not in (scope.made(labelling.completions), scope.made(labelling.row_labels))
    if is_labelled and "labels" not in record:
        record["labels"] = scope.call(_describe_behaviour)


def _describe_behaviour(
    study: Study,
    dataset: Dataset,
    row_labels: list[Any],
    labeller: Behaviour,
    completions: Arrays,
    judge: LanguageModel | None,
    agreement: ReviewRecord | None,
) -> LabelsRecord:
    labels, names = [label or "ambiguous" for label in row_labels], [*labeller.classes, "ambiguous"]
    by_source: dict[str, Counter[str]] = defaultdict(Counter)
    samples: dict[str, list[dict[str, str]]] = {name: [] for name in names}
    for row in random_stream(study.seed, "samples").permutation(len(labels)):
        example, label = dataset.examples[row], labels[row]
        by_source[example.source][label] += 1
        if len(samples[label]) < _SAMPLES_PER_LABEL:
            prompt = shortened(example.prompt[-1]["content"] if example.prompt else "")
            samples[label].append(
                {"prompt": prompt, "completion": shortened(str(completions["text"][row]))}
            )
    return {
        "decoding": {
            "method": "greedy on raw logits, with no penalty or other processing",
            "max_new_tokens": study.labels.max_new_tokens,
        },
        "judge": judge.describe() if judge else None,
        "review": agreement,
        "positive": names[1],
        "counts": {name: labels.count(name) for name in names},
        "by_source": {
            source: {name: counts[name] for name in names}
            | {"rate": counts[names[1]] / counts.total()}
            for source, counts in sorted(by_source.items())
        },
        "samples": samples,
    }


def _git_state(folder: Path) -> dict[str, Any] | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    commit, _, dirty = result.stdout.strip().partition("-")
    return {"commit": commit, "uncommitted_changes": bool(dirty)}
