from typing import Any

from probegate.fixtures.causal_trials import CausalCase, Tested
from probegate.probes.errors import TooLittleData
from probegate.probes.statistics.advice import more_data_advice
from probegate.probes.statistics.intervals import Interval
from probegate.probes.statistics.permutation import SIGNIFICANCE
from probegate.probes.statistics.rates import paired_rate_interval
from probegate.probes.steering.hook_log import amplitude
from probegate.probes.verdicts import Finding


def test_behaviour_flips(case: CausalCase) -> Finding:
    """Adding the direction, subtracting it or ablating it flips the behaviour in more prompts than
    random directions do: a paired lower bound above the margin, allowing for the number of
    conditions, with KL on unrelated prompts within max_kl, and p ≤ 0.05 against the best
    condition of each random direction. Garbled text is no flip. The check fails if every upper
    bound is below the margin."""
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
    if (ceiling := max(_gain(result, SIGNIFICANCE).upper for result in tested)) < claim.margin:
        reason = f"{counts}. No condition gains more than {ceiling:.3f}, at 95% confidence."
        return Finding("fail", reason, evidence, "The direction is no lever here: drop the claim.")
    if is_gentle[best] and gains[best].lower > claim.margin:
        rivals = case.random_rivals(float(tested[best].outcomes.flipped.mean()))
        evidence["p_value"] = p = (1 + rivals) / (1 + claim.random_directions)
        reason += (
            f" {rivals} of {claim.random_directions} random directions match it (p = {p:.2g})."
        )
        if p <= SIGNIFICANCE:
            return Finding("pass", reason, evidence)
        advice = "More random_directions would say how often one does as much."
    elif max(gain.lower for gain in gains) > claim.margin or not any(is_gentle):
        advice = (
            f"The behaviour flips only where KL exceeds {claim.max_kl:g}, so the effect may be "
            "damage. Smaller alphas would settle it."
        )
    else:
        prompts = len(tested[best].outcomes.flipped)
        advice = more_data_advice(gains[best], claim.margin, prompts, "held-out prompts a side")
    return Finding("inconclusive", reason, evidence, advice)


def _gain(result: Tested, tail: float) -> Interval:
    return paired_rate_interval(result.outcomes.flipped, result.control.flipped, tail)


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
