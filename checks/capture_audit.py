from collections import Counter
from typing import Any

import numpy as np

from probegate.fixtures.case import Case
from probegate.probes.arrays import Floats, random_stream
from probegate.probes.models.reference import allowed_error, relative_error
from probegate.probes.study.claims import Claim
from probegate.probes.verdicts import Finding

_RANDOM_ROWS = 4


def test_capture_audit(case: Case[Claim]) -> Finding:
    """Activations are finite. With a model, they agree at every layer with a plain forward pass
    of one prompt at a time, on sampled rows, within four times the dtype's measured noise. So
    does each token of those rows' completions, where they give the labels."""
    experiment, activations = case.experiment, case.activations
    constant = [layer for layer in case.layers if _is_constant(activations.layer(layer))]
    evidence: dict[str, Any] = {"constant_layers": constant, "width": activations.width}
    if experiment.study.model is None:
        reason = "All values are finite; how they were captured cannot be audited from here."
        return Finding("pass", reason, evidence)

    prompts, decode = experiment.encoded(case.claim.position), experiment.subject.tokenizer.decode
    # The shortest prompt is the likeliest to have been padded, and the longest the hardest.
    by_length = sorted(range(len(prompts)), key=lambda i: (len(prompts[i].ids), prompts[i].ids))
    drawn = random_stream(case.seed, "audit").choice(by_length, _RANDOM_ROWS)
    rows = np.array(list(dict.fromkeys([by_length[0], by_length[-1], *drawn])))
    reference = experiment.subject.reference([prompts[row] for row in rows])
    captured = np.stack([activations.layer(layer, rows) for layer in activations.layers])
    error = relative_error(captured, reference["plain"])
    noise = relative_error(reference["jittered"], reference["plain"])
    tolerance = allowed_error(reference["jittered"], reference["plain"])
    worst = int((error / tolerance).argmax())
    tokens = Counter(decode(prompt.ids[prompt.stop - 1]) for prompt in prompts)
    evidence |= {
        "rows_audited": len(rows),
        "tokens_read": dict(tokens.most_common(5)),
        "last_prompt_tokens": [decode(token) for token in prompts[0].ids[-8:]],
        "relative_error": error,
        "noise": noise,
        "tolerance": tolerance,
    }
    comparison = f"{error[worst]:.1e} at layer {worst}, where {tolerance[worst]:.1e} is allowed"
    advice = 'Trust no figure from this run. Try dtype = "float32"; if it stays, report it.'
    if not (error <= tolerance).all():
        reason = f"The capture differs from a plain forward pass by {comparison}."
        return Finding("invalid", reason, evidence, advice)
    if experiment.study.labels_by_behaviour:
        decoding = experiment.audit_labels(rows)
        evidence |= {"decoding_error": decoding.error, "decoding_tolerance": decoding.allowed}
        if not decoding.agrees:
            return Finding("invalid", decoding.decoding_fault, evidence, advice)
    token = next(iter(tokens))
    return Finding("pass", f"Read at {token!r}; off a plain pass by {comparison}.", evidence)


def _is_constant(values: Floats) -> bool:
    return bool((values == values[0]).all())
