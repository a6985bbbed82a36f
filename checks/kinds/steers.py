"""`steers`: the direction moves a target, and does so specifically."""

from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, StrictInt, model_validator

from probegate.checks.chosen_layer import at_its_layer
from probegate.checks.common import STEERING_CHECKS
from probegate.checks.fitted_direction import if_it_reads_the_label
from probegate.fixtures.scope import fixture
from probegate.probes.arrays import Arrays, Bools, Floats
from probegate.probes.errors import StudyError
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.records import Chart, Level, Samples, Series, Significance
from probegate.probes.statistics.advice import against_random_advice, more_data_advice
from probegate.probes.statistics.intervals import TAIL, Interval
from probegate.probes.statistics.permutation import p_value
from probegate.probes.statistics.rates import mean_interval, rate_interval
from probegate.probes.steering.erasure import Erasure, erasure_by
from probegate.probes.steering.hook_log import Amplitude, amplitude
from probegate.probes.steering.questions import Questions
from probegate.probes.steering.rig import Rig
from probegate.probes.steering.search import Screen, Search
from probegate.probes.steering.side_effects import Harm, HarmEvidence
from probegate.probes.steering.steers import Outcome, SteersTrials, answer_tokens, control_tokens
from probegate.probes.study import sentences
from probegate.probes.study.claims import Alphas, Check, SteeringClaim
from probegate.probes.study.schema import Study
from probegate.probes.verdicts import Finding

# Any direction moves a token a little, so at 0.05 one random vector in twenty would pass.
_SIGNIFICANCE = 0.01
_LIKELY = 0.01
_OPPOSITE = {"raise": "lower", "lower": "raise"}


