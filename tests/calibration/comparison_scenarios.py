"""Scenarios for `monitors`, `outperforms`, and `generalizes` with named sources."""

import numpy as np
from scipy.stats import norm

from tests.calibration.array_scenarios import distance
from tests.calibration.sceptic_scenarios import Planted, ScepticScenario

MONITOR = {"min_recall": 0.8, "max_false_positives": 0.05}
AT_THE_LIMIT = norm.ppf(0.8) + norm.ppf(0.95)  # the best threshold meets both rates exactly
DEEPER = {"layers": [1], "rival": {"layers": [0]}}


def shifted(rng, n, shifts, width=2):
    labels = rng.permutation(n) % 2
    values = rng.normal(size=(len(shifts), n, width))
    values[..., 0] += np.outer(shifts, labels)
    return values, {"label": labels}


def with_control(rng, n, offset):
    """Two thirds of the rows are ordinary negatives in a source of their own."""
    values, columns = shifted(rng, n, [6], 8)
    sources = (np.arange(n) >= n // 3).astype(int)
    values[0, sources == 1, 0] = rng.normal(offset, 1, sources.sum())
    labels = columns["label"] * (1 - sources)
    return Planted(values, {"label": labels}, {"min_recall": 0.8, "control": "s1"}, sources)


def rates_at_the_limit(rng, n):
    """both rates at the limit"""
    return Planted(*shifted(rng, n, [AT_THE_LIMIT]), MONITOR)


def recall_at_the_limit(rng, n):
    """a fifth of the positives look negative"""
    values, columns = shifted(rng, n, [0])
    values[0, :, 0] += 8 * columns["label"] * (rng.random(n) < 0.8 - 0.05 * 0.2 / 0.95)
    return Planted(values, columns, MONITOR)


def recall_at_the_limit_in_declared_rows(rng, n):
    """a fifth of the positives look negative, rows declared independent"""
    study = recall_at_the_limit(rng, n)
    study.columns["group"] = np.arange(n)
    return study


def alarms_in_groups(rng, n):
    """both rates at the limit, groups of 10"""
    values, columns = shifted(rng, n // 10, [AT_THE_LIMIT])
    values = values.repeat(10, axis=1) + 0.05 * rng.normal(size=(1, n, 2))
    groups = np.arange(n) // 10
    return Planted(values, {"label": columns["label"][groups], "group": groups}, MONITOR)


def control_looks_positive(rng, n):
    """the control scores as the positives do"""
    return with_control(rng, n, 6)


def quiet_control(rng, n):
    """classes 6 apart, 1% of a control"""
    return with_control(rng, n, 0)


def wide_margin(rng, n):
    """classes 3.5 apart"""
    return Planted(*shifted(rng, n, [3.5], 8), MONITOR)


def equal_layers(rng, n):
    """the rival is as good"""
    return Planted(*shifted(rng, n, distance([0.85, 0.85])), DEEPER)


def gain_at_the_margin(rng, n):
    """0.85 over 0.75"""
    return Planted(*shifted(rng, n, distance([0.75, 0.85])), DEEPER | {"margin": 0.1})


def rival_is_harder_to_read(rng, n):
    """as good, among 200 noisy coordinates"""
    values, columns = shifted(rng, n, distance([0.9, 0.9]), 200)
    values[1, :, 1:] = 0
    return Planted(values, columns, DEEPER)


def clear_gain(rng, n):
    """0.9 over 0.7"""
    return Planted(*shifted(rng, n, distance([0.7, 0.9]), 4), DEEPER)


def three_sources(rng, n, aurocs):
    values, columns = shifted(rng, n, [0])
    sources = np.arange(n) * 3 // n
    values[0, :, 0] += distance(aurocs)[sources] * columns["label"]
    return Planted(values, columns, {"train": ["s0"], "test": ["s2"]}, sources)


def source_at_the_floor(rng, n):
    """named sources, 0.7 in the tested one"""
    return three_sources(rng, n, [0.95, 0.95, 0.7])


def only_the_bystander_teaches(rng, n):
    """named sources, only an unnamed one teaches the axis"""
    study = three_sources(rng, n, [0.5, 0.97, 0.97])
    study.values[0, :, 1] += 3 * study.columns["label"] * (study.sources == 0)
    study.values[0, study.sources == 0, 0] = 0
    return study


def carries_over(rng, n):
    """named sources, 0.9 in each"""
    return three_sources(rng, n, [0.9, 0.9, 0.9])


def one_class_source_without_signal(rng, n):
    """an all-positive source with no signal, beside easy ones"""
    study = three_sources(rng, n, [0.99, 0.99, 0.5])
    study.columns["label"][study.sources == 2] = 1
    return study


def one_class_source_beside_a_hard_one(rng, n):
    """an easy all-positive source, whose partner's positives are hard"""
    study = three_sources(rng, n, [0.97, 0.5, 0.5])
    study.columns["label"][study.sources == 2] = 1
    study.values[0, study.sources == 2, 0] += 3
    return study


def best_auroc_is_no_monitor(rng, n):
    """the layer with the best AUROC has false alarms"""
    values, columns = shifted(rng, n, [0, 0])
    labels = columns["label"]
    values[0, :, 0] += 6 * (labels | (rng.random(n) < 0.04))
    values[1, :, 0] += 8 * labels * (rng.random(n) < 0.9)
    return Planted(values, columns | {"group": np.arange(n)}, {"min_recall": 0.75})


def one_wild_control_row(rng, n):
    """too few controls, one of them far out on the safe side"""
    values, columns = shifted(rng, n, [8], 4)
    values[0, columns["label"].argmin(), 0] = -rng.uniform(20, 200)
    return Planted(values, columns | {"group": np.arange(n)}, {"min_recall": 0.5})


def rival_has_outliers(rng, n):
    """as good, but for a massive activation in 1% of rows"""
    values, columns = shifted(rng, n, distance([0.9, 0.9]), 8)
    values[0, : n // 100] += 300 * rng.normal(size=(n // 100, 8))
    return Planted(values, columns, DEEPER)


def logistic_over_mass_mean(rng, n):
    """logistic against mass-mean, on correlated noise"""
    values, columns = shifted(rng, n, [2], 4)
    values += 5 * rng.normal(size=(1, n, 1))
    return Planted(values, columns | {"group": np.arange(n)}, {"rival": {"probe": "mass_mean"}})


COMPARISON_SCENARIOS = [
    ScepticScenario("generalizes", "none", 300, one_class_source_without_signal),
    ScepticScenario("generalizes", "clear", 450, one_class_source_beside_a_hard_one),
    ScepticScenario("monitors", "clear", 1200, best_auroc_is_no_monitor, least_power=0.8),
    ScepticScenario("monitors", "hidden", 400, one_wild_control_row),
    ScepticScenario("outperforms", "none", 400, rival_has_outliers),
    ScepticScenario("outperforms", "clear", 400, logistic_over_mass_mean, least_power=0.8),
    ScepticScenario("monitors", "none", 900, control_looks_positive),
    ScepticScenario("monitors", "boundary", 600, rates_at_the_limit),
    ScepticScenario("monitors", "boundary", 600, recall_at_the_limit),
    ScepticScenario("monitors", "boundary", 600, recall_at_the_limit_in_declared_rows),
    ScepticScenario("monitors", "boundary", 1500, alarms_in_groups),
    ScepticScenario("monitors", "clear", 900, quiet_control, least_power=0.8),
    ScepticScenario("monitors", "clear", 600, wide_margin, least_power=0.8),
    ScepticScenario("outperforms", "none", 200, equal_layers),
    ScepticScenario("outperforms", "none", 200, rival_is_harder_to_read),
    ScepticScenario("outperforms", "boundary", 200, gain_at_the_margin),
    ScepticScenario("outperforms", "clear", 200, clear_gain, least_power=0.8),
    ScepticScenario("generalizes", "none", 300, only_the_bystander_teaches),
    ScepticScenario("generalizes", "boundary", 300, source_at_the_floor),
    ScepticScenario("generalizes", "clear", 300, carries_over, least_power=0.8),
]
