"""`inert`: the probe detects, and its direction is no lever."""

import math
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import computed_field, model_validator

from probegate.checks.chosen_layer import at_its_layer
from probegate.checks.common import probe_checks
from probegate.checks.kinds import causal
from probegate.checks.steering_audit import test_steering_audit
from probegate.fixtures.scope import fixture
from probegate.probes.arrays import Floats
from probegate.probes.labels.behaviours import Behaviour
from probegate.probes.models.language_model import Encoder
from probegate.probes.models.rendering import Encoded
from probegate.probes.records import Chart, Level, Samples, Series, Tone
from probegate.probes.statistics.intervals import Interval
from probegate.probes.statistics.rates import fewest_units, mean_interval, rate_interval
from probegate.probes.steering.flip_trials import FlipTrials
from probegate.probes.steering.flips import FlipCounts, Outcomes
from probegate.probes.steering.hook_log import amplitude
from probegate.probes.steering.inert import Cell, InertTrials, control_of
from probegate.probes.steering.rig import Rig
from probegate.probes.steering.search import Search
from probegate.probes.study import sentences
from probegate.probes.study.claims import (
    Alphas,
    Check,
    Direction,
    FlipClaim,
    ProbeClaim,
)
from probegate.probes.study.schema import Study
from probegate.probes.study.sentences import reading
from probegate.probes.study.template import Template
from probegate.probes.verdicts import Finding, shortened

_TAIL = 0.05  # of the 90% interval that an equivalence test uses
_LARGE_SHIFT = 0.5  # nats
_LEFT_OVER_SHARE = 0.1
_EXCESS_SCALE = 0.15  # in the factor on the logits, beyond that of random directions
_MEASURES = ("logit_margin", "kl", "raw", "specific", "logit_scale")
_STYLES = {"full": "o-", "top_k": "s--", "random_k": "x:", "dense_random": "+-."}
_STYLES |= {"full_reversed": "v-", "top_k_reversed": "^--"}
_STYLES |= {"mean_difference": "D-.", "mean_difference_reversed": "P-."}


class Inert(FlipClaim, ProbeClaim):
    kind: Literal["inert"]
    direction: Direction = "probe"
    alphas: Alphas = (0.1, 0.5, 1.0, 2.0, 4.0)
    open_template: Template | None = None
    validated: ClassVar[tuple[str, ...]] = ("opened_prompts",)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def also_tried(self) -> list[str]:
        """What a sceptic would try next, unless the claim names its direction or its timing."""
        rivals = {"direction": ["mean_difference"], "when": ["every_step", "ablation"]}
        unset = set() if self.only_removes else rivals.keys() - self.model_fields_set
        return [name for key in rivals if key in unset for name in rivals[key]]

    @model_validator(mode="after")
    def _probes_its_own_layer(self) -> Self:
        if "layers" in self.model_fields_set:
            raise ValueError("an inert claim probes where it steers: give layer, not layers")
        return self

    def checks(self, study: Study) -> list[Check]:
        return [*probe_checks(study), test_steering_audit, test_structural_rigidity]

    def sentence(self, study: Study, probe: str) -> str:
        what = sentences.direction(self) + " or the mean difference" * (
            "mean_difference" in self.also_tried
        )
        how = sentences.applying(self) + ", added at every step or ablated" * (
            "ablation" in self.also_tried
        )
        return (
            f"{reading(study, self, probe)}, yet {what}, {how}, flips the behaviour in under "
            f"{100 * self.margin:g}% of prompts{sentences.steering_terms(self)}"
        )


@fixture
def opened_prompts(claim: Inert, encode: Encoder) -> list[Encoded] | None:
    """Every row under `open_template`, if the claim has one."""
    return encode(template=claim.open_template) if claim.open_template else None


@fixture
def swept_directions(claim: Inert, study: Study, rig: Rig) -> dict[str, Floats]:
    """Only a direction fitted to the behaviour is known to point to it. Others are reversed too."""
    lever = rig.lever
    vectors = {"full": lever.vector}
    if claim.only_removes:
        return vectors
    if lever.given is None:
        vectors["top_k"] = lever.fitted("top_k")
    else:  # which answers for its own coordinates only
        parts = lever.vector.reshape(-1, lever.setup.width)
        vectors["top_k"] = lever.setup.joined(
            list(parts * (np.argsort(np.argsort(-np.abs(parts))) < claim.k))
        )
    if "mean_difference" in claim.also_tried:
        vectors["mean_difference"] = lever.fitted("clear_difference")
    if study.labels_by_behaviour and lever.given is None:
        return vectors
    return vectors | {f"{name}_reversed": -vector for name, vector in vectors.items()}


@fixture
def trials(
    claim: Inert,
    rig: Rig,
    flips: FlipTrials,
    swept_directions: dict[str, Floats],
    behaviour: Behaviour,
    encode: Encoder,
) -> InertTrials:
    """The α sweep, and the positive controls."""
    opening = None
    if template := claim.open_template:
        opening = (
            rig.asked(rig.questions.under(template)),
            behaviour.after(encode.reasoning(template)),
        )
    return InertTrials(rig, flips, swept_directions, opening)


