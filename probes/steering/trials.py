"""Runs a claim's trials from the cache. A broken one raises, and is never read as no effect."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from probegate.probes.arrays import Arrays, Batches, Floats, gathered
from probegate.probes.errors import BrokenMeasurement
from probegate.probes.models.forward import Tokens
from probegate.probes.models.generation import Decoder
from probegate.probes.models.interventions import Mode, Steerer, Trials
from probegate.probes.models.language_model import LanguageModel, StopRule
from probegate.probes.models.reference import allowed_error, relative_error
from probegate.probes.models.rendering import Encoded
from probegate.probes.models.steered_text import first_logits, steered_completions
from probegate.probes.steering.directions import orthonormal
from probegate.probes.steering.hook_log import require_sound_hooks
from probegate.probes.steering.levers import Dose
from probegate.probes.steering.setup import SteeringSetup
from probegate.probes.steering.shifts import measure_shifts
from probegate.probes.store.keys import digest

_AUDITED_PROMPTS = 3
_LEAST_TOKENS = 8  # enough to tell a flip from garbled text


@dataclass
class TrialRunner:
    model: LanguageModel
    prompts: list[Encoded]
    layers: tuple[int, ...]
    width: int
    mode: Mode
    count: int = 0  # of trials so far

    def audit(self, setup: SteeringSetup) -> None:
        """Of the hook at its site."""
        few, measure = np.arange(_AUDITED_PROMPTS), self.model.store.measure
        # α = 0, then a shove so hard that the logits must move if the hook has any effect.
        shoves = setup.random_like(setup.joined([np.ones(self.width)] * len(self.layers)), len(few))
        shoved = self.shifts(self.trials(shoves, few, few, [[0.0], [4 * setup.residual_norm]]))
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
        rows, groups = setup.division, setup.division.sample.groups
        if len(shared := np.intersect1d(groups[rows.is_training], groups[rows.rows])):
            raise BrokenMeasurement(f"{len(shared)} groups both fit the direction and test it.")

    def trials(
        self, vectors: Floats, prompt: Any, vector: Any, scale: Any, mode: Mode | None = None
    ) -> Trials:
        """One trial for each element of the three arrays, once broadcast against each other."""
        prompt, vector, scale = (
            part.ravel() for part in np.broadcast_arrays(prompt, vector, scale)
        )
        if mode == "ablation" and vectors.shape[1] > self.width:
            vectors = orthonormal(vectors.reshape(len(vectors), -1, self.width)).reshape(
                vectors.shape
            )
        return Trials(self.prompts, self.layers, mode or self.mode, vectors, prompt, vector, scale)

    def applying(
        self, dose: Dose, vectors: Floats, prompt: Any, vector: Any, scale: Any = None
    ) -> Trials:
        found = self.trials(
            vectors, prompt, vector, dose.scale if scale is None else scale, dose.mode
        )
        return replace(found, eraser=dose.eraser)

    def unsteered(self) -> Trials:
        """α = 0 for each prompt, through the same hook as any other trial."""
        nothing = np.zeros((1, len(self.layers) * self.width), np.float32)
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
        how = trials.layers, trials.mode, trials.eraser
        table = store.table("steering", TrialRunner.run, self.model, how, key)
        with store.stopwatch.stage("steering"):
            table.fill(keys, lambda rows: compute(trials.only(rows)), "steering", "trial")
            result = table.read(keys)
        sizes = np.abs(trials.scale) * np.linalg.norm(trials.vectors, axis=1)[trials.vector]
        require_sound_hooks(result, sizes if audit_size and not trials.eraser else None)
        self.count += len(trials)
        return result

    def shifts(
        self,
        trials: Trials,
        targets: Sequence[Tokens] = (),
        controls: list[int] | None = None,
        rivals: Sequence[int] = (),
    ) -> Arrays:
        """See `measure_shifts`. There is a target for each prompt; without, any token will do."""
        targets = [tuple(each) for each in targets] or [(0,)] * len(trials.prompts)
        prompts = [
            replace(prompt, ids=(*prompt.ids, *target[:-1]))
            for prompt, target in zip(trials.prompts, targets, strict=True)
        ]
        lengths = np.array(list(map(len, targets)))[trials.prompt]

        def of_length(length: int) -> tuple[list[int], Arrays]:
            rows = np.flatnonzero(lengths == length).tolist()
            tokens = np.array([(*each, *[0] * length)[:length] for each in targets])
            found = self.run(
                replace(trials, prompts=prompts).only(rows),
                [measure_shifts, controls, length, bool(rivals)],
                lambda missing: measure_shifts(
                    self.model.anatomy, missing, tokens, controls, rivals
                ),
                by_prompt=list(zip_longest(targets, rivals)),
            )
            more = [(0, 0), (0, lengths.max() - length)]
            return rows, {k: np.pad(v, more) if v.ndim > 1 else v for k, v in found.items()}

        return gathered(map(of_length, np.unique(lengths).tolist()))

    def losses(self, trials: Trials) -> Floats:
        def compute(missing: Trials) -> Batches:
            return Steerer(self.model.anatomy, missing).losses()

        found = self.run(trials, [Steerer.losses], compute, audit_size=False)["loss"]
        if not np.isfinite(found).all():
            raise BrokenMeasurement("Under steering, the model's logits hold NaN or infinity.")
        return found

    def generate(
        self, trials: Trials, limit: int, rule: StopRule | None = None, audit_size: bool = True
    ) -> Arrays:
        """`tokens`, `text` and the hook's log. A rule ends each text once its label is settled."""
        settings = (rule.is_settled, _LEAST_TOKENS) if rule else ()
        if not trials.scale.any():  # so that claims which steer in other ways share the text
            trials = replace(trials, mode="prefill")

        def compute(missing: Trials) -> Batches:
            decoder = Decoder(self.model.anatomy, self.model.tokenizer, limit, *settings)
            return steered_completions(decoder, missing)

        return self.run(trials, [steered_completions, limit, rule], compute, audit_size)


def _first_logits(model: LanguageModel, trials: Trials) -> Arrays:
    return first_logits(Decoder(model.anatomy, model.tokenizer, 2), trials)


def _trial_keys(trials: Trials, by_prompt: Sequence[Any] = ()) -> list[str]:
    prompts = [digest(*pair) for pair in zip_longest(trials.prompts, by_prompt)]
    vectors = [hashlib.sha256(vector.tobytes()).hexdigest()[:32] for vector in trials.vectors]
    columns = trials.prompt.tolist(), trials.vector.tolist(), trials.scale.tolist()
    return [f"{prompts[p]}{vectors[v]}{scale!r}" for p, v, scale in zip(*columns, strict=True)]
