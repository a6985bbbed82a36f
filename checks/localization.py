import numpy as np

from probegate.fixtures.rival_cases import LocalizedCase
from probegate.probes.verdicts import Finding


def test_localization(case: LocalizedCase) -> Finding:
    """The top K coordinates, chosen in-fold, are compared with 50 random sets of K. The paired 95%
    interval of the gap lies above the margin. The check fails if it lies below."""
    k, margin, bootstrap = case.claim.k, case.claim.margin, case.bootstrap
    scores = case.capacity([k])
    random = case.probing.auroc(scores["random"][0])
    gap = case.gain_over(
        bootstrap.draws(scores["random"][0]),
        other_error=float(random.std(ddof=1) / np.sqrt(len(random))),  # from drawing only 50 sets
    )
    evidence = {
        "k": k,
        "top_k_auroc": case.best_draws[0],
        "random_k_auroc": random.mean(),
        "gap": gap.estimate,
        "gap_interval": gap.bounds,
        "margin": margin,
    }
    reason = (
        f"The top {k} coordinates score {case.best_draws[0]:.3f} and random ones "
        f"{random.mean():.3f}: a gap of {gap}, where over {margin:g} is claimed."
    )
    verdict = gap.against(margin)
    advice = "No few coordinates stand out. Claim that the label is decodable instead."
    return Finding(
        verdict,
        reason,
        evidence,
        advice if verdict == "fail" else case.advise_more_data(gap, margin),
    )
