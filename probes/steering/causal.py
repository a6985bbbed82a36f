"""The trials of a `causal` claim: addition and ablation, against random directions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from probegate.probes.arrays import Floats, Ints
from probegate.probes.models.interventions import Trials
from probegate.probes.steering.flip_trials import Arm, FlipTrials
from probegate.probes.steering.flips import Outcomes
from probegate.probes.steering.levers import Dose, Lever
from probegate.probes.steering.rig import Rig
from probegate.probes.steering.setup import LEAST_PROMPTS
from probegate.probes.steering.side_effects import Harm
from probegate.probes.steering.trials import TrialRunner

_RIVAL_KL_PROMPTS = 16


@dataclass(frozen=True)
class Condition:
    arm: Arm
    dose: Dose
    unrelated: Ints  # prompts that the intervention has no reason to change


def conditions_of(rig: Rig, arms: Sequence[Arm], alphas: Sequence[float]) -> list[Condition]:
    """An ablation is to end the behaviour. An erasure moves both sides to the middle."""
    lever, conditions = rig.lever, []
    for arm, other in zip(arms, arms[::-1], strict=True):
        doses = lever.additions([arm.sign * alpha for alpha in alphas])
        doses += [lever.removal] * (arm.sign < 0 or lever.claim.only_removes)
        unrelated = _furthest(lever, other if len(other.prompts) > 1 else arm)
        conditions += [Condition(arm, dose, unrelated) for dose in doses]
    return [condition for condition in conditions if len(condition.unrelated) > 1]


def _furthest(lever: Lever, arm: Arm) -> Ints:
    """The half of an arm that lies furthest from the other class, or more if that is too few.

    Near the boundary a true lever is at work too: a harmful request that was answered is not
    unrelated to refusal. If the behaviour never varies, these are among the steered prompts,
    which is only stricter.
    """
    features = lever.setup.features[lever.setup.division.rows[arm.prompts]]
    order = np.argsort(arm.sign * features @ lever.fitted("mean_difference"), kind="stable")
    return arm.prompts[order[: max(LEAST_PROMPTS, (len(order) + 1) // 2)]]


@dataclass(frozen=True)
class Tested:
    condition: Condition
    outcomes: Outcomes
    control: Outcomes  # the same prompts, each under one of the random directions
    harm: Harm


# A condition, a direction (0 is the claim's, the rest are random) and the prompts to try.
Job = tuple[Condition, Any, Ints]


class CausalTrials:
    def __init__(self, rig: Rig, flips: FlipTrials, n_random: int) -> None:
        self.rig, self.flips, self.n_random = rig, flips, n_random
        self.vectors = rig.lever.with_random(n_random)
        self.conditions = conditions_of(rig, flips.arms, rig.lever.claim.alphas)
        self.tested, self.count = self._test(), rig.runner.count

    def without_chance(self, condition: Condition) -> Outcomes | None:
        """Under the mean difference less its sampling noise, if that is much of it."""
        if (clear := self.rig.lever.without_chance) is None:
            return None
        runner = self.rig.runner
        return self.flips.outcomes(
            runner.applying(condition.dose, clear[None], condition.arm.prompts, 0)
        )

    def _batched(
        self, jobs: Sequence[Job], runner: TrialRunner
    ) -> list[tuple[Trials, dict[int, slice]]]:
        """The jobs of each mode as one set of trials, with where each job lies in it."""
        batches = []
        for mode, dose in {c.dose.mode: c.dose for c, _, _ in jobs}.items():
            parts, places, start = [], {}, 0
            for index, (condition, vector, prompts) in enumerate(jobs):
                if condition.dose.mode == mode:
                    parts.append(np.broadcast_arrays(prompts, vector, condition.dose.scale))
                    places[index], start = slice(start, start + len(prompts)), start + len(prompts)
            columns = (np.concatenate(column) for column in zip(*parts, strict=True))
            batches.append((runner.applying(dose, self.vectors, *columns), places))
        return batches

    def _outcomes_of(self, jobs: Sequence[Job]) -> list[Outcomes]:
        found: dict[int, Outcomes] = {}
        for trials, places in self._batched(jobs, self.rig.runner):
            outcomes = self.flips.outcomes(trials)
            found |= {index: outcomes[place] for index, place in places.items()}
        return [found[index] for index in range(len(jobs))]

    def _kl(self, pairs: Sequence[tuple[Condition, int]], most: int | None = None) -> list[Floats]:
        """The opening's KL on each preserved or unrelated prompt, by condition and direction."""
        elsewhere, found = self.rig.gauge.elsewhere, dict[int, Floats]()
        runner = elsewhere or self.rig.runner
        every = np.arange(len(runner.prompts))
        jobs = [(c, vector, (every if elsewhere else c.unrelated)[:most]) for c, vector in pairs]
        for trials, places in self._batched(jobs, runner):
            kl = self.flips.opening(runner, trials, elsewhere is not None)[1]
            found |= {index: kl[place] for index, place in places.items()}
        return [found[index] for index in range(len(pairs))]

    def _test(self) -> list[Tested]:
        jobs: list[Job] = []
        for condition in self.conditions:
            prompts = condition.arm.prompts
            in_turn = 1 + np.arange(len(prompts)) % self.n_random
            jobs += [(condition, 0, prompts), (condition, in_turn, prompts)]
        outcomes = self._outcomes_of(jobs)
        by_prompt = zip(self.conditions, self._kl([(c, 0) for c in self.conditions]), strict=True)
        harms = [self.rig.gauge.harm(self.vectors[0], c.dose, kl) for c, kl in by_prompt]
        parts = zip(self.conditions, outcomes[::2], outcomes[1::2], harms, strict=True)
        return [Tested(*part) for part in parts]

    def random_rivals(self, rate: float, max_kl: float) -> int:
        """How many random directions flip at this rate or more, in any condition within max_kl.

        A direction is tried on just enough prompts to rule it out, and on the rest only if that
        fails, so the count is the one that trying them all would give.
        """
        randoms = range(1, 1 + self.n_random)
        pairs = [(condition, vector) for condition in self.conditions for vector in randoms]
        additions = [pair for pair in pairs if pair[0].dose.alpha is not None]
        side_effects = zip(additions, self._kl(additions, _RIVAL_KL_PROMPTS), strict=True)
        # A removal's KL costs as much as its trial, so random ones are all taken as eligible.
        pairs = [pair for pair, kl in side_effects if kl.mean() <= max_kl] + [
            pair for pair in pairs if pair[0].dose.alpha is None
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