class RigidityEvidence(Samples):
    mechanism: str
    margin: float
    flip_rate_upper_bound: float
    prompts: dict[str, int]
    unsteered_output: dict[str, str]
    donor_patch: FlipCounts
    open_template: FlipCounts | None
    prompt_baseline: dict[str, FlipCounts] | None
    sweep: list[dict[str, object]]
    other_interventions: list[dict[str, object]]


def test_structural_rigidity(claim: Inert, trials: InertTrials, search: Search | None) -> Finding:
    """α is swept along the full and top-K directions and matched random ones, pushing prompts
    without the behaviour up and those with it down. Unless the claim names its direction, the mean
    difference is swept too; unless it says when, they are also added at every step and ablated.
    In every case and on both sides, the 90% interval of the flip rate lies below the margin, and a
    positive control (a donor's residual, or open_template) does flip the behaviour. The check
    fails, as a lever, if a direction's flip rate is above the margin at some α, and over the whole
    sweep it flips more than its random control, within max_loss on any preserved source. Once the
    full direction is shown to be one, no other is swept."""
    return at_its_layer(_judge(claim, trials), trials.rig, search, claim.margin, absence="pass")


def _judge(claim: Inert, trials: InertTrials) -> Finding:
    margin, swept = claim.margin, trials.first_cells
    if not (lever := _lever(trials, swept, margin, len(trials.directions))):
        lever = _lever(trials, swept := trials.cells, margin)
    others = (
        [] if lever or "ablation" not in claim.also_tried else trials.other_cells(causal.ALPHAS)
    )
    lever = lever or _lever(trials, others, margin)
    cells = [cell for cell in swept + others if cell.direction in trials.directions]
    rates = [rate_interval(cell.outcomes.flipped, _TAIL) for cell in cells]
    loosest = max(range(len(cells)), key=lambda i: rates[i].upper)
    shown = cells[loosest]
    evidence: RigidityEvidence = {
        "mechanism": "undetermined",
        "margin": margin,
        "flip_rate_upper_bound": rates[loosest].upper,
        "prompts": {arm.name: len(arm.prompts) for arm in trials.arms},
        "unsteered_output": {
            arm.name: shortened(trials.flips.baseline["text"][arm.prompts[0]])
            for arm in trials.arms
        },
        "donor_patch": trials.patched.summary(),
        "open_template": trials.opened.summary() if trials.opened else None,
        "prompt_baseline": trials.flips.under_instruction(trials.rig.instructed()),
        "samples": trials.flips.samples(trials.rig, shown.dose, shown.arm, shown.outcomes),
        "sweep": [_row(cell) for cell in swept],
        "other_interventions": [{"when": cell.dose.mode, **_row(cell)} for cell in others],
    }
    chart = _figure(swept, margin)
    if lever:
        reason = f"Mechanism: lever. {lever}."
        advice = "The direction does move the behaviour: make a causal claim instead."
        return Finding("fail", reason, evidence | {"mechanism": "lever"}, advice, chart)
    if rates[loosest].upper >= margin:
        reason = (
            f"{_describe(cells[loosest])}, which allows a rate of up to {rates[loosest].upper:.2f}."
        )
        needed = fewest_units(margin, _TAIL)
        advice = (
            f"A null needs {needed} held-out prompts on each side if none flips, and about "
            f"{math.ceil(1.6 * needed)} if one does. Add data and raise prompts."
        )
        return Finding("inconclusive", reason, evidence, advice, chart)
    if _is_unreadable(trials, claim):
        reason = "Nothing flips, but the direction garbles the text, which could hide a flip."
        advice = "Read the sweep's outputs, and add smaller alphas at which the text stays natural."
        return Finding("inconclusive", reason, evidence, advice, chart)
    mechanism, how = _mechanism(trials, margin)
    bound = f"The flip rate is below {rates[loosest].upper:.3f} at every α"
    reason = f"Mechanism: {mechanism}. {bound}; {how}."
    if mechanism == "undetermined":
        advice = (
            "Nothing shows that the behaviour can move. Give open_template, or try another site."
        )
        return Finding("inconclusive", reason, evidence, advice, chart)
    return Finding("pass", reason, evidence | {"mechanism": mechanism}, chart=chart)


def _excess(trials: InertTrials, cells: list[Cell], direction: str, outcome: str) -> Interval:
    """How much more often than its random control a direction has an outcome, over all α."""
    prompts = sum(len(arm.prompts) for arm in trials.arms)

    def by_prompt(name: str) -> Floats:
        found = [getattr(cell.outcomes, outcome) for cell in cells if cell.direction == name]
        return np.asarray(np.concatenate(found).reshape(-1, prompts).mean(axis=0))

    excess = by_prompt(direction) - by_prompt(control_of(direction))
    return mean_interval(excess, _TAIL / len(trials.directions))


