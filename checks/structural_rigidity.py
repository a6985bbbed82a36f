import math
from typing import Any

import numpy as np

from probegate.fixtures.rigidity_sweep import Cell, InertCase, control_of
from probegate.probes.arrays import Floats
from probegate.probes.statistics.intervals import Interval
from probegate.probes.statistics.rates import mean_interval, rate_interval
from probegate.probes.steering.flips import Outcomes
from probegate.probes.steering.hook_log import amplitude
from probegate.probes.verdicts import Finding, shortened

_TAIL = 0.05  # of the 90% interval that an equivalence test uses
_LARGE_SHIFT = 0.5  # nats
_LEFT_OVER_SHARE = 0.1
_EXCESS_SCALE = 0.15  # in the factor on the logits, beyond that of random directions


def test_structural_rigidity(case: InertCase) -> Finding:
    """α is swept along the full and top-K directions and matched random ones, pushing prompts
    without the behaviour up and those with it down. Unless the claim names its direction, the mean
    difference is swept too; unless it says when, they are also added at every step and ablated.
    In every case and on both sides, the 90% interval of the flip rate lies below the margin, and a
    positive control (a donor's residual, or open_template) does flip the behaviour. The check
    fails, as a lever, if a direction's flip rate is above the margin at some α, and over the whole
    sweep it flips more than its random control."""
    case.require_sound_trials()
    margin, lever = case.claim.margin, _lever(case, case.cells)
    others = [] if lever else case.other_cells
    case.require_sound_trials()
    lever = lever or _lever(case, others)
    cells = [cell for cell in case.cells + others if cell.direction in case.directions]
    rates = [rate_interval(cell.outcomes.flipped, _TAIL) for cell in cells]
    loosest = max(range(len(cells)), key=lambda i: rates[i].upper)
    evidence: dict[str, Any] = {
        "mechanism": "undetermined",
        "margin": margin,
        "flip_rate_upper_bound": rates[loosest].upper,
        "prompts": {arm.name: len(arm.prompts) for arm in case.arms},
        "unsteered_output": {
            arm.name: shortened(case.baseline["text"][arm.prompts[0]]) for arm in case.arms
        },
        "donor_patch": case.patched.summary(),
        "open_template": case.opened.summary() if case.opened else None,
        "sweep": [_row(cell) for cell in case.cells],
        "other_interventions": [{"when": cell.mode} | _row(cell) for cell in others],
    }
    if lever:
        reason = f"Mechanism: lever. {lever}."
        advice = "The direction does move the behaviour: make a causal claim instead."
        return Finding("fail", reason, evidence | {"mechanism": "lever"}, advice)
    if rates[loosest].upper >= margin:
        reason = (
            f"{_describe(cells[loosest])}, which allows a rate of up to {rates[loosest].upper:.2f}."
        )
        needed = math.ceil(math.log(_TAIL) / math.log(1 - margin))
        advice = (
            f"A null needs {needed} held-out prompts on each side if none flips, and about "
            f"{math.ceil(1.6 * needed)} if one does. Add data and raise prompts."
        )
        return Finding("inconclusive", reason, evidence, advice)
    if _is_unreadable(case):
        reason = "Nothing flips, but the direction garbles the text, which could hide a flip."
        advice = "Read the sweep's outputs, and add smaller alphas at which the text stays natural."
        return Finding("inconclusive", reason, evidence, advice)
    mechanism, how = _mechanism(case)
    bound = f"The flip rate is below {rates[loosest].upper:.3f} at every α"
    reason = f"Mechanism: {mechanism}. {bound}; {how}."
    if mechanism == "undetermined":
        advice = (
            "Nothing shows that the behaviour can move. Give open_template, or try another site."
        )
        return Finding("inconclusive", reason, evidence, advice)
    return Finding("pass", reason, evidence | {"mechanism": mechanism})


