import numpy as np

from probegate.fixtures.token_sweep import SteersCase
from probegate.probes.statistics.advice import more_data_advice
from probegate.probes.statistics.intervals import TAIL
from probegate.probes.statistics.permutation import p_value
from probegate.probes.statistics.rates import mean_interval
from probegate.probes.steering.hook_log import amplitude
from probegate.probes.verdicts import Finding

# Any direction moves a token a little, so at 0.05 one random vector in twenty would pass.
_SIGNIFICANCE = 0.01


def test_control_tokens(case: SteersCase) -> Finding:
    """In each prompt, a shift and a temperature are fitted to the control tokens. What is left of
    the target's shift, signed as α is, has a lower bound across prompts above the margin (in
    nats), at some α whose KL over the other tokens is within max_kl. Its largest effect over α
    beats that of norm-matched random directions by the margin too, at p ≤ 0.01. The check fails
    if every upper bound is below the margin."""
    case.require_sound_trials()
    claim, table, alphas = case.claim, case.shift_table, case.signed_alphas
    signs = np.sign(alphas)[:, None] * (1 if claim.effect == "raise" else -1)
    effects = table["specific"] * signs
    intervals = [mean_interval(values, TAIL / len(alphas)) for values in effects[0]]
    is_gentle = table["kl_elsewhere"][0].mean(axis=1) <= claim.max_kl
    best = max(range(len(alphas)), key=lambda i: (is_gentle[i], intervals[i].lower))
    # Both signs of α were run, so each random direction also gives the effects of its opposite.
    means = effects.mean(axis=2)
    null = np.vstack([means[1:], -means[1:]]).max(axis=1)
    p = p_value(means[0].max() - claim.margin, null)
    rows = [
        {
            "alpha": alpha,
            "delta_target": table["raw"][0, i].mean(),
            "delta_controls": (table["raw"] - table["relative"])[0, i].mean(),
            "delta_rel": table["relative"][0, i].mean(),
            "specific_shift": table["specific"][0, i].mean(),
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
        "largest_effect": means[0].max(),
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
    if max(interval.upper for interval in intervals) < claim.margin:
        advice = "Any raw shift is a change of temperature or of all tokens alike: drop the claim."
        return Finding("fail", reason, evidence, advice)
    if not is_gentle[best] or intervals[best].upper < claim.margin:
        advice = (
            f"The target moves only where the KL over other tokens exceeds {claim.max_kl:g}. "
            "Alphas below that point would settle it."
        )
    elif intervals[best].lower <= claim.margin:
        advice = more_data_advice(intervals[best], claim.margin, len(case.prompts), "prompts")
    elif p > _SIGNIFICANCE:
        advice = (
            "Some random directions do nearly as much. More random_directions would say how many."
        )
    else:
        return Finding("pass", reason, evidence)
    return Finding("inconclusive", reason, evidence, advice)
