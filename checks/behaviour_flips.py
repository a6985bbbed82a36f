from typing import Any

import numpy as np

from probegate.checks.absence import no_effect
from probegate.fixtures.causal_trials import CausalCase, Tested
from probegate.probes.errors import TooLittleData
from probegate.probes.statistics.advice import against_random_advice, more_data_advice
from probegate.probes.statistics.intervals import Interval
from probegate.probes.statistics.permutation import SIGNIFICANCE
from probegate.probes.statistics.rates import paired_rate_interval
from probegate.probes.steering.hook_log import amplitude
from probegate.probes.verdicts import Finding


def test_behaviour_flips(case: CausalCase) -> Finding:
    """Adding the direction, subtracting it or ablating it flips the behaviour in more prompts than
    random directions do: a paired lower bound above the margin, allowing for the number of
    conditions, with KL on unrelated prompts within max_kl, and p ≤ 0.05 against the best
    condition of each random direction. Garbled text, or an answer cut short, is no flip, and a mean
    difference must work without its sampling noise too. The check
    fails if every upper bound is below the margin, even with garbled text within max_kl counted
    as flips, and a fitted direction does read the label on held-out rows."""
    case.require_sound_trials()
    claim, tested = case.claim, case.tested
    gains = [_gain(result, SIGNIFICANCE / len(tested)) for result in tested]
    is_gentle = [result.kl <= claim.max_kl for result in tested]
    best = max(range(len(tested)), key=lambda i: (is_gentle[i], gains[i].lower))
    rows = [_row(result, gain) for result, gain in zip(tested, gains, strict=True)]
    evidence = rows[best] | {"margin": claim.margin, "conditions": rows, "erasure": _erasure(case)}
    row = rows[best]
    counts = (
        f"{row['intervention'].capitalize()} flips {row['flips']} of {row['prompts']} prompts, "
        f"and random directions {row['random_flips']}"
    )
    reason = f"{counts}: a gain of {gains[best]}, with KL {tested[best].kl:.2g} elsewhere."
    # Failing needs every condition to fall short, so no allowance is due for their number.
    ceiling = max(_gain(result, SIGNIFICANCE).upper for result in tested)
    if ceiling < claim.margin:
        reason = f"{counts}. No condition gains more than {ceiling:.3f}, at 95% confidence."
        if garbled := _hiding_flips(case):
            reason += f" But it garbles {garbled} answers, which could hide a flip."
            advice = "Read the conditions' outputs; smaller alphas may keep the text natural."
            return Finding("inconclusive", reason, evidence, advice)
        return no_effect(case, reason, evidence, "The direction is no lever here: drop the claim.")
    if is_gentle[best] and gains[best].lower > claim.margin:
        rivals = case.random_rivals(float(tested[best].outcomes.flipped.mean()))
        evidence["p_value"] = p = (1 + rivals) / (1 + claim.random_directions)
        reason += (
            f" {rivals} of {claim.random_directions} random directions match it (p = {p:.2g})."
        )
        clear = case.without_chance(tested[best].condition)
        case.require_sound_trials()
        if p > SIGNIFICANCE:
            advice = against_random_advice(p)
        elif clear is not None and clear.flipped.mean() <= claim.margin:
            reason += f" But less its sampling noise, the direction flips {clear.flipped.sum()}."
            advice = "The lever may be in the direction by chance. More examples would settle it."
        else:
            return Finding("pass", reason, evidence)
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
    return Finding("inconclusive", reason, evidence, advice)


def _gain(result: Tested, tail: float) -> Interval:
    return paired_rate_interval(result.outcomes.flipped, result.control.flipped, tail)


def _hiding_flips(case: CausalCase) -> int:
    """The most garbled answers in a gentle condition that would gain the margin if they flipped."""
    counts = [0]
    for result in case.tested:
        mine, theirs = (each.flipped | each.garbled for each in (result.outcomes, result.control))
        could_gain = paired_rate_interval(mine, theirs, SIGNIFICANCE).estimate >= case.claim.margin
        if could_gain and result.kl <= case.claim.max_kl:
            counts.append(int(result.outcomes.garbled.sum()))
    return max(counts)


def _row(result: Tested, gain: Interval) -> dict[str, Any]:
    alpha, mine, theirs = result.condition.alpha, result.outcomes.flipped, result.control.flipped
    return (
        {"intervention": "ablation" if alpha is None else f"adding α = {alpha:+g}", "alpha": alpha}
        | result.outcomes.summary()
        | {
            "random_flips": int(theirs.sum()),
            "only_direction_flips": int((mine & ~theirs).sum()),
            "only_random_flips": int((theirs & ~mine).sum()),
            "gain_interval": gain.bounds,
            "kl_unrelated": result.kl,
        }
        | amplitude(result.outcomes.record)
    )


def _erasure(case: CausalCase) -> dict[str, float] | None:
    try:
        return case.erasure
    except TooLittleData:  # it is evidence only, and gates nothing
        return None
