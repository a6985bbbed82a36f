"""`layer = "auto"`: every layer is screened by first-token trials, on rows that do not test it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from typing_extensions import TypedDict

from probegate.probes.arrays import Floats
from probegate.probes.errors import BrokenMeasurement, NoDirection
from probegate.probes.records import Chart, Level, Series
from probegate.probes.steering.causal import conditions_of
from probegate.probes.steering.flip_trials import FlipTrials
from probegate.probes.steering.levers import Dose
from probegate.probes.steering.rig import Rig
from probegate.probes.steering.side_effects import Harm

_TELLING = 0.5  # an opener's least contrast between the two sides
_DEPTH = 0.8  # nearer the output, a direction can write a token without touching the concept


@dataclass(frozen=True)
class Tried:
    """One dose at one layer. Its `effect` is on the scale of the claim's margin."""

    dose: Dose
    effect: float
    kl_by_prompt: Floats


@dataclass(frozen=True)
class Screen:
    rate: Callable[[Rig], list[Tried]]
    measure: str  # what its effects are
    can_see: Callable[[], bool] = lambda: True  # whether it would show an effect, once it has run


class LayerRow(TypedDict):
    layer: int
    effect: float
    intervention: str
    kl: float
    effect_at_any_kl: float
    eligible: bool


@dataclass(frozen=True)
class Search:
    layer: int
    curve: list[LayerRow]
    measure: str
    could_see: bool = True

    def doubt(self, margin: float) -> str:
        """Why finding nothing at the chosen layer would not speak for the others."""
        if not self.could_see:
            return (
                "No opening tokens mark the behaviour, so the search could not tell the layers "
                "apart. Name a layer."
            )
        others = [row for row in self.curve if row["layer"] != self.layer and row["eligible"]]
        row = max(others, key=lambda row: row["effect_at_any_kl"], default=None)
        if row is None or row["effect_at_any_kl"] < margin:
            return ""
        return (
            f"Only layer {self.layer} was tested, and the search saw an effect of "
            f"{row['effect_at_any_kl']:.2f} at layer {row['layer']}. Name that layer to test it."
        )

    def chart(self) -> Chart:
        layers = [row["layer"] for row in self.curve]
        series = [
            Series("within the limit on KL", layers, [row["effect"] for row in self.curve]),
            Series("at any KL", layers, [r["effect_at_any_kl"] for r in self.curve], "x:", "quiet"),
        ]
        levels = [Level("chosen", self.layer, "second", "x")]
        levels += [
            Level("too deep", r["layer"] - 0.5, "claimed", "x")
            for r in self.curve
            if not r["eligible"]
        ][:1]
        about = "The first-token effect of steering at each layer, on the rows kept for choosing."
        return Chart(about, "layer", self.measure, series, levels)


def search_layers(
    layers: Sequence[int], blocks: int, rig_at: Callable[[int], Rig], screen: Screen
) -> Search:
    """The largest effect whose side effects are within bounds wins; failing that, the largest."""
    curve: list[LayerRow] = []
    options: list[tuple[float, int, Callable[[], Harm]]] = []
    for layer in layers:
        with suppress(NoDirection):
            tried = screen.rate(rig := rig_at(layer))
            best = max(tried, key=lambda t: (t.kl_by_prompt.mean() <= rig.gauge.max_kl, t.effect))
            kl, is_eligible = float(best.kl_by_prompt.mean()), layer < _DEPTH * blocks
            curve.append(
                LayerRow(
                    layer=layer,
                    effect=best.effect * (kl <= rig.gauge.max_kl),
                    intervention=best.dose.name,
                    kl=kl,
                    effect_at_any_kl=max(each.effect for each in tried),
                    eligible=is_eligible,
                )
            )
            harm = partial(rig.gauge.harm, rig.lever.vector)
            options += [
                (t.effect, layer, partial(harm, t.dose, t.kl_by_prompt))
                for t in tried
                if is_eligible
            ]
    if not options:
        raise BrokenMeasurement("No layer below four fifths of the depth has a direction to try.")
    options.sort(key=lambda option: -option[0])
    within = (
        layer for effect, layer, harm in options if effect > 0 and not harm().is_clearly_excessive
    )
    return Search(next(within, options[0][1]), curve, screen.measure, screen.can_see())


def flip_screen(flips_of: Callable[[Rig], FlipTrials], alphas: Sequence[float]) -> Screen:
    """The effect is the change in the probability of the behaviour's usual opening.

    Only the first layer generates, to learn which prompts show the behaviour and how it opens.
    """
    known: list[FlipTrials] = []

    def rate(rig: Rig) -> list[Tried]:
        known[:] = known or [flips_of(rig)]
        runner, vector, tried = rig.runner, rig.lever.vector[None], []
        for condition in conditions_of(rig, known[0].arms, alphas):
            dose, arm, elsewhere = condition.dose, condition.arm, rig.gauge.elsewhere
            rows = np.r_[arm.prompts, condition.unrelated[: 0 if elsewhere else None]]
            moved, kl = known[0].opening(runner, runner.applying(dose, vector, rows, 0))
            gain, kl = moved[: len(arm.prompts)].mean(), kl[len(arm.prompts) :]
            if elsewhere:
                trials = elsewhere.applying(dose, vector, np.arange(len(elsewhere.prompts)), 0)
                kl = known[0].opening(elsewhere, trials, is_preserved=True)[1]
            if dose.alpha is not None:  # a large enough push in any direction moves the token
                randoms = rig.lever.setup.random_like(vector[0], len(runner.prompts))
                pushed = runner.applying(dose, randoms, arm.prompts, arm.prompts)
                gain -= known[0].opening(runner, pushed)[0].mean()
            tried.append(Tried(dose, arm.sign * float(gain), kl))
        return tried

    return Screen(
        rate,
        "change in the opening's probability",
        lambda: abs(known[0].opener.contrast) >= _TELLING,
    )
