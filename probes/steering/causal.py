"""The trials of a `causal` claim: addition and ablation, against random directions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from probegate.probes.arrays import Floats, Ints, unit
from probegate.probes.models.interventions import Mode, Trials
from probegate.probes.steering.directions import Directions
from probegate.probes.steering.flip_trials import Arm, FlipTrials
from probegate.probes.steering.flips import Outcomes

_KL_PROMPTS = 16
_CLEAR_COSINE = 0.95


@dataclass(frozen=True)
class Condition:
    arm: Arm
    mode: Mode
    alpha: float | None  # signed; None for ablation
    scale: float
    unrelated: Ints  # prompts that the intervention has no reason to change


@dataclass(frozen=True)
class Tested:
    condition: Condition
    outcomes: Outcomes
    control: Outcomes  # the same prompts, each under one of the random directions
    kl: float


# A condition, a direction (0 is the claim's, the rest are random) and the prompts to try.
Job = tuple[Condition, Any, Ints]


class CausalTrials:
    def __init__(
        self,
        flips: FlipTrials,
        direction: Floats,
        fitted: Directions,
        alphas: Sequence[float],
        n_random: int,
    ) -> None:
        self.flips, self.runner, self.n_random = flips, flips.runner, n_random
        setup = self.runner.setup
        # The claim's direction, the random ones, and last the clear part of a mean difference.
        randoms = setup.random_directions(n_random)
        self.vectors = np.vstack([direction, randoms, unit(fitted.clear_difference)])
        self.conditions: list[Condition] = []
        for arm, other in zip(flips.arms, flips.arms[::-1], strict=True):
            unrelated = self._furthest(other, fitted.mean_difference)
            for alpha in (arm.sign * alpha for alpha in alphas):
                scale = alpha * setup.alpha_unit
                self.conditions.append(Condition(arm, self.runner.mode, alpha, scale, unrelated))
            if arm.sign < 0:
                self.conditions.append(Condition(arm, "ablation", None, 1.0, unrelated))
        self.tested, self.count = self._test(), self.runner.count

    def without_chance(self, condition: Condition) -> Outcomes | None:
        """Under the mean difference less its sampling noise, if that is much of it."""
        if self.vectors[0] @ self.vectors[-1] > _CLEAR_COSINE:
            return None
        return self._outcomes_of([(condition, len(self.vectors) - 1, condition.arm.prompts)])[0]

    def _furthest(self, arm: Arm, difference: Floats) -> Ints:
        """The half of an arm that lies furthest from the other class.

        Near the boundary a true lever is at work too: a harmful request that was answered is not
        unrelated to refusal. If the behaviour never varies, these are among the steered prompts,
        which is only stricter.
        """
        setup = self.runner.setup
        towards_other = setup.features[setup.rows[arm.prompts]] @ difference
        ordered = arm.prompts[np.argsort(arm.sign * towards_other, kind="stable")]
        return ordered[: min(_KL_PROMPTS, (len(ordered) + 1) // 2)]

    def _batched(self, jobs: Sequence[Job]) -> list[tuple[Trials, dict[int, slice]]]:
        """The jobs of each mode as one set of trials, with where each job lies in it."""
        batches = []
        for mode in dict.fromkeys(condition.mode for condition, _, _ in jobs):
            parts, places, start = [], {}, 0
            for index, (condition, vector, prompts) in enumerate(jobs):
                if condition.mode == mode:
                    parts.append(np.broadcast_arrays(prompts, vector, condition.scale))
                    places[index], start = slice(start, start + len(prompts)), start + len(prompts)
            columns = (np.concatenate(column) for column in zip(*parts, strict=True))
            prompt, vector, scale = columns
            batches.append((self.runner.trials(self.vectors, prompt, vector, scale, mode), places))
        return batches

    def _outcomes_of(self, jobs: Sequence[Job]) -> list[Outcomes]:
        found: dict[int, Outcomes] = {}
        for trials, places in self._batched(jobs):
            outcomes = self.flips.outcomes(trials)
            found |= {index: outcomes[place] for index, place in places.items()}
        return [found[index] for index in range(len(jobs))]

    def _side_effects(self, pairs: Sequence[tuple[Condition, int]]) -> list[float]:
        """Mean first-token KL on unrelated prompts, for each condition and direction."""
        found: dict[int, float] = {}
        for trials, places in self._batched([(c, vector, c.unrelated) for c, vector in pairs]):
            kl = self.runner.shifts(trials)["kl"]
            found |= {index: float(kl[place].mean()) for index, place in places.items()}
        return [found[index] for index in range(len(pairs))]

    def _test(self) -> list[Tested]:
        jobs: list[Job] = []
        for condition in self.conditions:
            prompts = condition.arm.prompts
            in_turn = 1 + np.arange(len(prompts)) % self.n_random
            jobs += [(condition, 0, prompts), (condition, in_turn, prompts)]
        outcomes = self._outcomes_of(jobs)
        side_effects = self._side_effects([(condition, 0) for condition in self.conditions])
        parts = zip(self.conditions, outcomes[::2], outcomes[1::2], side_effects, strict=True)
        return [Tested(*part) for part in parts]

    def random_rivals(self, rate: float, max_kl: float) -> int:
        """How many random directions flip at this rate or more, in any condition within max_kl.

        A direction is tried on just enough prompts to rule it out, and on the rest only if that
        fails, so the count is the one that trying them all would give.
        """
        randoms = range(1, 1 + self.n_random)
        pairs = [(condition, vector) for condition in self.conditions for vector in randoms]
        additions = [pair for pair in pairs if pair[0].mode != "ablation"]
        side_effects = zip(additions, self._side_effects(additions), strict=True)
        # An ablation's KL costs as much as its trial, so random ones are all taken as eligible.
        pairs = [pair for pair, kl in side_effects if kl <= max_kl] + [
            pair for pair in pairs if pair[0].mode == "ablation"
        ]
        running = [
            _Rival(c, vector, int(np.ceil(rate * len(c.arm.prompts) - 1e-9))) for c, vector in pairs
        ]
        rivals: set[int] = set()
        while running:
            jobs = [(rival.condition, rival.vector, rival.next_prompts()) for rival in running]
            running = [
                replace(
                    rival,
                    tried=rival.tried + len(done.flipped),
                    flips=rival.flips + int(done.flipped.sum()),
                )
                for rival, done in zip(running, self._outcomes_of(jobs), strict=True)
            ]
            rivals |= {rival.vector for rival in running if rival.flips >= rival.needed}
            running = [
                rival for rival in running if rival.vector not in rivals and rival.slack >= 0
            ]
        return len(rivals)


@dataclass(frozen=True)
class _Rival:
    condition: Condition
    vector: int
    needed: int
    tried: int = 0
    flips: int = 0

    @property
    def slack(self) -> int:
        """How many more prompts may fail to flip before `needed` is out of reach."""
        return self.flips + len(self.condition.arm.prompts) - self.tried - self.needed

    def next_prompts(self) -> Ints:
        count = self.slack + 1 + self.tried  # doubling keeps the number of rounds small
        return self.condition.arm.prompts[self.tried : self.tried + count]
