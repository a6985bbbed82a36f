"""Draws the checks' charts. Lines differ in dash and marker, never in colour alone."""

import io
import json
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from probegate.probes.records import Chart, Level, Series
from probegate.probes.verdicts import shortened
from probegate.reports.wording import printable

_COLOURS = {"main": "#1b4f8a", "second": "#b3541e", "quiet": "#666666", "claimed": "black"}
_DASHES: dict[str, Any] = {"main": "-", "second": "-.", "quiet": ":", "claimed": (0, (8, 3))}
_MOST_TICKS = 8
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


def drawn(text: str) -> tuple[bytes, bytes]:
    """A chart's JSON as PNG and as PDF."""
    keys = json.loads(text)
    keys["series"] = [Series(**each) for each in keys["series"]]
    chart = Chart(**keys | {"levels": [Level(**each) for each in keys["levels"]]})
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(5.5, 3.2))
        # A fixed layout, since an automatic one draws everything twice.
        left = 0.27 if chart.y_names else 0.12
        _draw(figure.add_axes((left, 0.16, 0.97 - left, 0.68)), chart)
        if chart.series:
            figure.legend(
                loc="upper center", ncols=3, frameon=False, columnspacing=1, handlelength=2.4
            )
        png, pdf = io.BytesIO(), io.BytesIO()
        figure.savefig(png, format="png", dpi=300, pil_kwargs={"compress_level": 3})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return png.getvalue(), pdf.getvalue()


def _draw(axes: Axes, chart: Chart) -> None:
    axes.set_xscale("log" if chart.log_x else "linear")
    for index, series in enumerate(chart.series):
        x, y = np.array(series.x, float), np.array(series.y, float)
        look: dict[str, Any] = {"color": _COLOURS[series.tone], "label": printable(series.label)}
        if series.style == "steps":
            axes.stairs(y, x, fill=True, alpha=0.55, **look)
        elif series.style == "bars":
            width, hatch = 0.8 / len(chart.series), "/" * 4 * index
            axes.bar(x - 0.4 + width * (index + 0.5), y, width, hatch=hatch, fill=not index, **look)
        else:
            axes.plot(x, y, series.style, linewidth=0.8 if series.tone == "quiet" else 1.3, **look)
        if len(bounds := np.array(series.bounds, float).T) and (chart.y_names or len(x) == 1):
            (axes.hlines if chart.y_names else axes.vlines)(
                y if chart.y_names else x, *bounds, color=look["color"]
            )
        elif len(bounds):
            axes.fill_between(x, *bounds, color=look["color"], alpha=0.15, linewidth=0)
    if chart.grid:
        grid = np.array(chart.grid, float)
        axes.imshow(grid, cmap="cividis", vmin=0, vmax=1, aspect="auto")
        for (row, column), value in np.ndenumerate(grid if len(grid) <= _MOST_TICKS else []):
            text, ink = (
                "none" if np.isnan(value) else f"{value:.2f}",
                "white" if value < 0.5 else "black",
            )
            axes.text(column, row, text, color=ink, ha="center", va="center")
    for level in chart.levels:
        look = {"color": _COLOURS[level.tone], "label": printable(level.label), "linewidth": 1}
        line = axes.axhline if level.axis == "y" else axes.axvline
        line(level.value, linestyle=_DASHES[level.tone], **look)
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label, xlim=chart.limits[0], ylim=chart.limits[1])
    if chart.log_x:
        x = np.array(chart.series[0].x, float)
        ticks = x if len(x) <= _MOST_TICKS else 10.0 ** np.arange(np.ceil(np.log10(x.min())), 1)
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
    elif chart.x_names:
        axes.set_xticks(
            range(len(chart.x_names)), [printable(shortened(name, 20)) for name in chart.x_names]
        )
    elif chart.x_label == "layer":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if names := [printable(shortened(name, 20)) for name in chart.y_names]:
        axes.set_yticks(range(len(names)), names)
        axes.set_ylim(len(names) - 0.5, -0.5)
