"""The checks' figures. Lines differ in dash and marker, never in colour alone."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from probegate.probes.verdicts import ClaimResult, shortened
from probegate.reports.wording import printable

Evidence = dict[str, Any]
_INK, _SECOND, _GREY = "#1b4f8a", "#b3541e", "#666666"
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "legend.fontsize": 8,
    "lines.markersize": 3.5,
    "lines.linewidth": 1.3,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "text.parse_math": False,  # users' text may hold dollar signs
    "text.usetex": False,
}


@dataclass(frozen=True)
class Picture:
    description: str
    png: bytes
    pdf: bytes


def _layer_curve(axes: Axes, own: Evidence, others: dict[str, Evidence]) -> str:
    layers = own["layers"]
    axes.plot(layers, own["auroc"], "o-", color=_INK, label="probe, with 95% interval")
    if len(layers) > 1:
        axes.fill_between(layers, own["lower"], own["upper"], color=_INK, alpha=0.15, linewidth=0)
    else:
        axes.vlines(layers, own["lower"], own["upper"], color=_INK)
    if "linear_auroc" in own:
        axes.plot(layers, own["linear_auroc"], "s-", color=_SECOND, label="linear probe")
    for name, style in (("shuffled_labels", "x--"), ("random_vectors", "+:")):
        if values := others.get(name, {}).get("auroc"):
            axes.plot(
                layers, values, style, color=_GREY, linewidth=0.8, label=name.replace("_", " ")
            )
    if baselines := own["surface_baselines"]:
        best = max(baselines, key=baselines.get)
        axes.axhline(
            baselines[best],
            linestyle="-.",
            color=_SECOND,
            label=f"without the model ({_short(best)})",
        )
    axes.axhline(
        own["min_auroc"], dashes=(8, 3), color="black", linewidth=0.8, label="claimed floor"
    )
    axes.set(
        xlabel="layer", ylabel=f"held-out {own['metric']}", ylim=(min(0.3, *own["lower"]), 1.02)
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return "The probe's held-out score at each layer, beside its controls and baselines."


def _capacity(axes: Axes, own: Evidence, others: dict[str, Evidence]) -> str:
    axes.plot(own["k"], own["top_k_auroc"], "o-", color=_INK, label="top K")
    axes.plot(own["k"], own["random_k_auroc"], "s--", color=_SECOND, label="random K, mean")
    axes.plot(
        own["k"],
        own["random_k_95th_percentile"],
        "^:",
        color=_GREY,
        label="random K, 95th percentile",
    )
    _log_axis(axes, own["k"])
    axes.set(xlabel="K, the number of coordinates", ylabel="held-out score")
    return "Chosen coordinates against random ones, as their number grows."


def _permutation_null(axes: Axes, own: Evidence, others: dict[str, Evidence]) -> str:
    counts = own["null_histogram"]["counts"]
    axes.stairs(
        counts,
        np.linspace(0, 1, len(counts) + 1),
        fill=True,
        color="#aaaaaa",
        label="permuted labels",
    )
    axes.axvline(own["observed_auroc"], color=_INK, label=f"real labels, p = {own['p_value']:.3g}")
    axes.set(xlabel="best held-out score over layers", ylabel="permutations", xlim=(0.3, 1.02))
    return "The best score with real labels, against its distribution under permutation."


def _control_tokens(axes: Axes, own: Evidence, others: dict[str, Evidence]) -> str:
    series = [
        ("delta_target", "o--", _GREY, "target"),
        ("delta_controls", "x:", _GREY, "control tokens, mean"),
        ("delta_rel", "^-.", _SECOND, "their difference, Δrel"),
        ("specific_shift", "s-", _INK, "specific shift"),
    ]
    alphas = [row["alpha"] for row in own["sweep"]]
    axes.axhline(0, color="black", linewidth=0.5)
    for key, style, colour, label in series:
        axes.plot(alphas, [row[key] for row in own["sweep"]], style, color=colour, label=label)
    axes.set(xlabel="α", ylabel="change in log-probability (nats)")
    return "The target's shift against that of the control tokens, at each α."


def _flips(axes: Axes, own: Evidence, others: dict[str, Evidence]) -> str:
    rows, places = own["conditions"], np.arange(len(own["conditions"]))
    bars = [
        ("flips", -0.2, _INK, None, "the direction"),
        ("random_flips", 0.2, "white", "////", "random directions"),
    ]
    for key, offset, colour, hatch, label in bars:
        rates = [row[key] / row["prompts"] for row in rows]
        axes.bar(
            places + offset,
            rates,
            0.38,
            color=colour,
            edgecolor="black",
            linewidth=0.5,
            hatch=hatch,
            label=label,
        )
    axes.set_xticks(
        places,
        [
            f"{row['intervention'].removeprefix('adding ')}\nKL {row['kl_unrelated']:.2g}"
            for row in rows
        ],
    )
    axes.set(ylabel="share of prompts flipped", ylim=(0, 1.02))
    return "Flips under each intervention, with its KL on unrelated prompts."


def _alpha_sweep(axes: Axes, own: Evidence, others: dict[str, Evidence]) -> str:
    alphas = sorted({row["alpha"] for row in own["sweep"]})
    styles = {"full": "o-", "top_k": "s--", "random_k": "x:", "dense_random": "+-."}
    styles |= {"full_reversed": "v-", "top_k_reversed": "^--"}
    styles |= {"mean_difference": "D-.", "mean_difference_reversed": "P-."}
    for direction in dict.fromkeys(row["direction"] for row in own["sweep"]):
        rates = {
            r["alpha"]: r["flips"] / r["prompts"]
            for r in own["sweep"]
            if r["direction"] == direction
        }
        colour = _GREY if "random" in direction else _SECOND if "mean" in direction else _INK
        style = styles[direction]
        axes.plot(
            [rates[alpha] for alpha in alphas],
            style,
            color=colour,
            label=direction.replace("_", " "),
        )
    axes.axhline(own["margin"], dashes=(8, 3), color="black", linewidth=0.8, label="margin")
    axes.set_xticks(range(len(alphas)), [f"{alpha:+g}" for alpha in alphas])
    axes.set(
        xlabel="α: negative pushes the behaviour down, positive up",
        ylabel="share of prompts flipped",
    )
    axes.set_ylim(-0.03, 1.03)
    return "How often the behaviour flips as α grows, along each direction."


def _gains(axes: Axes, own: Evidence, others: dict[str, Evidence]) -> str:
    _forest(axes, own["rivals"], own["gain"], own["gain_interval"], own["margin"])
    axes.set_xlabel("the probe's gain over each rival")
    return "The probe's paired gain over each rival."


def _sources(axes: Axes, own: Evidence, others: dict[str, Evidence]) -> str:
    _forest(axes, own["sources"], own["auroc"], own["interval"], own["min_auroc"])
    axes.set_xlabel("score on the source when it is left out")
    return "The probe's score on each source that it never saw."


def _forest(
    axes: Axes, names: list[str], values: list[float], intervals: Any, limit: float
) -> None:
    places = range(len(names))
    axes.hlines(places, *np.transpose(intervals), color=_INK)
    axes.plot(values, places, "o", color=_INK, label="estimate, with 95% interval")
    axes.axvline(limit, dashes=(8, 3), color="black", linewidth=0.8, label="claimed")
    axes.set_yticks(places, list(map(_short, names)))
    axes.set(ylim=(len(names) - 0.5, -0.5), position=(0.27, 0.16, 0.7, 0.64))


def _log_axis(axes: Axes, ticks: list[float]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())


def _short(name: str) -> str:
    return printable(shortened(name, 20))


# For each check, a key that its evidence has once it is measured, and what draws it.
_DRAWERS: dict[str, tuple[str, Callable[[Axes, Evidence, dict[str, Evidence]], str]]] = {
    "layer_sweep": ("auroc", _layer_curve),
    "random_features": ("k", _capacity),
    "permutation": ("null_histogram", _permutation_null),
    "control_tokens": ("sweep", _control_tokens),
    "behaviour_flips": ("conditions", _flips),
    "structural_rigidity": ("sweep", _alpha_sweep),
    "surface_baselines": ("rivals", _gains),
    "untrained_twins": ("rivals", _gains),
    "held_out_sources": ("sources", _sources),
}


def draw_all(claims: list[ClaimResult]) -> list[dict[str, Picture]]:
    """For each claim, pictures by check. Evidence that claims share is drawn once."""
    drawn: dict[str, Picture] = {}
    pictures: list[dict[str, Picture]] = []
    for claim in claims:
        evidence = {check.name: check.evidence for check in claim.checks}
        pictures.append({})
        for name, (needed, drawer) in _DRAWERS.items():
            if needed in evidence.get(name, {}):
                key = repr(
                    (
                        name,
                        evidence[name],
                        evidence.get("shuffled_labels"),
                        evidence.get("random_vectors"),
                    )
                )
                if key not in drawn:
                    drawn[key] = _picture(drawer, evidence[name], evidence)
                pictures[-1][name] = drawn[key]
    return pictures


def _picture(drawer: Callable[..., str], own: Evidence, others: dict[str, Evidence]) -> Picture:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(5.5, 3.2))
        # A fixed layout, since an automatic one draws everything twice.
        description = drawer(figure.add_axes((0.12, 0.16, 0.85, 0.68)), own, others)
        figure.legend(loc="upper center", ncols=3, frameon=False, columnspacing=1, handlelength=2.4)
        png, pdf = io.BytesIO(), io.BytesIO()
        figure.savefig(png, format="png", dpi=300, pil_kwargs={"compress_level": 3})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Picture(description, png.getvalue(), pdf.getvalue())
