from collections.abc import Callable
from typing import Any

import numpy as np

from probegate.probes.arrays import Floats
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.records import Chart, Level, Series, Significance
from probegate.probes.statistics.permutation import NO_SIGN, SIGNIFICANCE, Relabelling, p_value
from probegate.probes.study.claims import ProbeClaim
from probegate.probes.verdicts import Finding


class PermutationEvidence(Significance, total=False):
    smallest_p: float
    permutations: int
    observed_auroc: float
    null_mean: float
    null_95th_percentile: float
    null_histogram: dict[str, Any]


def test_permutation(
    claim: ProbeClaim, setup: ProbeSetup, permute: Callable[[int], Floats]
) -> Finding:
    """Labels are permuted, whole groups at a time, and every probe is fitted again. The best AUROC
    over all layers and settings beats the best under permutation, at p ≤ 0.05."""
    smallest = Relabelling(setup.sample, setup.split.folds).smallest_p()
    if smallest > SIGNIFICANCE:
        reason = f"There are so few independent groups that p cannot go below {smallest:.2f}."
        advice = "Add examples from new groups: 30 or more of each class are useful."
        return Finding("inconclusive", reason, PermutationEvidence(smallest_p=smallest), advice)
    maxima = permute(claim.permutations)
    observed, null = float(maxima[0]), maxima[1:]
    p = p_value(observed, null)
    counts, edges = np.histogram(null, bins=100, range=(0, 1))
    evidence: PermutationEvidence = {
        "p_value": p,
        "permutations": len(null),
        "observed_auroc": observed,
        "null_mean": null.mean(),
        "null_95th_percentile": float(np.quantile(null, 0.95)),
        "null_histogram": {"from": edges[0], "to": edges[-1], "counts": counts},
    }
    reason = (
        f"p = {p:.3g} in {len(null)} permutations: the best score is {observed:.3f}, and "
        f"{np.quantile(null, 0.95):.3f} is reached by 5% of permuted labellings."
    )
    chart = Chart(
        "The best score with real labels, against its distribution under permutation.",
        "best held-out score over layers",
        "permutations",
        [Series("permuted labels", edges, counts.tolist(), "steps", "quiet")],
        [Level(f"real labels, p = {p:.3g}", observed, "main", "x")],
        limits=((0.3, 1.02), None),
    )
    advice = "Chance could explain this. Add independent examples, or name fewer layers in advance."
    if p > NO_SIGN:
        advice = "Permuted labels do as well, so there is no sign of a signal at these layers."
    return Finding("pass" if p <= SIGNIFICANCE else "inconclusive", reason, evidence, advice, chart)
