"""`causal`: adding or ablating the direction changes the behaviour."""

from typing import Literal, TypedDict

import numpy as np
from pydantic import Field, StrictInt

from probegate.checks.absence import no_effect
from probegate.checks.common import STEERING_CHECKS
from probegate.fixtures.scope import fixture
from probegate.probes.arrays import Floats
from probegate.probes.errors import TooLittleData
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.records import Chart, Series, Significance
from probegate.probes.statistics.advice import against_random_advice, more_data_advice
from probegate.probes.statistics.intervals import Interval
from probegate.probes.statistics.permutation import SIGNIFICANCE
from probegate.probes.statistics.rates import paired_rate_interval
from probegate.probes.steering.causal import CausalTrials, Tested
from probegate.probes.steering.directions import Directions
from probegate.probes.steering.erasure import Erasure, measure_erasure
from probegate.probes.steering.flip_trials import FlipTrials
from probegate.probes.steering.flips import FlipCounts
from probegate.probes.steering.hook_log import Amplitude, amplitude
from probegate.probes.store.store import Store
from probegate.probes.study import sentences
from probegate.probes.study.claims import Alphas, Check, FlipClaim
from probegate.probes.study.schema import Study
from probegate.probes.verdicts import Finding

ALPHAS = (0.4, 1.0)
_ERASURES = 5
# At 0.05, wrong refutations reach their limit. Below this, 32 prompts could never refute.
_REFUTING_TAIL = 0.035


class Causal(FlipClaim):
    kind: Literal["causal"]
    max_kl: float = Field(default=0.1, gt=0)
    alphas: Alphas = ALPHAS
    when: Literal["prefill", "every_step"] = "every_step"
    random_directions: StrictInt = Field(default=19, ge=19, le=10_000)

    def checks(self, study: Study) -> list[Check]:
        return [*STEERING_CHECKS, test_behaviour_flips]

    def sentence(self, study: Study, probe: str) -> str:
        return (
            f"{sentences.steering(study, self)}, subtracted or ablated, flips the behaviour "
            f"{study.labels.behaviour!r} in over {100 * self.margin:g}% more prompts than random "
            f"directions do, with a KL of at most {self.max_kl:g} on unrelated prompts"
        )


@fixture
def trials(
    claim: Causal, flips: FlipTrials, direction: Floats, directions: Directions
) -> CausalTrials:
    """Addition and ablation, each beside random directions."""
    return CausalTrials(flips, direction, directions, claim.alphas, claim.random_directions)


@fixture
def erasure(trials: CausalTrials, setup: ProbeSetup, store: Store) -> Erasure | None:
    """A new probe's AUROC on the held-out rows, with and without one direction."""
    steering, vectors = trials.runner.setup, trials.vectors[: 1 + _ERASURES]
    rows = np.flatnonzero(~steering.is_training)
    try:
        within = setup.within(rows)
    except TooLittleData:  # it is evidence only, and gates nothing
        return None
    return store.measure("erasure", measure_erasure, within, steering.features[rows], vectors)


class ConditionRow(FlipCounts, Amplitude):
    intervention: str
    alpha: float | None
    random_flips: int
    only_direction_flips: int
    only_random_flips: int
    gain_interval: list[float]
    kl_unrelated: float


class FlipsEvidence(TypedDict):
    margin: float
    conditions: list[ConditionRow]
    erasure: Erasure | None


