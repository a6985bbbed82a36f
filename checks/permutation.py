import numpy as np

from probegate.fixtures.case import ProbeCase
from probegate.probes.statistics.permutation import NO_SIGN, SIGNIFICANCE, Relabelling, p_value
from probegate.probes.study.claims import ProbeClaim
from probegate.probes.verdicts import Finding


def test_permutation(case: ProbeCase[ProbeClaim]) -> Finding:
    """Labels are permuted, whole groups at a time, and every probe is fitted again. The best AUROC
    over all layers and settings beats the best under permutation, at p ≤ 0.05."""
    smallest = Relabelling(case.sample, case.probing.split.folds).smallest_p()
    if smallest > SIGNIFICANCE:
        reason = f"There are so few independent groups that p cannot go below {smallest:.2f}."
        advice = "Add examples from new groups: 30 or more of each class are useful."
        return Finding("inconclusive", reason, {"smallest_p": smallest}, advice)
    maxima = case.permuted_maxima()
    observed, null = float(maxima[0]), maxima[1:]
    p = p_value(observed, null)
    counts, edges = np.histogram(null, bins=100, range=(0, 1))
    evidence = {
        "p_value": p,
        "permutations": len(null),
        "observed_auroc": observed,
        "null_mean": null.mean(),
        "null_95th_percentile": np.quantile(null, 0.95),
        "null_histogram": {"from": edges[0], "to": edges[-1], "counts": counts},
    }
    reason = (
        f"p = {p:.3g} in {len(null)} permutations: the best score is {observed:.3f}, and "
        f"{np.quantile(null, 0.95):.3f} is reached by 5% of permuted labellings."
    )
    if p <= SIGNIFICANCE:
        return Finding("pass", reason, evidence)
    advice = "Chance could explain this. Add independent examples, or name fewer layers in advance."
    if p > NO_SIGN:
        advice = "Permuted labels do as well, so there is no sign of a signal at these layers."
    return Finding("inconclusive", reason, evidence, advice)
