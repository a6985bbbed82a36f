from dataclasses import replace

import numpy as np

from probegate.checks.comparisons import Rival, beat_rivals
from probegate.fixtures.readers import Reader
from probegate.fixtures.rival_cases import LocalizedCase
from probegate.probes.verdicts import Finding, Verdict


def test_localization(case: LocalizedCase) -> Finding:
    """The top K coordinates, chosen in-fold, beat 50 random sets of K by the margin, and keep 70%
    (`share`) of a full probe's AUROC above chance, by paired 95% intervals. They also hold more of
    the class difference than the top K do after random rotations, at twice the odds and p ≤ 0.01.
    The check fails if one of the intervals lies on the wrong side."""
    claim = case.claim
    sets = case.capacity([claim.k])["random"][0]
    spread = case.probing.auroc(sets).std(ddof=1) / np.sqrt(len(sets))  # from drawing only 50
    rivals = [
        Rival(Reader("random sets", sets), claim.margin, other_error=float(spread)),
        Rival(case.full_probe, share=claim.share),
    ]
    contest, rotation = beat_rivals(case, case.reader, rivals), case.concentration(claim.k)
    decision, (gap, surplus), (random, full) = contest.decision, contest.leads, contest.scores
    evidence: dict[str, object] = {
        "k": claim.k,
        "top_k_auroc": contest.own_score,
        "random_k_auroc": random,
        "gap": gap.estimate,
        "gap_interval": gap.bounds,
        "margin": claim.margin,
        "full_auroc": full,
        "surplus": surplus.estimate,
        "surplus_interval": surplus.bounds,
    } | rotation.evidence()
    reason = (
        f"The top {claim.k} coordinates score {contest.own_score:.3f}{decision.contrast.name} and "
        f"random ones {random:.3f}: a gap of {gap}, where over {claim.margin:g} is claimed. All "
        f"coordinates score {full:.3f}: a surplus of {surplus} over {claim.share:.0%} of that. "
        f"{rotation}"
    )
    advice = "One by one, no few coordinates stand out enough. Claim that it is decodable instead."
    if not rotation.stands_out and decision.verdict is not Verdict.FAIL:
        decision = replace(decision, verdict=Verdict.INCONCLUSIVE, advice=advice)
    return decision.finding(case, reason, evidence, advice)