class Steers(SteeringClaim):
    kind: Literal["steers"]
    target: str | None = Field(default=None, min_length=1)  # default: each row's pair of answers
    against: str | None = Field(default=None, min_length=1)
    controls: (
        Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(min_length=3)] | None
    ) = None
    effect: Literal["raise", "lower"] = "raise"
    margin: float = Field(default=0.25, gt=0)
    max_kl: float = Field(default=0.1, gt=0)
    alphas: Alphas = (0.05, 0.1, 0.2, 0.4)
    random_directions: StrictInt = Field(default=50, ge=50, le=10_000)
    validated: ClassVar[tuple[str, ...]] = ("outcome",)

    @model_validator(mode="after")
    def _has_one_comparison(self) -> Self:
        if self.against and self.target is None:
            raise ValueError("against needs a target")
        if self.controls and (self.against or self.uses_pairs):
            raise ValueError("log-odds compare two texts, and take no controls")
        return self

    @property
    def uses_pairs(self) -> bool:
        return self.target is None

    @property
    def kl_limit(self) -> float:
        return self.max_kl

    @property
    def prompts_per_class(self) -> int:
        return -(-self.prompts // 2)

    @property
    def measured(self) -> str:
        if self.uses_pairs:
            return "the log-odds of each pair's first answer"
        if self.against:
            return f"the log-odds of {self.target!r} against {self.against!r}"
        return f"the log-probability of {self.target!r}"

    def checks(self, study: Study) -> list[Check]:
        return [*STEERING_CHECKS, test_control_tokens]

    def sentence(self, study: Study, probe: str) -> str:
        how = f"{self.effect}s {self.measured} by over {self.margin:g} nats"
        how += " (or does the opposite when subtracted)"
        side = " of a class" * (self.only_removes and not self.uses_pairs)
        if self.only_removes:
            way = f"{_OPPOSITE[self.effect]}s {self.measured}"
            others = f" in positive rows and {self.effect}s it in the others," * (
                not self.uses_pairs
            )
            how = f"{way}{others} by over {self.margin:g} nats on average"
        return (
            f"{sentences.steering(study, self)}, {how}, in most prompts{side}, beyond any change "
            f"of temperature and beyond random directions{sentences.steering_terms(self)}"
        )


@fixture
def outcome(claim: Steers, questions: Questions, steering_sources: tuple[Bools, Bools]) -> Outcome:
    """The tokens of the target, of what it stands against, and of any named controls."""
    sign, tested = (
        1 if claim.effect == "raise" else -1,
        np.flatnonzero(steering_sources[1]).tolist(),
    )
    if claim.target is None:
        for example in (questions.examples[row] for row in tested):
            if example.side is None or not example.is_answered:
                raise StudyError(f"{example.place} has no pair of answers: give target, or test")
        return Outcome(None, None, None, sign)
    context, found = (questions.renderer, questions.prompt_of(tested[0])), {}
    for key, text in {"target": claim.target, "against": claim.against}.items():
        try:
            found[key] = answer_tokens(*context, text) if text else []
        except StudyError as error:
            raise StudyError(f"{key} {error}") from error
    target, against = found.values()
    if against and (against[: len(target)] == target or target[: len(against)] == against):
        raise StudyError("target and against must differ at a token that both have")
    controls = control_tokens(*context, claim.controls, target) if claim.controls else None
    return Outcome(target, against or None, controls, sign)


@fixture
def screen(outcome: Outcome) -> Screen:
    """How a search rates one layer."""
    return Screen(lambda rig: SteersTrials(rig, outcome, 0).screened(), "specific shift (nats)")


@fixture
def trials(claim: Steers, rig: Rig, outcome: Outcome) -> SteersTrials:
    """The claim's direction and then the random ones, at each dose."""
    return SteersTrials(rig, outcome, claim.random_directions)


class ShiftRow(Amplitude, HarmEvidence):
    alpha: float | None
    delta_target: float
    delta_controls: float
    delta_rel: float
    specific_shift: float
    random_specific_shift: float
    rest_of_target_probability: float
    signed_effect: float
    signed_interval: list[float]
    wrong_way_share: float
    kl_elsewhere: float


class ControlTokensEvidence(ShiftRow, Significance, Samples):
    margin: float
    largest_effect: float
    largest_random_effect: float
    target_tokens: list[str]
    prompts: int
    sweep: list[ShiftRow]
    slopes: Floats
    wrong_way_share_interval: list[float]
    prompt_baseline: float | None
    prompt_baseline_interval: list[float] | None
    erasure: Erasure | None


def test_control_tokens(
    claim: Steers, trials: SteersTrials, search: Search | None, setup: ProbeSetup
) -> Finding:
    """In each prompt, a shift and a temperature are fitted to tokens that rank near the target.
    What is left of the target's shift, or of its log-odds, signed as α is, has a lower bound across
    prompts above the margin (in nats), also beyond any named controls, at some α whose side effects
    have upper bounds within their limits. The rest of a longer target is likely, and is not pushed
    the other way. Clearly fewer than half of the prompts move the wrong way. The largest effect
    beats that of matched random directions by the margin too, at p ≤ 0.01, and a mean difference
    works without its sampling noise. The check fails if every upper bound is below the margin.
    Either way, a fitted direction must read the label on held-out rows."""
    return at_its_layer(_judge(claim, trials, setup), trials.rig, search, claim.margin)


def _judge(claim: Steers, trials: SteersTrials, setup: ProbeSetup) -> Finding:
    doses, lever, each = trials.doses, trials.rig.lever, range(len(trials.doses))
    intervals, harms = _least(trials, "specific", "spanned"), list(map(trials.harm, each))
    rests = [_rest_of_target(trials, i) for i in each]
    is_whole = [likely >= _LIKELY and shift > -claim.margin for likely, shift in rests]
    clears = [interval.lower > claim.margin for interval in intervals]
    best = max(each, key=lambda i: (harms[i].is_gentle, is_whole[i], intervals[i].lower))
    largest, null = max(interval.estimate for interval in intervals), trials.null()
    p, slopes = (
        p_value(largest - claim.margin, null),
        trials.slopes([i for i in each if harms[i].is_gentle] or each),
    )
    wrong = rate_interval(slopes < 0, _SIGNIFICANCE)
    unmoved = max(_unmoved(trials, each) for each in (slopes, trials.effects[0, best]))
    rows = [_row(trials, i, intervals[i], harms[i], rests[i][0]) for i in each]
    told = trials.under_instruction()
    evidence: ControlTokensEvidence = {
        **rows[best],
        "wrong_way_share": wrong.estimate,
        "wrong_way_share_interval": wrong.bounds,
        "p_value": p,
        "margin": claim.margin,
        "largest_effect": largest,
        "largest_random_effect": null.max(),
        "target_tokens": list(
            map(trials.rig.runner.model.renderer.tokenizer.decode, trials.outcome.target or [])
        ),
        "prompts": len(slopes),
        "sweep": rows,
        "slopes": slopes,
        "prompt_baseline": told.estimate if told else None,
        "prompt_baseline_interval": told.bounds if told else None,
        "erasure": erasure_by(lever, setup) if claim.only_removes else None,
        "samples": trials.samples(doses[best]),
    }
    row, chart = rows[best], [_figure(rows), _slopes_figure(slopes, claim.only_removes)]
    verb = "moves" if claim.only_removes else "raises" if trials.signs[best, 0] > 0 else "lowers"
    reason = (
        f"{doses[best].name.capitalize()} {verb} {claim.measured} by {intervals[best]} nats beyond "
        f"any shift and temperature, where over {claim.margin:g} is claimed (Δ = "
        f"{row['delta_target']:+.2f}, Δrel = {row['delta_rel']:+.2f}; p = {p:.2g} against random "
        f"directions). {wrong.estimate:.0%} of the prompts move the wrong way."
    )
    reason += f" Random ones move it by {null.mean():.3f}." * claim.only_removes
    reason += f" The instruction alone gives Δ = {told}." * bool(told)
    if max(interval.upper for interval in _least(trials, "specific")) < claim.margin:
        advice = "Any raw shift is a change of temperature or of all tokens alike: drop the claim."
        if min(interval.upper for interval in intervals) < -claim.margin:
            advice = f"The direction does the opposite: it {_OPPOSITE[claim.effect]}s the target."
        return if_it_reads_the_label(lever, Finding("fail", reason, evidence, advice, chart))
    strongest = max(each, key=lambda i: (clears[i], -harms[i].kl.estimate))
    if not is_whole[best]:
        likely, shift = rests[best]
        reason += (
            f" But one token carries it: the rest has a probability of {likely:.2g}, and moves by "
            f"{shift:+.2f} nats."
        )
        advice = "Shorten the target to the token that moves, or word it as the model would."
    elif p > _SIGNIFICANCE:
        advice = against_random_advice(p)
    elif not harms[strongest].is_gentle and not (
        harms[best].is_gentle and intervals[best].estimate > claim.margin
    ):
        advice = f"With {doses[strongest].name}, {harms[strongest].advice(doses[strongest])}"
    elif unmoved >= 0.5:
        advice = (
            f"Up to {unmoved:.0%} of such prompts may not move the right way, where under half "
            "must be shown. Add prompts, or narrow the claim to those that it steers."
        )
    elif not clears[best]:
        advice = more_data_advice(intervals[best], claim.margin, len(slopes), "prompts")
    elif (clear := trials.without_chance(best)) is not None and clear <= claim.margin:
        reason += f" But less its sampling noise, the direction moves it by {clear:.3f}."
        advice = "The lever may be in the direction by chance. More examples would settle it."
    else:
        return if_it_reads_the_label(lever, Finding("pass", reason, evidence, chart=chart))
    return Finding("inconclusive", reason, evidence, advice, chart)


def _unmoved(trials: SteersTrials, effects: Floats) -> float:
    """An upper bound on the share of prompts that stay or go the wrong way.

    A removal may rightly leave one class where it is, so there the other class counts.
    """
    signs = trials.signs[0]
    sides = [effects[signs == sign] <= 0 for sign in np.unique(signs)]
    return min(rate_interval(side, _SIGNIFICANCE / len(sides)).upper for side in sides)


def _least(trials: SteersTrials, *measures: str) -> list[Interval]:
    """For each dose, the smallest of these effects, with and without the named controls'."""
    table, tail = trials.shifts, TAIL / len(trials.doses)
    by_kind = [table[m][0] - rival for m in measures for rival in (0, table["named"][0])]
    return [
        min((mean_interval(each, tail) for each in kinds), key=lambda i: i.lower)
        for kinds in np.swapaxes(np.array(by_kind) * trials.signs, 0, 1)
    ]


def _row(trials: SteersTrials, dose: int, effect: Interval, harm: Harm, rest: float) -> ShiftRow:
    """A removal moves the two classes in opposite ways, so its shifts are signed by class."""
    own: Arrays = {name: values[0, dose] for name, values in trials.shifts.items()}
    alpha = trials.doses[dose].alpha
    sign = trials.signs[dose] if alpha is None else 1
    return {
        "alpha": alpha,
        "delta_target": (sign * own["raw"]).mean(),
        "delta_controls": (sign * (own["raw"] - own["relative"])).mean(),
        "delta_rel": (sign * own["relative"]).mean(),
        "specific_shift": (sign * own["specific"]).mean(),
        "random_specific_shift": (sign * trials.shifts["specific"][1:, dose]).mean(),
        "rest_of_target_probability": rest,
        "signed_effect": effect.estimate,
        "signed_interval": effect.bounds,
        "wrong_way_share": (trials.effects[0, dose] < 0).mean(),
        "kl_elsewhere": harm.kl.estimate,
        **harm.evidence(),
        **amplitude(own),
    }


def _rest_of_target(trials: SteersTrials, dose: int) -> tuple[float, float]:
    """The mean probability and signed shift of all its tokens but the one that moves most.

    Of two texts that are compared, the odds are the claim, however unlikely both are.
    """
    if trials.outcome.target is None or trials.outcome.against:
        return 1.0, 0.0
    shifts = (trials.signs[dose, :, None] * trials.shifts["specific_by_token"][0, dose]).mean(
        axis=0
    )
    rest = np.arange(len(shifts)) != shifts.argmax()
    probabilities = np.exp(trials.shifts["likeliest_by_token"][0, dose][:, rest].sum(axis=1))
    return float(probabilities.mean()), float(shifts[rest].sum())


def _slopes_figure(slopes: Floats, is_removal: bool) -> Chart:
    counts, edges = np.histogram(slopes, bins=16)
    axis = "effect (nats)" if is_removal else "slope (nats for a unit of α)"
    about = "How far each prompt moves. Those to the left of zero move the wrong way."
    series = Series("prompts", edges, counts.tolist(), "steps")
    return Chart(about, axis, "prompts", [series], [Level("", 0, axis="x")])


def _figure(rows: list[ShiftRow]) -> Chart:
    if rows[0]["alpha"] is None:
        own, random = rows[0]["specific_shift"], rows[0]["random_specific_shift"]
        bars = [
            Series("the concept", [0], [own], "bars"),
            Series("random", [0], [random], "bars", "quiet"),
        ]
        about = "Removing the concept, beside removing random subspaces of the same rank."
        return Chart(about, "", "specific shift (nats)", bars, x_names=["removal"])
    alphas = [row["alpha"] or 0 for row in rows]
    series = [
        Series("target", alphas, [row["delta_target"] for row in rows], "o--", "quiet"),
        Series("control tokens, mean", alphas, [r["delta_controls"] for r in rows], "x:", "quiet"),
        Series("their difference, Δrel", alphas, [r["delta_rel"] for r in rows], "^-.", "second"),
        Series("specific shift", alphas, [row["specific_shift"] for row in rows], "s-"),
    ]
    about = "The target's shift against that of the control tokens, at each α."
    return Chart(about, "α", "change in log-probability (nats)", series, [Level("", 0, "quiet")])
