from collections.abc import Hashable

import numpy as np

from probegate.fixtures.case import ProbeCase
from probegate.probes.data.duplicates import equal_pairs
from probegate.probes.study.claims import ProbeClaim
from probegate.probes.verdicts import Finding


def test_embedding_floor(case: ProbeCase[ProbeClaim]) -> Finding:
    """Layer 0 knows only the token that was read (and its position, in models that add one).
    So prompts read at the same token have the same layer-0 vector, and where all are, layer 0
    scores exactly 0.5."""
    experiment = case.experiment
    is_rotary = experiment.subject.shape.has_rotary_positions
    sites: list[Hashable] = [
        (prompt.ids[prompt.start : prompt.stop], None if is_rotary else prompt.start)
        for prompt in experiment.encoded(case.claim.position)
    ]
    embeddings, pairs = case.activations.layer(0), equal_pairs(sites)
    first, second = embeddings[pairs[:, 0]], embeddings[pairs[:, 1]]
    gaps = np.linalg.norm(first - second, axis=1)
    unequal = int((gaps > 1e-4 * np.linalg.norm(first, axis=1)).sum())
    floor = float(case.probing.auroc(case.probing.select(case.sweep_of([0])).scores))
    distinct = len(set(sites))
    evidence = {"auroc": floor, "distinct_tokens": distinct, "rows_that_disagree": unequal}
    if unequal:
        reason = f"{unequal} rows differ at layer 0 from another row read at the same token."
        advice = "The capture read the wrong token in those rows. Trust no figure from this run."
        return Finding("invalid", reason, evidence, advice)
    cause = "the same token in every prompt" if distinct == 1 else f"{distinct} different inputs"
    return Finding("pass", f"Layer 0 sees {cause}, and scores {floor:.3f}.", evidence)
