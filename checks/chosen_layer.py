"""Adds a steering claim's layer, and the search that chose it, to its deciding finding."""

from dataclasses import replace
from typing import NotRequired, TypedDict

from probegate.probes.records import Chart
from probegate.probes.steering.rig import Rig
from probegate.probes.steering.search import LayerRow, Search
from probegate.probes.verdicts import Finding


class LayerEvidence(TypedDict):
    layer: int | list[int]
    layer_curve: NotRequired[list[LayerRow]]


def at_its_layer(
    found: Finding, rig: Rig, search: Search | None, margin: float, absence: str = "fail"
) -> Finding:
    """`absence` is the verdict that says there is no effect. One layer cannot say so for all."""
    layers = rig.runner.layers
    evidence = LayerEvidence(layer=layers[0] if len(layers) == 1 else list(layers))
    if search is not None:
        evidence["layer_curve"] = search.curve
        charts = [found.chart] if isinstance(found.chart, Chart) else list(found.chart or [])
        reason = f"Other rows chose layer {search.layer}. {found.reason}"
        found = replace(found, reason=reason, chart=[*charts, search.chart()])
        if found.verdict == absence and (doubt := search.doubt(margin)):
            found = replace(found, verdict="inconclusive", advice=doubt)
    return replace(found, evidence={**found.evidence, **evidence})