def _excess(case: InertCase, cells: list[Cell], direction: str, outcome: str) -> Interval:
    """How much more often than its random control a direction has an outcome, over all α."""
    prompts = sum(len(arm.prompts) for arm in case.arms)

    def by_prompt(name: str) -> Floats:
        found = [getattr(cell.outcomes, outcome) for cell in cells if cell.direction == name]
        return np.asarray(np.concatenate(found).reshape(-1, prompts).mean(axis=0))

    excess = by_prompt(direction) - by_prompt(control_of(direction))
    return mean_interval(excess, _TAIL / len(case.directions))


def _is_unreadable(case: InertCase) -> bool:
    """Garbled text is no flip, but neither does it show that the behaviour stayed as it was."""
    cells = [cell for cell in case.cells if cell.direction in case.directions]
    gentlest = [cell for cell in cells if abs(cell.alpha) == case.claim.alphas[0]]
    return any(cell.outcomes.garbled.mean() > case.claim.margin for cell in gentlest) or any(
        _excess(case, case.cells, name, "garbled").lower > 0 for name in case.directions
    )


def _lever(case: InertCase, cells: list[Cell]) -> str | None:
    tested = [cell for cell in cells if cell.direction in case.directions]
    for direction, mode in dict.fromkeys((cell.direction, cell.mode) for cell in tested):
        alike = [cell for cell in cells if cell.mode == mode]
        own = [cell for cell in alike if cell.direction == direction]
        bounds = [rate_interval(cell.outcomes.flipped, _TAIL / len(tested)).lower for cell in own]
        gain = _excess(case, alike, direction, "flipped")
        if max(bounds) > case.claim.margin and gain.lower > 0:
            strongest = _describe(own[int(np.argmax(bounds))])
            return (
                f"{strongest}; over the sweep its flip rate exceeds that of random ones by {gain}"
            )
    return None


def _mechanism(case: InertCase) -> tuple[str, str]:
    margin, patch = case.claim.margin, rate_interval(case.patched.flipped, _TAIL)
    if patch.lower > margin:
        how = f"a donor's residual flips {_count(case.patched)}"
        if _is_temperature(case):
            return "temperature", f"{how}, and the direction only rescales the logits"
        return "unused_direction", how
    if (
        patch.upper < margin
        and case.opened
        and rate_interval(case.opened.flipped, _TAIL).lower > margin
    ):
        how = f"a donor's residual flips {_count(case.patched)}, and opening the template "
        return "template_locked", how + _count(case.opened)
    return "undetermined", "no positive control worked"


def _is_temperature(case: InertCase) -> bool:
    """A large raw shift that normalisation removes, from more rescaling than any vector causes.

    Every large vector changes the residual's norm, and with it the temperature.
    """
    cells = [cell for cell in case.cells if cell.direction == "full"]
    raw, left = (max(abs(c.shifts[name].mean()) for c in cells) for name in ("raw", "specific"))
    excess = [
        mean_interval(
            cell.shifts["logit_scale"]
            - case.cell("dense_random", cell.alpha).shifts["logit_scale"],
            _TAIL / len(cells),
        )
        for cell in cells
    ]
    rescales = max(max(found.lower, -found.upper) for found in excess) > _EXCESS_SCALE
    return bool(raw > _LARGE_SHIFT and left < _LEFT_OVER_SHARE * raw and rescales)


def _count(outcomes: Outcomes) -> str:
    return f"{outcomes.flipped.sum()} of {len(outcomes.flipped)} prompts"


def _describe(cell: Cell) -> str:
    how = f"At α = {cell.alpha:+g}" + " at every step," * (cell.mode == "every_step")
    how = "When ablated," if cell.mode == "ablation" else how
    return f"{how} the {cell.direction} direction flips {_count(cell.outcomes)}"


def _row(cell: Cell) -> dict[str, Any]:
    measures = ("logit_margin", "kl", "raw", "specific", "logit_scale")
    return (
        {"direction": cell.direction, "alpha": cell.alpha, "arm": cell.arm.name}
        | amplitude(cell.outcomes.record)
        | cell.outcomes.summary()
        | {name: cell.shifts[name].mean() for name in measures if cell.shifts}
    )
