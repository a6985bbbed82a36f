"""Runs a claim's trials from the cache. A broken one raises, and is never read as no effect."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from probegate.probes.arrays import Arrays, Batches, Floats, Ints
from probegate.probes.errors import BrokenMeasurement
from probegate.probes.models.generation import Decoder
from probegate.probes.models.interventions import Mode, Trials
from probegate.probes.models.language_model import LanguageModel
from probegate.probes.models.reference import allowed_error, relative_error
from probegate.probes.models.rendering import Encoded
from probegate.probes.models.steered_text import first_logits
from probegate.probes.steering.hook_log import require_sound_hooks
from probegate.probes.steering.setup import SteeringSetup
from probegate.probes.steering.shifts import measure_shifts
from probegate.probes.store.keys import digest

_AUDITED_PROMPTS = 3


@dataclass
class TrialRunner:
    """Making one audits the hook at its site."""

    model: LanguageModel
    setup: SteeringSetup
    prompts: list[Encoded]  # those of `setup.rows`
    layer: int
    mode: Mode
    count: int = 0  # of trials so far

    def __post_init__(self) -> None:
        few, setup, measure = np.arange(_AUDITED_PROMPTS), self.setup, self.model.store.measure
        # α = 0, then a shove so hard that the logits must move if the hook has any effect.
        scales = [[0.0], [4 * setup.residual_norm]]
        shoved = self.shifts(self.trials(setup.random_directions(len(few)), few, few, scales))
        if shoved["kl"][len(few) :].max() < 1e-6:
            raise BrokenMeasurement(
                "A change of four residual norms at this site leaves the logits as they are."
            )
        reference = measure("audit", self.model.reference, self.prompts[: len(few)])
        plain = reference["plain_logits"]
        unsteered = measure("audit", _first_logits, self.model, self.unsteered().only(few.tolist()))
        self.error = max(float(relative_error(logits, plain)) for logits in unsteered.values())
        self.allowed = float(allowed_error(reference["jittered_logits"], plain))
        if not self.error <= self.allowed:
            raise BrokenMeasurement(
                f"At α = 0 the logits are off by {self.error:.1e}; {self.allowed:.1e} is allowed."
            )
        groups = setup.sample.groups
        if len(shared := np.intersect1d(groups[setup.is_training], groups[setup.rows])):
            raise BrokenMeasurement(f"{len(shared)} groups both fit the direction and test it.")

    def trials(
        self, vectors: Floats, prompt: Any, vector: Any, scale: Any, mode: Mode | None = None
    ) -> Trials:
        """One trial for each element of the three arrays, once broadcast against each other."""
        columns = (part.ravel() for part in np.broadcast_arrays(prompt, vector, scale))
        return Trials(self.prompts, self.layer, mode or self.mode, vectors, *columns)

    def unsteered(self) -> Trials:
        """α = 0 for each prompt, through the same hook as any other trial."""
        nothing = np.zeros_like(self.setup.features[:1])
        return self.trials(nothing, np.arange(len(self.prompts)), 0, 0.0)

    def run(
        self,
        trials: Trials,
        key: list[Any],
        compute: Callable[[Trials], Batches],
        audit_size: bool = True,
        by_prompt: Sequence[Any] = (),
    ) -> Arrays:
        """Each trial is cached by itself, so it serves every claim and run that asks for it.

        `key` holds what else all results depend on, and `by_prompt` what each prompt's do.
        """
        keys, store = _trial_keys(trials, by_prompt), self.model.store
        table = store.table("steering", TrialRunner.run, self.model, trials.layer, trials.mode, key)
        with store.stopwatch.stage("steering"):
            table.fill(keys, lambda rows: compute(trials.only(rows)), "steering", "trial")
            result = table.read(keys)
        sizes = np.abs(trials.scale) * np.linalg.norm(trials.vectors, axis=1)[trials.vector]
        require_sound_hooks(result, sizes if audit_size else None)
        self.count += len(trials)
        return result

    def shifts(
        self, trials: Trials, targets: Ints | None = None, controls: list[int] | None = None
    ) -> Arrays:
        """See `measure_shifts`. `targets` is [prompts, tokens]; without it, any token will do."""
        tokens = np.zeros((len(trials.prompts), 1), np.int64) if targets is None else targets
        prompts = [
            replace(prompt, ids=prompt.ids + tuple(target[:-1].tolist()))
            for prompt, target in zip(trials.prompts, tokens, strict=True)
        ]
        return self.run(
            replace(trials, prompts=prompts),
            [measure_shifts, controls],
            lambda missing: measure_shifts(self.model.anatomy, missing, tokens, controls),
            by_prompt=tokens.tolist(),
        )


def _first_logits(model: LanguageModel, trials: Trials) -> Arrays:
    return first_logits(Decoder(model.anatomy, model.tokenizer, 2), trials)


def _trial_keys(trials: Trials, by_prompt: Sequence[Any] = ()) -> list[str]:
    prompts = [digest(*pair) for pair in zip_longest(trials.prompts, by_prompt)]
    vectors = [hashlib.sha256(vector.tobytes()).hexdigest()[:32] for vector in trials.vectors]
    columns = trials.prompt.tolist(), trials.vector.tolist(), trials.scale.tolist()
    return [f"{prompts[p]}{vectors[v]}{scale!r}" for p, v, scale in zip(*columns, strict=True)]