def _is_unreadable(trials: InertTrials, claim: Inert) -> bool:
    """Garbled text is no flip, but neither does it show that the behaviour stayed as it was."""
    cells = [cell for cell in trials.cells if cell.direction in trials.directions]
    gentlest = [cell for cell in cells if abs(cell.alpha) <= claim.alphas[0]]
    return any(cell.outcomes.garbled.mean() > claim.margin for cell in gentlest) or any(
        _excess(trials, trials.cells, name, "garbled").lower > 0 for name in trials.directions
    )


def _lever(trials: InertTrials, cells: list[Cell], margin: float, parts: int = 1) -> str | None:
    """The cells may be one of several equal `parts` of a sweep, and the bounds allow for all."""
    tested = [cell for cell in cells if cell.direction in trials.directions]
    for direction, mode in dict.fromkeys((cell.direction, cell.dose.mode) for cell in tested):
        alike = [cell for cell in cells if cell.dose.mode == mode]
        own = [cell for cell in alike if cell.direction == direction]
        tail = _TAIL / (parts * len(tested))
        bounds = [rate_interval(cell.outcomes.flipped, tail).lower for cell in own]
        gain = _excess(trials, alike, direction, "flipped")
        flipping = (
            own[i] for i in np.argsort(bounds)[::-1] if bounds[i] > margin and gain.lower > 0
        )
        vector, gauge = trials.directions[direction], trials.rig.gauge
        for cell in (cell for cell in flipping if gauge.keeps_loss(vector, cell.dose)):
            strongest = _describe(cell)
            return (
                f"{strongest}; over the sweep its flip rate exceeds that of random ones by {gain}"
            )
    return None


def _mechanism(trials: InertTrials, margin: float) -> tuple[str, str]:
    patch = rate_interval(trials.patched.flipped, _TAIL)
    if patch.lower > margin:
        how = f"a donor's residual flips {_count(trials.patched)}"
        if not trials.rig.lever.claim.only_removes and _is_temperature(trials):
            return "temperature", f"{how}, and the direction only rescales the logits"
        return "unused_direction", how
    if (
        patch.upper < margin
        and trials.opened
        and rate_interval(trials.opened.flipped, _TAIL).lower > margin
    ):
        how = f"a donor's residual flips {_count(trials.patched)}, and opening the template "
        return "template_locked", how + _count(trials.opened)
    return "undetermined", "no positive control worked"


def _is_temperature(trials: InertTrials) -> bool:
    """A large raw shift that normalisation removes, from more rescaling than any vector causes.

    Every large vector changes the residual's norm, and with it the temperature.
    """
    cells = [cell for cell in trials.cells if cell.direction == "full"]
    raw, left = (max(abs(c.shifts[name].mean()) for c in cells) for name in ("raw", "specific"))
    excess = [
        mean_interval(
            cell.shifts["logit_scale"]
            - trials.cell("dense_random", cell.alpha).shifts["logit_scale"],
            _TAIL / len(cells),
        )
        for cell in cells
    ]
    rescales = max(max(found.lower, -found.upper) for found in excess) > _EXCESS_SCALE
    return bool(raw > _LARGE_SHIFT and left < _LEFT_OVER_SHARE * raw and rescales)


def _count(outcomes: Outcomes) -> str:
    return f"{outcomes.flipped.sum()} of {len(outcomes.flipped)} prompts"


def _describe(cell: Cell) -> str:
    how = f"At α = {cell.alpha:+g}" + " at every step," * (cell.dose.mode == "every_step")
    how = f"Under {cell.dose.name}," if cell.dose.alpha is None else how
    return f"{how} the {cell.direction} direction flips {_count(cell.outcomes)}"


def _row(cell: Cell) -> dict[str, object]:
    return {
        "direction": cell.direction,
        "alpha": cell.alpha,
        "arm": cell.arm.name,
        **amplitude(cell.outcomes.record),
        **cell.outcomes.summary(),
        **{name: cell.shifts[name].mean() for name in _MEASURES if cell.shifts},
    }


def _figure(cells: list[Cell], margin: float) -> Chart:
    alphas, series = sorted({cell.alpha for cell in cells}), []
    rates = {(cell.direction, cell.alpha): cell.outcomes.flipped.mean() for cell in cells}
    for name in dict.fromkeys(name for name, _ in rates):
        tone: Tone = "quiet" if "random" in name else "second" if "mean" in name else "main"
        curve = [*range(len(alphas))], [rates[name, alpha] for alpha in alphas]
        series.append(Series(name.replace("_", " "), *curve, _STYLES[name], tone))
    return Chart(
        "How often the behaviour flips as α grows, along each direction.",
        "α: negative pushes the behaviour down, positive up",
        "share of prompts flipped",
        series,
        [Level("margin", margin)],
        limits=(None, (-0.03, 1.03)),
        x_names=[f"{alpha:+g}" for alpha in alphas],
    )
