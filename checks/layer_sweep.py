from dataclasses import replace
from typing import Any

import numpy as np

from probegate.checks.comparisons import Rival, clear_floor
from probegate.fixtures.case import ProbeCase
from probegate.probes.statistics.metrics import accuracies, auroc, majority_rate
from probegate.probes.study.claims import ProbeClaim
from probegate.probes.verdicts import Finding, Verdict


def test_layer_sweep(case: ProbeCase[ProbeClaim]) -> Finding:
    """A probe is fitted at every layer and scored on rows that it never saw. With the layer
    chosen without those rows too, its AUROC is above min_auroc. Otherwise the verdict is that of
    the bootstrap."""
    floor, auroc = case.floor, case.probing.auroc
    curve = [case.overall.score(layer) for layer in case.reader.views]
    overall = case.overall.score(case.reader)
    peak = int(np.argmax([interval.estimate for interval in curve]))
    baselines = {reader.name: float(auroc(reader.scores)) for reader in case.surface}
    metric = "mean one-against-rest AUROC" if len(case.sample.targets) > 1 else case.metric
    evidence = {
        "metric": metric,
        "layers": case.layers,
        "auroc": [interval.estimate for interval in curve],
        "lower": [interval.lower for interval in curve],
        "upper": [interval.upper for interval in curve],
        "peak_layer": case.layers[peak],
        "chosen_layers": [case.layers[view] for view in case.best.views],
        "chosen_C": [case.probe.C[setting] for setting in case.best.settings],
        "selected_auroc": overall.estimate,
        "min_auroc": floor,
        "classes": case.sample.classes,
        "surface_baselines": baselines,
    } | _accuracy_evidence(case)
    if case.probe.kind == "mlp":
        evidence |= _linear_comparison(case)
    reason = (
        f"{metric} peaks at {curve[peak].estimate:.3f} in layer {case.layers[peak]}, and is "
        f"{overall.estimate:.3f} with the layer chosen on other rows."
    )
    if baselines:
        rival = max(baselines, key=baselines.__getitem__)
        reason += f" Best without the model: {baselines[rival]:.3f} ({rival})."
    if overall.estimate > floor:
        return Finding("pass", reason, evidence)
    advice = f"No layer reaches {floor:g} with this probe, position and data: drop the claim."
    decision = clear_floor(case)
    verdict = Verdict.FAIL if decision.verdict is Verdict.FAIL else Verdict.INCONCLUSIVE
    return replace(decision, verdict=verdict).finding(case, reason, evidence, advice)


def _accuracy_evidence(case: ProbeCase[ProbeClaim]) -> dict[str, Any]:
    if case.sample.is_continuous:
        return {}
    classes, folds = case.sample.class_of_row, case.probing.scored_folds
    layers = case.reader.views
    plain, balanced = np.transpose([accuracies(each.scores, classes, folds) for each in layers])
    return {
        "auroc_by_class": [
            auroc(scores[None], targets[None], folds)
            for scores, targets in zip(case.best.scores, case.sample.targets, strict=True)
        ],
        "accuracy": plain,
        "balanced_accuracy": balanced,
        "majority_rate": majority_rate(classes, folds),
        # The write-up's definition, for comparison: the first layer at 95% of peak accuracy.
        "source_saturation_layer": case.layers[int((plain >= 0.95 * plain.max()).argmax())],
    }


def _linear_comparison(case: ProbeCase[ProbeClaim]) -> dict[str, Any]:
    curve = [case.probing.auroc(layer.scores) for layer in case.full_probe.views]
    gain = Rival(case.full_probe).lead_of(case.reader, case.overall)
    return {"linear_auroc": curve, "gain_over_linear": gain.estimate, "gain_interval": gain.bounds}