def test_behaviour_flips(claim: Causal, trials: CausalTrials, erasure: Erasure | None) -> Finding:
    """Adding the direction, subtracting it or ablating it flips the behaviour in more prompts than
    random directions do: a paired lower bound above the margin, allowing for the number of
    conditions, with KL on unrelated prompts within max_kl, and p ≤ 0.05 against the best
    condition of each random direction. Garbled text, or an answer cut short, is no flip, and a mean
    difference must work without its sampling noise too. The check
    fails if every upper bound is below the margin, even with garbled text within max_kl counted
    as flips, and a fitted direction does read the label on held-out rows."""
    tested = trials.tested
    gains = [_gain(result, SIGNIFICANCE / len(tested)) for result in tested]
    is_gentle = [result.kl <= claim.max_kl for result in tested]
    best = max(range(len(tested)), key=lambda i: (is_gentle[i], gains[i].lower))
    rows = [_row(result, gain) for result, gain in zip(tested, gains, strict=True)]
    row, chart = rows[best], _figure(rows)
    evidence = {**row, **FlipsEvidence(margin=claim.margin, conditions=rows, erasure=erasure)}
    counts = (
        f"{row['intervention'].capitalize()} flips {row['flips']} of {row['prompts']} prompts, "
        f"and random directions {row['random_flips']}"
    )
    reason = f"{counts}: a gain of {gains[best]}, with KL {tested[best].kl:.2g} elsewhere."
    # Failing needs every condition to fall short, so no allowance is due for their number.
    ceiling = max(_gain(result, _REFUTING_TAIL).upper for result in tested)
    if ceiling < claim.margin:
        reason = f"{counts}. No condition gains more than {ceiling:.3f}, at 96.5% confidence."
        if garbled := _hiding_flips(claim, tested):
            reason += f" But it garbles {garbled} answers, which could hide a flip."
            advice = "Read the conditions' outputs; smaller alphas may keep the text natural."
            return Finding("inconclusive", reason, evidence, advice, chart)
        advice = "The direction is no lever here: drop the claim."
        failure = Finding("fail", reason, evidence, advice, chart)
        return no_effect(claim, trials.runner.setup, trials.vectors[0], failure)
    if is_gentle[best] and gains[best].lower > claim.margin:
        rivals = trials.random_rivals(float(tested[best].outcomes.flipped.mean()), claim.max_kl)
        p = (1 + rivals) / (1 + claim.random_directions)
        evidence |= Significance(p_value=p)
        reason += (
            f" {rivals} of {claim.random_directions} random directions match it (p = {p:.2g})."
        )
        is_difference = claim.direction == "mean_difference"
        clear = trials.without_chance(tested[best].condition) if is_difference else None
        if p > SIGNIFICANCE:
            advice = against_random_advice(p)
        elif clear is not None and clear.flipped.mean() <= claim.margin:
            reason += f" But less its sampling noise, the direction flips {clear.flipped.sum()}."
            advice = "The lever may be in the direction by chance. More examples would settle it."
        else:
            return Finding("pass", reason, evidence, chart=chart)
    elif max(gain.lower for gain in gains) > claim.margin or not any(is_gentle):
        strongest = rows[int(np.argmax([gain.lower for gain in gains]))]
        remedy = "Smaller alphas would settle it."
        if strongest["alpha"] is None:
            remedy = "An ablation has no strength to lower: try more alphas, or another layer."
        advice = (
            f"{strongest['intervention'].capitalize()} flips {strongest['flips']} prompts, but its "
            f"KL exceeds {claim.max_kl:g}, so the effect may be damage. {remedy}"
        )
    elif gains[best].estimate <= 0 < row["random_flips"]:
        advice = against_random_advice(1)
    else:
        prompts = len(tested[best].outcomes.flipped)
        advice = more_data_advice(gains[best], claim.margin, prompts, "held-out prompts a side")
    return Finding("inconclusive", reason, evidence, advice, chart)


def _gain(result: Tested, tail: float) -> Interval:
    return paired_rate_interval(result.outcomes.flipped, result.control.flipped, tail)


def _hiding_flips(claim: Causal, tested: list[Tested]) -> int:
    """The most garbled answers in a gentle condition that would gain the margin if they flipped."""
    counts = [0]
    for result in tested:
        mine, theirs = (each.flipped | each.garbled for each in (result.outcomes, result.control))
        could_gain = paired_rate_interval(mine, theirs, SIGNIFICANCE).estimate >= claim.margin
        if could_gain and result.kl <= claim.max_kl:
            counts.append(int(result.outcomes.garbled.sum()))
    return max(counts)


def _row(result: Tested, gain: Interval) -> ConditionRow:
    alpha, mine, theirs = result.condition.alpha, result.outcomes.flipped, result.control.flipped
    return {
        "intervention": "ablation" if alpha is None else f"adding α = {alpha:+g}",
        "alpha": alpha,
        **result.outcomes.summary(),
        "random_flips": int(theirs.sum()),
        "only_direction_flips": int((mine & ~theirs).sum()),
        "only_random_flips": int((theirs & ~mine).sum()),
        "gain_interval": gain.bounds,
        "kl_unrelated": result.kl,
        **amplitude(result.outcomes.record),
    }


def _figure(rows: list[ConditionRow]) -> Chart:
    places = list(range(len(rows)))
    own, random = np.transpose(
        [np.divide([r["flips"], r["random_flips"]], r["prompts"]) for r in rows]
    )
    series = [
        Series("the direction", places, own, "bars"),
        Series("random directions", places, random, "bars", "quiet"),
    ]
    names = [
        f"{r['intervention'].removeprefix('adding ')}\nKL {r['kl_unrelated']:.2g}" for r in rows
    ]
    about = "Flips under each intervention, with its KL on unrelated prompts."
    return Chart(about, "", "share of prompts flipped", series, [], (None, (0, 1.02)), names)
