from collections.abc import Hashable
from dataclasses import replace
from typing import TypedDict

import numpy as np

from probegate.probes.data.activations import ActivationSource
from probegate.probes.data.links import equal_pairs
from probegate.probes.fitting.readers import best_reader
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.models.language_model import LanguageModel
from probegate.probes.models.own_answers import OwnAnswers
from probegate.probes.study.claims import Claim
from probegate.probes.verdicts import Finding


class EmbeddingEvidence(TypedDict):
    auroc: float
    distinct_tokens: int
    rows_that_disagree: int


def test_embedding_floor(
    claim: Claim,
    language_model: LanguageModel,
    own_answers: OwnAnswers,
    activation_source: ActivationSource,
    setup: ProbeSetup,
) -> Finding:
    """Layer 0 knows only the token that was read (and its position, in models that add one).
    So prompts read at the same token have the same layer-0 vector, and where all are, layer 0
    scores exactly 0.5."""
    view = activation_source.view(replace(claim.site_at(0), pool=None), setup.sample.rows)
    is_rotary = language_model.shape.has_rotary_positions
    sites: list[Hashable] = [
        None if p.is_empty else (p.ids[p.start : p.stop], None if is_rotary else p.start)
        for p in own_answers.locate(claim.position)
    ]
    embeddings, pairs = view.activations.layer(0), equal_pairs(sites)
    first, second = embeddings[pairs[:, 0]], embeddings[pairs[:, 1]]
    gaps = np.linalg.norm(first - second, axis=1)
    unequal = int((gaps > 1e-4 * np.linalg.norm(first, axis=1)).sum())
    floor = float(setup.auroc(best_reader("", setup, [view], language_model.store).scores))
    distinct = len(set(sites))
    evidence = EmbeddingEvidence(auroc=floor, distinct_tokens=distinct, rows_that_disagree=unequal)
    if unequal:
        reason = f"{unequal} rows differ at layer 0 from another row read at the same token."
        advice = "The capture read the wrong token in those rows. Trust no figure from this run."
        return Finding("invalid", reason, evidence, advice)
    cause = "the same token in every prompt" if distinct == 1 else f"{distinct} different inputs"
    return Finding("pass", f"Layer 0 sees {cause}, and scores {floor:.3f}.", evidence)
