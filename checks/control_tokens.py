import numpy as np

from probegate.checks.absence import no_effect
from probegate.fixtures.token_sweep import SteersCase
from probegate.probes.arrays import Arrays, Floats
from probegate.probes.statistics.advice import against_random_advice, more_data_advice
from probegate.probes.statistics.intervals import TAIL, Interval
from probegate.probes.statistics.permutation import p_value
from probegate.probes.statistics.rates import mean_interval
from probegate.probes.steering.hook_log import amplitude
from probegate.probes.verdicts import Finding

# Any direction moves a token a little, so at 0.05 one random vector in twenty would pass.
_SIGNIFICANCE = 0.01
_LIKELY = 0.01
_OPPOSITE = {"raise": "lower", "lower": "raise"}


def test_control_tokens(case: SteersCase) -> Finding:
    """In each prompt, a shift and a temperature are fitted to tokens that rank near the target.
    What is left of the target's shift, signed as α is, has a lower bound across prompts above the
    margin (in nats), also beyond any named controls, at some α whose KL over the other tokens is
    within max_kl. The rest of a longer target is likely, and is not pushed the other way. The
    largest effect over α beats that of norm-matched random directions by the margin too, at
    p ≤ 0.01. The check fails if every upper bound is below the margin, and a fitted direction does
    read the label on held-out rows."""
    case.require_sound_trials()
    claim, table, alphas = case.claim, case.shift_table, case.signed_alphas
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
    rows = [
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
        }
        | amplitude({name: values[0, i] for name, values in table.items()})
        for i, alpha in enumerate(alphas)
    ]
    decode = case.experiment.subject.tokenizer.decode
    evidence = rows[best] | {
        "p_value": p,
        "margin": claim.margin,
        "largest_effect": largest,
        "largest_random_effect": null.max(),
        "target_tokens": [decode(token) for token in case.tokens[0]],
        "prompts": len(case.prompts),
        "sweep": rows,
    }
    row, verb = rows[best], "raises" if signs[best] > 0 else "lowers"
    reason = (
        f"α = {alphas[best]:+g} {verb} {claim.target!r} by {intervals[best]} nats beyond any shift "
        f"and temperature, where over {claim.margin:g} is claimed (Δ = {row['delta_target']:+.2f}, "
        f"Δrel = {row['delta_rel']:+.2f}; p = {p:.2g} against random directions)."
    )
    if max(interval.upper for interval in least("specific")) < claim.margin:
        advice = "Any raw shift is a change of temperature or of all tokens alike: drop the claim."
        if min(interval.upper for interval in intervals) < -claim.margin:
            advice = f"The direction does the opposite: it {_OPPOSITE[claim.effect]}s the target."
        return no_effect(case, reason, evidence, advice)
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
        advice = more_data_advice(intervals[best], claim.margin, len(case.prompts), "prompts")
    else:
        return Finding("pass", reason, evidence)
    return Finding("inconclusive", reason, evidence, advice)


def _rest_of_target(table: Arrays, alpha: int, sign: Floats) -> tuple[float, float]:
    """The mean probability and signed shift of all its tokens but the one that moves most."""
    shifts = sign * table["specific_by_token"][0, alpha].mean(axis=0)
    rest = np.arange(len(shifts)) != shifts.argmax()
    probabilities = np.exp(table["likeliest_by_token"][0, alpha][:, rest].sum(axis=1))
    return float(probabilities.mean()), float(shifts[rest].sum())
