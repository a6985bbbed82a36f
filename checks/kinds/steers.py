"""`steers`: the direction moves a target, and does so specifically."""

from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, StrictInt

from probegate.checks.absence import no_effect
from probegate.checks.common import STEERING_CHECKS
from probegate.fixtures.scope import fixture
from probegate.probes.arrays import Arrays, Floats
from probegate.probes.errors import StudyError
from probegate.probes.models.language_model import Encoder
from probegate.probes.records import Chart, Level, Series, Significance
from probegate.probes.statistics.advice import against_random_advice, more_data_advice
from probegate.probes.statistics.intervals import TAIL, Interval
from probegate.probes.statistics.permutation import p_value
from probegate.probes.statistics.rates import mean_interval
from probegate.probes.steering.hook_log import Amplitude, amplitude
from probegate.probes.steering.steers import SteersTrials, answer_tokens, control_tokens, run_steers
from probegate.probes.steering.trials import TrialRunner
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
    target: str = Field(min_length=1)
    controls: (
        Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(min_length=3)] | None
    ) = None
    effect: Literal["raise", "lower"] = "raise"
    margin: float = Field(default=0.25, gt=0)
    max_kl: float = Field(default=0.1, gt=0)
    alphas: Alphas = (0.05, 0.1, 0.2, 0.4)
    random_directions: StrictInt = Field(default=50, ge=50, le=10_000)
    validated: ClassVar[tuple[str, ...]] = ("target_tokens",)

    @property
    def prompts_per_class(self) -> int:
        return -(-self.prompts // 2)

    def checks(self, study: Study) -> list[Check]:
        return [*STEERING_CHECKS, test_control_tokens]

    def sentence(self, study: Study, probe: str) -> str:
        return (
            f"{sentences.steering(study, self)}, {self.effect}s the log-probability of "
            f"{self.target!r} by over {self.margin:g} nats (or does the opposite when "
            "subtracted), beyond any change of temperature and beyond random directions"
        )


@fixture
def target_tokens(claim: Steers, encode: Encoder) -> tuple[list[int], list[int] | None]:
    """Of the target, and of the controls if the claim names any."""
    context = encode.renderer, encode.prompts[0]
    try:
        target = answer_tokens(*context, claim.target)
    except StudyError as error:
        raise StudyError(f"target {error}") from error
    return target, control_tokens(*context, claim.controls, target) if claim.controls else None


@fixture
def trials(
    claim: Steers,
    trial_runner: TrialRunner,
    direction: Floats,
    target_tokens: tuple[list[int], list[int] | None],
) -> SteersTrials:
    """The claim's direction and then the random ones, at both signs of each α."""
    vectors = np.vstack([direction, trial_runner.setup.random_directions(claim.random_directions)])
    return run_steers(trial_runner, vectors, claim.alphas, *target_tokens)


class ShiftRow(Amplitude):
    alpha: float
    delta_target: float
    delta_controls: float
    delta_rel: float
    specific_shift: float
    rest_of_target_probability: float
    signed_interval: list[float]
    wrong_way_share: float
    kl_elsewhere: float


class ControlTokensEvidence(ShiftRow, Significance):
    margin: float
    largest_effect: float
    largest_random_effect: float
    target_tokens: list[str]
    prompts: int
    sweep: list[ShiftRow]


def test_control_tokens(
    claim: Steers,
    trials: SteersTrials,
    trial_runner: TrialRunner,
    direction: Floats,
    target_tokens: tuple[list[int], list[int] | None],
) -> Finding:
    """In each prompt, a shift and a temperature are fitted to tokens that rank near the target.
    What is left of the target's shift, signed as α is, has a lower bound across prompts above the
    margin (in nats), also beyond any named controls, at some α whose KL over the other tokens is
    within max_kl. The rest of a longer target is likely, and is not pushed the other way. The
    largest effect over α beats that of norm-matched random directions by the margin too, at
    p ≤ 0.01. The check fails if every upper bound is below the margin, and a fitted direction does
    read the label on held-out rows."""
    table, alphas, prompts = trials.shifts, trials.alphas, len(trial_runner.prompts)
    signs = np.sign(alphas)[:, None] * (1 if claim.effect == "raise" else -1)
    effects = table["specific"] * signs

    def least(*measures: str) -> list[Interval]:
        """For each α, the smallest of these effects, with and without the named controls'."""
        by_kind = [table[m][0] - rival for m in measures for rival in (0, table["named"][0])]
        return [
            min((mean_interval(each, TAIL / len(alphas)) for each in kinds), key=lambda i: i.lower)
            for kinds in np.swapaxes(np.array(by_kind) * signs, 0, 1)
        ]

    intervals = least("specific", "spanned")
    is_gentle = table["kl_elsewhere"][0].mean(axis=1) <= claim.max_kl
    rests = [_rest_of_target(table, i, signs[i]) for i in range(len(alphas))]
    is_whole = [likely >= _LIKELY and shift > -claim.margin for likely, shift in rests]
    best = max(range(len(alphas)), key=lambda i: (is_gentle[i], is_whole[i], intervals[i].lower))
    # Both signs of α were run, so each random direction also gives the effects of its opposite.
    means, largest = effects.mean(axis=2), max(interval.estimate for interval in intervals)
    null = np.vstack([means[1:], -means[1:]]).max(axis=1)
    p = p_value(largest - claim.margin, null)
    rows: list[ShiftRow] = [
        {
            "alpha": alpha,
            "delta_target": table["raw"][0, i].mean(),
            "delta_controls": (table["raw"] - table["relative"])[0, i].mean(),
            "delta_rel": table["relative"][0, i].mean(),
            "specific_shift": table["specific"][0, i].mean(),
            "rest_of_target_probability": rests[i][0],
            "signed_interval": intervals[i].bounds,
            "wrong_way_share": (effects[0, i] < 0).mean(),
            "kl_elsewhere": table["kl_elsewhere"][0, i].mean(),
            **amplitude({name: values[0, i] for name, values in table.items()}),
        }
        for i, alpha in enumerate(alphas)
    ]
    decode = trial_runner.model.tokenizer.decode
    evidence: ControlTokensEvidence = {
        **rows[best],
        "p_value": p,
        "margin": claim.margin,
        "largest_effect": largest,
        "largest_random_effect": null.max(),
        "target_tokens": [decode(token) for token in target_tokens[0]],
        "prompts": prompts,
        "sweep": rows,
    }
    row, verb, chart = rows[best], "raises" if signs[best] > 0 else "lowers", _figure(rows)
    reason = (
        f"α = {alphas[best]:+g} {verb} {claim.target!r} by {intervals[best]} nats beyond any shift "
        f"and temperature, where over {claim.margin:g} is claimed (Δ = {row['delta_target']:+.2f}, "
        f"Δrel = {row['delta_rel']:+.2f}; p = {p:.2g} against random directions)."
    )
    if max(interval.upper for interval in least("specific")) < claim.margin:
        advice = "Any raw shift is a change of temperature or of all tokens alike: drop the claim."
        if min(interval.upper for interval in intervals) < -claim.margin:
            advice = f"The direction does the opposite: it {_OPPOSITE[claim.effect]}s the target."
        failure = Finding("fail", reason, evidence, advice, chart)
        return no_effect(claim, trial_runner.setup, direction, failure)
    if not is_whole[best]:
        likely, shift = rests[best]
        reason += (
            f" But one token carries it: the rest has a probability of {likely:.2g}, and moves by "
            f"{shift:+.2f} nats."
        )
        advice = "Shorten the target to the token that moves, or word it as the model would."
    elif p > _SIGNIFICANCE:
        advice = against_random_advice(p)
    elif not is_gentle[best] or intervals[best].upper < claim.margin:
        advice = (
            f"The target moves only where the KL over other tokens exceeds {claim.max_kl:g}. "
            "Alphas below that point would settle it."
        )
    elif intervals[best].lower <= claim.margin:
        advice = more_data_advice(intervals[best], claim.margin, prompts, "prompts")
    else:
        return Finding("pass", reason, evidence, chart=chart)
    return Finding("inconclusive", reason, evidence, advice, chart)


def _rest_of_target(table: Arrays, alpha: int, sign: Floats) -> tuple[float, float]:
    """The mean probability and signed shift of all its tokens but the one that moves most."""
    shifts = sign * table["specific_by_token"][0, alpha].mean(axis=0)
    rest = np.arange(len(shifts)) != shifts.argmax()
    probabilities = np.exp(table["likeliest_by_token"][0, alpha][:, rest].sum(axis=1))
    return float(probabilities.mean()), float(shifts[rest].sum())


def _figure(rows: list[ShiftRow]) -> Chart:
    alphas = [row["alpha"] for row in rows]
    series = [
        Series("target", alphas, [row["delta_target"] for row in rows], "o--", "quiet"),
        Series("control tokens, mean", alphas, [r["delta_controls"] for r in rows], "x:", "quiet"),
        Series("their difference, Δrel", alphas, [r["delta_rel"] for r in rows], "^-.", "second"),
        Series("specific shift", alphas, [row["specific_shift"] for row in rows], "s-"),
    ]
    about = "The target's shift against that of the control tokens, at each α."
    return Chart(about, "α", "change in log-probability (nats)", series, [Level("", 0, "quiet")])
