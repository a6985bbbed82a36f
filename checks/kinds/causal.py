"""`causal`: adding or ablating the direction changes the behaviour."""

from typing import Literal

import numpy as np
from pydantic import Field, StrictInt

from probegate.checks.chosen_layer import at_its_layer
from probegate.checks.common import STEERING_CHECKS
from probegate.checks.fitted_direction import if_it_reads_the_label
from probegate.fixtures.scope import fixture
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.records import Chart, Samples, Series, Significance
from probegate.probes.statistics.advice import against_random_advice, more_data_advice
from probegate.probes.statistics.intervals import Interval
from probegate.probes.statistics.permutation import SIGNIFICANCE
from probegate.probes.statistics.rates import paired_rate_interval
from probegate.probes.steering.causal import CausalTrials, Tested
from probegate.probes.steering.erasure import Erasure, erasure_by
from probegate.probes.steering.flip_trials import FlipTrials
from probegate.probes.steering.flips import FlipCounts, instruction_flips
from probegate.probes.steering.hook_log import Amplitude, amplitude
from probegate.probes.steering.rig import Rig
from probegate.probes.steering.search import Search
from probegate.probes.steering.side_effects import HarmEvidence
from probegate.probes.study import sentences
from probegate.probes.study.claims import Alphas, Check, FlipClaim
from probegate.probes.study.schema import Study
from probegate.probes.verdicts import Finding

ALPHAS = (0.4, 1.0)
# At 0.05, wrong refutations reach their limit. Below this, 32 prompts could never refute.
_REFUTING_TAIL = 0.035
_SIDES = {"push_up": "to start it", "push_down": "to stop it"}


class Causal(FlipClaim):
    kind: Literal["causal"]
    max_kl: float = Field(default=0.1, gt=0)
    alphas: Alphas = ALPHAS
    when: Literal["prefill", "every_step"] = "every_step"
    random_directions: StrictInt = Field(default=19, ge=19, le=10_000)

    @property
    def kl_limit(self) -> float:
        return self.max_kl

    def checks(self, study: Study) -> list[Check]:
        return [*STEERING_CHECKS, test_behaviour_flips]

    def sentence(self, study: Study, probe: str) -> str:
        how = sentences.steering(study, self) + ", subtracted or ablated" * (not self.only_removes)
        where = repr(self.preserves) if self.preserves else "unrelated prompts"
        return (
            f"{how}, flips the behaviour {study.labels.behaviour!r} in over {100 * self.margin:g}% "
            f"more prompts than random directions do, with a KL of at most {self.max_kl:g} on "
            f"{where}{sentences.steering_terms(self)}"
        )


@fixture
def trials(claim: Causal, rig: Rig, flips: FlipTrials) -> CausalTrials:
    """Addition and removal, each beside random directions."""
    return CausalTrials(rig, flips, claim.random_directions)


class ConditionRow(FlipCounts, Amplitude, HarmEvidence):
    intervention: str
    arm: str
    alpha: float | None
    random_flips: int
    only_direction_flips: int
    only_random_flips: int
    gain_interval: list[float]
    kl_unrelated: float


class FlipsEvidence(Samples):
    margin: float
    conditions: list[ConditionRow]
    erasure: Erasure | None
    prompt_baseline: dict[str, FlipCounts] | None


def test_behaviour_flips(
    claim: Causal, trials: CausalTrials, search: Search | None, setup: ProbeSetup
) -> Finding:
    """Adding the direction, subtracting it or ablating it flips the behaviour in more prompts than
    random directions do: a paired lower bound above the margin, allowing for the number of
    conditions, with upper bounds on the side effects within their limits, and p ≤ 0.05 against the
    best condition of each random direction. Garbled text, or an answer cut short, is no flip, and a
    mean difference must work without its sampling noise too. The check fails if every upper bound
    is below the margin, even with garbled text within max_kl counted as flips. Either way, a fitted
    direction must read the label on held-out rows."""
    return at_its_layer(_judge(claim, trials, setup), trials.rig, search, claim.margin)


