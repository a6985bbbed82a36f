from typing import Any

import numpy as np

from probegate.fixtures.case import ProbeCase
from probegate.probes.statistics.metrics import accuracies, auroc, majority_rate
from probegate.probes.study.claims import ProbeClaim
from probegate.probes.verdicts import Finding


def test_layer_sweep(case: ProbeCase[ProbeClaim]) -> Finding:
    """A probe is fitted at every layer and scored on rows that it never saw. With the layer
    chosen without those rows too, its AUROC is above min_auroc. The check fails if the whole
    interval of every layer is below min_auroc."""
    floor = case.floor
    curve = [case.bootstrap.interval(draws) for draws in case.layer_draws]
    overall = case.chosen_interval(case.bootstrap.interval)
    peak = int(np.argmax([interval.estimate for interval in curve]))
    baselines = {name: float(case.probing.auroc(scores)) for name, scores in case.surface.items()}
    evidence = {
        "metric": case.metric,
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
        f"{case.metric} peaks at {curve[peak].estimate:.3f} in layer {case.layers[peak]}, and is "
        f"{overall.estimate:.3f} with the layer chosen on other rows."
    )
    if baselines:
        rival = max(baselines, key=baselines.__getitem__)
        reason += f" Best without the model: {baselines[rival]:.3f} ({rival})."
    if overall.estimate > floor:
        return Finding("pass", reason, evidence)
    if max(interval.upper for interval in curve) < floor:
        advice = f"No layer reaches {floor:g} with this probe, position and data: drop the claim."
        return Finding("fail", reason, evidence, advice)
    return Finding("inconclusive", reason, evidence, case.advise_more_data(overall, floor))


def _accuracy_evidence(case: ProbeCase[ProbeClaim]) -> dict[str, Any]:
    if case.sample.is_continuous:
        return {}
    classes, folds = case.sample.class_of_row, case.probing.scored_folds
    plain, balanced = np.transpose([accuracies(s.scores, classes, folds) for s in case.by_layer])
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
    sweep, probing = case.linear_sweep(), case.probing
    curve = [probing.auroc(probing.select(sweep, [view]).scores) for view in range(len(sweep))]
    linear = case.bootstrap.draws(probing.select(sweep).scores)
    gain = case.gain_over(linear)
    return {"linear_auroc": curve, "gain_over_linear": gain.estimate, "gain_interval": gain.bounds}
