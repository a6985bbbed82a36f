from dataclasses import replace
from typing import NotRequired

import numpy as np

from probegate.checks.comparisons import Rival, clear_floor
from probegate.fixtures.probing import full_probe, shaded_rows
from probegate.fixtures.scope import Scope
from probegate.probes.arrays import Floats
from probegate.probes.fitting.probes import LinearProbe
from probegate.probes.fitting.readers import Contrast, Reader
from probegate.probes.fitting.sweep import ProbeSetup, Selection
from probegate.probes.records import Chart, Controlled, Curve, Level, Numbers, Series, Shading
from probegate.probes.statistics.metrics import accuracies, auroc, majority_rate
from probegate.probes.study.sites import Site
from probegate.probes.verdicts import Finding, Verdict, shortened


class LayerSweepEvidence(Curve, Controlled, Shading):
    metric: str
    chosen_layers: list[int]
    chosen_C: list[float]
    selected_auroc: float
    min_auroc: float
    classes: tuple[str, ...]
    surface_baselines: dict[str, float]
    auroc_by_class: NotRequired[Numbers]
    balanced_accuracy: NotRequired[Numbers]
    majority_rate: NotRequired[float]
    source_saturation_layer: NotRequired[int]
    linear_auroc: NotRequired[Numbers]
    gain_over_linear: NotRequired[float]
    gain_interval: NotRequired[list[float]]


def test_layer_sweep(
    sites: list[Site],
    setup: ProbeSetup,
    reader: Reader,
    selection: Selection,
    surface: list[Reader],
    overall: Contrast,
    contrasts: list[Contrast],
    floor: float,
    shuffled_aurocs: Floats,
    gaussian_aurocs: Floats,
    scope: Scope,
) -> Finding:
    """A probe is fitted at every layer and scored on rows that it never saw. With the layer
    chosen without those rows too, its AUROC is above min_auroc. Otherwise the verdict is that of
    the bootstrap."""
    sample, layers = setup.sample, [site.layer for site in sites]
    curve, selected = [overall.score(view) for view in reader.views], overall.score(reader).estimate
    peak = int(np.argmax([interval.estimate for interval in curve]))
    baselines = {rival.name: float(setup.auroc(rival.scores)) for rival in surface}
    metric = "mean one-against-rest AUROC" if len(sample.targets) > 1 else sample.metric
    evidence = LayerSweepEvidence(
        metric=metric,
        layers=layers,
        auroc=[interval.estimate for interval in curve],
        lower=[interval.lower for interval in curve],
        upper=[interval.upper for interval in curve],
        peak_layer=layers[peak],
        chosen_layers=[layers[view] for view in selection.views],
        chosen_C=[setup.probe.C[setting] for setting in selection.settings],
        selected_auroc=selected,
        min_auroc=floor,
        classes=sample.classes,
        surface_baselines=baselines,
    )
    if not sample.is_continuous:
        _add_accuracy(evidence, setup, reader)
    if sites[0].pool:
        evidence["shaded_rows"] = scope.get(shaded_rows)
    if not isinstance(setup.probe, LinearProbe):
        linear = scope.get(full_probe)
        gain = Rival(linear).lead_of(reader, overall)
        evidence["linear_auroc"] = [float(setup.auroc(view.scores)) for view in linear.views]
        evidence["gain_over_linear"], evidence["gain_interval"] = gain.estimate, gain.bounds
    reason = (
        f"{metric} peaks at {curve[peak].estimate:.3f} in layer {layers[peak]}, and is "
        f"{selected:.3f} with the layer chosen on other rows."
    )
    if best := max(baselines, key=baselines.__getitem__, default=None):
        reason += f" Best without the model: {baselines[best]:.3f} ({best})."
    chart = _figure(evidence, shuffled_aurocs.mean(axis=1), gaussian_aurocs, best)
    if selected > floor:
        return Finding("pass", reason, evidence, chart=chart)
    advice = f"No layer reaches {floor:g} with this probe, position and data: drop the claim."
    decision = clear_floor(reader, contrasts, floor)
    verdict = Verdict.FAIL if decision.verdict is Verdict.FAIL else Verdict.INCONCLUSIVE
    return replace(decision, verdict=verdict).finding(sample, reason, evidence, advice, chart)


def _add_accuracy(evidence: LayerSweepEvidence, setup: ProbeSetup, reader: Reader) -> None:
    classes, folds = setup.sample.class_of_row, setup.scored_folds
    plain, balanced = np.transpose([accuracies(v.scores, classes, folds) for v in reader.views])
    outputs = zip(reader.scores[:, None], setup.sample.targets[:, None], strict=True)
    evidence["auroc_by_class"] = [float(auroc(*output, folds)) for output in outputs]
    evidence["accuracy"], evidence["balanced_accuracy"] = plain, balanced
    evidence["majority_rate"] = majority_rate(classes, folds)
    # The write-up's definition, for comparison: the first layer at 95% of peak accuracy.
    evidence["source_saturation_layer"] = evidence["layers"][(plain >= 0.95 * plain.max()).argmax()]


def _figure(found: LayerSweepEvidence, shuffled: Floats, noise: Floats, rival: str | None) -> Chart:
    layers, bounds = found["layers"], np.transpose([found["lower"], found["upper"]]).tolist()
    series = [
        Series("probe, with 95% interval", layers, found["auroc"], bounds=bounds),
        Series("shuffled labels", layers, shuffled, "x--", "quiet"),
        Series("random vectors", layers, noise, "+:", "quiet"),
    ]
    if "linear_auroc" in found:
        series.append(Series("linear probe", layers, found["linear_auroc"], "s-", "second"))
    levels = [Level("claimed floor", found["min_auroc"])]
    if rival is not None:
        label = f"without the model ({shortened(rival, 20)})"
        levels.append(Level(label, found["surface_baselines"][rival], "second"))
    about = "The probe's held-out score at each layer, beside its controls and baselines."
    if "accuracy" in found:
        about += (
            f" Peak accuracy is {max(found['accuracy']):.3g}, where always naming the commonest "
            f"class gets {found['majority_rate']:.3g}."
        )
    limits = None, (min(0.3, *found["lower"]), 1.02)
    return Chart(about, "layer", f"held-out {found['metric']}", series, levels, limits)
