"""Which pictures a report holds. Matplotlib is imported only for one that has to be drawn."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, cast

import numpy as np

from probegate.probes.records import Chart, Curve, Series, Tone
from probegate.probes.verdicts import Report

Drawing = Callable[[str], tuple[bytes, bytes]]  # from a chart's JSON to its PNG and PDF
_MARKS = ["o-", "s--", "^:", "D-.", "v-", "P--", "x:"]
_TONES: list[Tone] = ["main", "second", "quiet", "claimed"]


@dataclass(frozen=True)
class Picture:
    description: str
    png: bytes
    pdf: bytes


def draw_all(
    report: Report, charts: list[dict[str, Any]], drawing: Drawing
) -> tuple[list[dict[str, list[Picture]]], dict[tuple[str, str], Picture]]:
    """Each claim's pictures by check, from JSON values; and its variants' curves together."""

    @cache  # claims often share a chart
    def draw(text: str) -> Picture:
        return Picture(json.loads(text)["description"], *drawing(text))

    by_claim = [
        {k: [draw(json.dumps(each)) for each in v] for k, v in own.items()} for own in charts
    ]
    curves: dict[tuple[str, str], list[Series]] = {}
    for claim in (claim for claim in report.claims if claim.variant):
        for found in (cast(Curve, check.evidence) for check in claim.checks):
            if Curve.__required_keys__ <= found.keys():
                drawn, label = (
                    curves.setdefault((claim.study, claim.id), []),
                    f"{claim.variant}{' (red)' * (not claim.green)}",
                )
                style, tone = _MARKS[len(drawn) % len(_MARKS)], _TONES[len(drawn) % len(_TONES)]
                bounds = np.transpose([found["lower"], found["upper"]]).tolist()
                drawn.append(Series(label, found["layers"], found["auroc"], style, tone, bounds))
    about = "The probe's held-out score at each layer, under each variant."
    overlays = {key: Chart(about, "layer", "held-out score", each) for key, each in curves.items()}
    return by_claim, {
        key: draw(json.dumps(asdict(chart)))
        for key, chart in overlays.items()
        if len(chart.series) > 1
    }


def draw_anew(text: str) -> tuple[bytes, bytes]:
    from probegate.reports.figures import drawn

    return drawn(text)