def _judge(claim: Causal, trials: CausalTrials, setup: ProbeSetup) -> Finding:
    tested, rig, flips = trials.tested, trials.rig, trials.flips
    gains = [_gain(result, SIGNIFICANCE / len(tested)) for result in tested]
    is_gentle = [result.harm.is_gentle for result in tested]
    is_quiet = [result.harm.kl.estimate <= claim.max_kl for result in tested]
    best = max(range(len(tested)), key=lambda i: (is_gentle[i], is_quiet[i], gains[i].lower))
    rows = [_row(result, gain) for result, gain in zip(tested, gains, strict=True)]
    row, chart = rows[best], _figure(rows)
    condition, harm = tested[best].condition, tested[best].harm
    told = flips.under_instruction(rig.instructed())
    others = FlipsEvidence(
        margin=claim.margin,
        conditions=rows,
        erasure=erasure_by(rig.lever, setup),
        prompt_baseline=told,
        samples=flips.samples(rig, condition.dose, condition.arm, tested[best].outcomes),
    )
    evidence = {**row, **others}
    counts = (
        f"{row['intervention'].capitalize()} flips {row['flips']} of {row['prompts']} prompts, "
        f"and random directions {row['random_flips']}"
    )
    reason = f"{counts}: a gain of {gains[best]}, with KL {harm.kl} elsewhere."
    reason += f" The loss on {claim.preserves!r} rises by {harm.loss}." * bool(harm.loss)
    reason += instruction_flips(told)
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
        return if_it_reads_the_label(rig.lever, failure)
    if is_gentle[best] and gains[best].lower > claim.margin:
        rivals = trials.random_rivals(float(tested[best].outcomes.flipped.mean()), claim.max_kl)
        p = (1 + rivals) / (1 + claim.random_directions)
        evidence |= Significance(p_value=p)
        reason += (
            f" {rivals} of {claim.random_directions} random directions match it (p = {p:.2g})."
        )
        clear = trials.without_chance(condition)
        if p > SIGNIFICANCE:
            advice = against_random_advice(p)
        elif clear is not None and clear.flipped.mean() <= claim.margin:
            reason += f" But less its sampling noise, the direction flips {clear.flipped.sum()}."
            advice = "The lever may be in the direction by chance. More examples would settle it."
        else:
            return if_it_reads_the_label(rig.lever, Finding("pass", reason, evidence, chart=chart))
    elif max(gain.lower for gain in gains) > claim.margin or not any(is_gentle):
        index = max(
            range(len(rows)),
            key=lambda i: (gains[i].lower > claim.margin, -rows[i]["kl_unrelated"]),
        )
        dose, why = tested[index].condition.dose, tested[index].harm
        advice = (
            f"{dose.name.capitalize()} flips {rows[index]['flips']} prompts, but {why.advice(dose)}"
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
        if could_gain and result.harm.kl.estimate <= claim.max_kl:
            counts.append(int(result.outcomes.garbled.sum()))
    return max(counts)


def _row(result: Tested, gain: Interval) -> ConditionRow:
    dose, mine, theirs = result.condition.dose, result.outcomes.flipped, result.control.flipped
    return {
        "intervention": dose.name,
        "arm": result.condition.arm.name,
        "alpha": dose.alpha,
        **result.outcomes.summary(),
        "random_flips": int(theirs.sum()),
        "only_direction_flips": int((mine & ~theirs).sum()),
        "only_random_flips": int((theirs & ~mine).sum()),
        "gain_interval": gain.bounds,
        "kl_unrelated": result.harm.kl.estimate,
        **result.harm.evidence(),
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
        f"{r['intervention'].removeprefix('adding ')}\n{_SIDES[r['arm']]}\n"
        f"KL {r['kl_unrelated']:.2g}"
        for r in rows
    ]
    about = (
        "Flips that start or stop the behaviour, with each intervention's KL on unrelated prompts."
    )
    return Chart(about, "", "share of prompts flipped", series, [], (None, (0, 1.02)), names)
