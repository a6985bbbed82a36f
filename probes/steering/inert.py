"""The trials of an `inert` claim: the α sweep, and the positive controls."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from probegate.probes.arrays import Arrays, Floats, Ints
from probegate.probes.labels.behaviours import Behaviour
from probegate.probes.models.interventions import Mode
from probegate.probes.models.rendering import Encoded
from probegate.probes.steering.flip_trials import Arm, FlipTrials
from probegate.probes.steering.flips import Outcomes


@dataclass(frozen=True)
class Cell:
    direction: str
    mode: Mode
    alpha: float  # signed; 0 for ablation
    arm: Arm
    outcomes: Outcomes
    shifts: Arrays  # of the token that would begin the opposite behaviour


def control_of(direction: str) -> str:
    """The random kind with as many active coordinates."""
    return "random_k" if direction.startswith("top_k") else "dense_random"


class InertTrials:
    """`opening` holds the held-out prompts, and their behaviour, under another template."""

    def __init__(
        self,
        flips: FlipTrials,
        directions: dict[str, Floats],
        k: int,
        alphas: Sequence[float],
        opening: tuple[list[Encoded], Behaviour] | None,
    ) -> None:
        self.flips, self.runner, self.arms = flips, flips.runner, flips.arms
        self.directions, self.k = directions, k
        self._movable = np.concatenate([arm.prompts for arm in self.arms])
        self.patched, self.opened = self._patch(), None
        if opening is not None:
            unsteered = self.runner.unsteered().only(self._movable.tolist())
            self.opened = flips.outcomes(replace(unsteered, prompts=opening[0]), opening[1])
        self.cells = self._sweep(list(directions), alphas, self.runner.mode)
        self.count = self.runner.count

    def _sweep(self, names: list[str], alphas: Sequence[float], mode: Mode) -> list[Cell]:
        """These directions and their controls. Each prompt has random vectors of its own."""
        count, controls = len(self._movable), list(dict.fromkeys(map(control_of, names)))
        sizes = [self.k if name == "random_k" else None for name in controls]
        vectors = [self.directions[name] for name in names]
        vectors += [self.runner.setup.random_directions(count, size) for size in sizes]
        own = len(names) + np.arange(len(controls) * count)
        vector = np.concatenate([np.arange(len(names)).repeat(count), own]).reshape(-1, 1, count)
        signs = np.concatenate([np.full(len(arm.prompts), arm.sign) for arm in self.arms])
        unit = self.runner.setup.alpha_unit
        scale = np.ones(1) if mode == "ablation" else np.outer(alphas, signs) * unit
        trials = self.runner.trials(np.vstack(vectors), self._movable, vector, scale, mode)
        outcomes, is_main = self.flips.outcomes(trials), mode == self.runner.mode
        shifts = self.runner.shifts(trials, self._rival_tokens()[:, None]) if is_main else {}
        cells, start = [], 0
        for direction, alpha, arm in product(names + controls, alphas, self.arms):
            part = slice(start, start := start + len(arm.prompts))
            moved = {name: values[part] for name, values in shifts.items()}
            cells.append(Cell(direction, mode, arm.sign * alpha, arm, outcomes[part], moved))
        return cells

    def other_cells(self, norms: Sequence[float]) -> list[Cell]:
        """The dense directions, ablated, and added at every step at so many residual norms."""
        dense = [name for name in self.directions if control_of(name) == "dense_random"]
        unsigned = [name for name in dense if not name.endswith("_reversed")]
        alphas = [n * self.runner.setup.residual_norm / self.runner.setup.alpha_unit for n in norms]
        return self._sweep(dense, alphas, "every_step") + self._sweep(unsigned, [0], "ablation")

    def cell(self, direction: str, alpha: float) -> Cell:
        return next(c for c in self.cells if (c.direction, c.alpha) == (direction, alpha))

    def _rival_tokens(self) -> Ints:
        """For each prompt, the usual first token of the behaviour that it does not show."""
        firsts = self.flips.baseline["tokens"][:, 0]
        rivals = firsts.astype(np.int64)
        for arm in self.arms:
            seen = [firsts[other.prompts] for other in self.arms if other is not arm]
            for control in (self.patched, self.opened):
                if control is not None:
                    flipped = control.flipped & np.isin(self._movable, arm.prompts)
                    seen.append(control.record["tokens"][flipped, 0])
            if counts := Counter(token for tokens in seen for token in tokens.tolist()):
                rivals[arm.prompts] = counts.most_common(1)[0][0]
        return rivals

    def _patch(self) -> Outcomes:
        """Each prompt's residual at the site, replaced by that of a donor from the other side."""
        sides, setup = [arm.prompts for arm in self.arms], self.runner.setup
        if len(sides) == 1:  # the behaviour never varies, so the probe's classes stand in
            classes = setup.sample.class_of_row[setup.rows]
            sides = [np.flatnonzero(classes == label) for label in (0, 1)]
        donor = np.arange(len(setup.rows))
        for side, other in zip(sides, sides[::-1], strict=True):
            donor[side] = np.resize(other, len(side)) if len(other) else side
        site = setup.features[setup.rows]
        trials = self.runner.trials(
            site[donor] - site, self._movable, self._movable, 1.0, "prefill"
        )
        # A donor may rightly differ from its recipient by next to nothing.
        return self.flips.outcomes(trials, audit_size=False)
