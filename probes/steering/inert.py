"""The trials of an `inert` claim: the α sweep, and the positive controls."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from probegate.probes.arrays import Arrays, Floats, Ints
from probegate.probes.labels.behaviours import Behaviour
from probegate.probes.steering.flip_trials import Arm, FlipTrials
from probegate.probes.steering.flips import Outcomes
from probegate.probes.steering.levers import ABLATION, Dose
from probegate.probes.steering.rig import Rig
from probegate.probes.steering.trials import TrialRunner


@dataclass(frozen=True)
class Cell:
    direction: str
    dose: Dose
    arm: Arm
    outcomes: Outcomes
    shifts: Arrays  # of the token that would begin the opposite behaviour

    @property
    def alpha(self) -> float:
        """Signed; 0 for a removal."""
        return self.dose.alpha or 0


def control_of(direction: str) -> str:
    """The random kind with as many active coordinates."""
    return "random_k" if direction.startswith("top_k") else "dense_random"


class InertTrials:
    """`opening` runs the held-out prompts under another template, with their behaviour there."""

    def __init__(
        self,
        rig: Rig,
        flips: FlipTrials,
        directions: dict[str, Floats],
        opening: tuple[TrialRunner, Behaviour] | None,
    ) -> None:
        self.rig, self.flips, self.runner, self.arms = rig, flips, flips.runner, flips.arms
        self.directions, lever = directions, rig.lever
        self._movable = np.concatenate([arm.prompts for arm in self.arms])
        self.patched, self.opened = self._patch(), None
        if opening is not None:
            unsteered = opening[0].unsteered().only(self._movable.tolist())
            self.opened = flips.outcomes(unsteered, opening[1])
        self._doses = lever.additions(lever.claim.alphas) or [lever.removal]
        self.first_cells = self._sweep(list(directions)[:1], self._doses, with_shifts=True)
        self.count = self.runner.count

    @cached_property
    def cells(self) -> list[Cell]:
        """Of all the directions. The `first_cells` are those of the claim's own."""
        return self._sweep(list(self.directions), self._doses, with_shifts=True)

    def _sweep(self, names: list[str], doses: list[Dose], with_shifts: bool = False) -> list[Cell]:
        """These directions and their controls. Each prompt has random vectors of its own."""
        count, controls = len(self._movable), list(dict.fromkeys(map(control_of, names)))
        lever, vectors = self.rig.lever, [self.directions[name] for name in names]
        sizes = [lever.claim.k if name == "random_k" else None for name in controls]
        vectors += [lever.setup.random_like(lever.vector, count, size) for size in sizes]
        own = len(names) + np.arange(len(controls) * count)
        vector = np.concatenate([np.arange(len(names)).repeat(count), own]).reshape(-1, 1, count)
        signed = [[dose.pushing(arm.sign) for arm in self.arms] for dose in doses]
        scale = np.repeat(
            [[d.scale for d in each] for each in signed], [len(a.prompts) for a in self.arms], 1
        )
        trials = self.runner.applying(doses[0], np.vstack(vectors), self._movable, vector, scale)
        outcomes = self.flips.outcomes(trials)
        shifts = (
            self.runner.shifts(trials, self._rival_tokens()[:, None].tolist())
            if with_shifts
            else {}
        )
        cells, start = [], 0
        for direction, dose, arm in product(names + controls, doses, self.arms):
            part = slice(start, start := start + len(arm.prompts))
            moved = {name: values[part] for name, values in shifts.items()}
            cells.append(Cell(direction, dose.pushing(arm.sign), arm, outcomes[part], moved))
        return cells

    def other_cells(self, norms: Sequence[float]) -> list[Cell]:
        """The dense directions, ablated, and added at every step at so many residual norms."""
        dense = [name for name in self.directions if control_of(name) == "dense_random"]
        unsigned, lever = [name for name in dense if not name.endswith("_reversed")], self.rig.lever
        alphas = [n * lever.setup.residual_norm / lever.setup.alpha_unit for n in norms]
        return self._sweep(dense, lever.additions(alphas, "every_step")) + self._sweep(
            unsigned, [ABLATION]
        )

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
        sides, setup = [arm.prompts for arm in self.arms], self.rig.lever.setup
        rows = setup.division.rows
        if len(sides) == 1:  # the behaviour never varies, so the probe's classes stand in
            classes = setup.division.sample.class_of_row[rows]
            sides = [np.flatnonzero(classes == label) for label in (0, 1)]
        donor = np.arange(len(rows))
        for side, other in zip(sides, sides[::-1], strict=True):
            donor[side] = np.resize(other, len(side)) if len(other) else side
        site = setup.features[rows]
        site[:, : -setup.width] = 0  # of several layers, the deepest is patched
        trials = self.runner.trials(
            site[donor] - site, self._movable, self._movable, 1.0, "prefill"
        )
        # A donor may rightly differ from its recipient by next to nothing.
        return self.flips.outcomes(trials, audit_size=False)
