from collections import Counter
from typing import TypedDict

import numpy as np

from probegate.fixtures.labelling import completions
from probegate.fixtures.scope import Scope
from probegate.fixtures.study import encode, language_model, own_answers
from probegate.probes.arrays import Floats, random_stream
from probegate.probes.data.activations import ActivationSource
from probegate.probes.models.reference import allowed_error, relative_error
from probegate.probes.store.store import Store
from probegate.probes.study.schema import Study
from probegate.probes.study.sites import Reading, Site, is_in_reply
from probegate.probes.verdicts import Finding

_RANDOM_ROWS = 4


class CaptureEvidence(TypedDict, total=False):
    constant_layers: list[int]
    width: int
    rows_audited: int
    tokens_read: dict[str, int]
    last_prompt_tokens: list[str]
    relative_error: Floats
    noise: Floats
    tolerance: Floats
    decoding_error: float
    decoding_tolerance: float


def test_capture_audit(
    study: Study, sites: list[Site], activation_source: ActivationSource, store: Store, scope: Scope
) -> Finding:
    """Activations are finite. With a model, they agree at every captured layer with a plain pass
    of one prompt at a time, on sampled rows, within four times the dtype's measured noise. So
    does each token of those rows' completions, where they give the labels or are read."""
    activations = activation_source.read(Reading.of(sites))
    constant = store.measure("audit", activations.constant_layers, [site.layer for site in sites])
    evidence = CaptureEvidence(constant_layers=constant, width=activation_source.width)
    if study.model is None:
        reason = "All values are finite; how they were captured cannot be audited from here."
        return Finding("pass", reason, evidence)

    model, encoded, own = scope.get(language_model), scope.get(encode), scope.get(own_answers)
    prompts, decode = own.locate(sites[0].position), model.renderer.tokenizer.decode
    read = [row for row, prompt in enumerate(prompts) if not prompt.is_empty]
    # The shortest prompt is the likeliest to have been padded, and the longest the hardest.
    by_length = sorted(read, key=lambda i: (len(prompts[i].ids), prompts[i].ids))
    drawn = random_stream(study.seed, "audit").choice(by_length, _RANDOM_ROWS)
    rows = np.array(list(dict.fromkeys([by_length[0], by_length[-1], *drawn])))
    audited = [prompts[row] for row in rows]
    reference = model.store.measure("audit", model.reference, audited, sites[0].component)
    captured = store.measure("audit", activations.of_rows, rows)
    reference = {name: reference[name][: len(captured)] for name in ("plain", "jittered")}
    error = relative_error(captured, reference["plain"])
    for layer, stored in activations.tokens.items():
        for places, values in stored.stream(rows):
            means = values.float().sum(dim=1).numpy() / stored.lengths[rows[places], None]
            error[layer] = max(
                relative_error(means, reference["plain"][layer, places]), error[layer]
            )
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
    generated = []
    if study.labels_by_behaviour:
        asked = encoded(template=study.labels.template)
        generated.append(([asked[row] for row in rows], scope.get(completions)["tokens"][rows]))
    if is_in_reply(sites[0].position) and own.rows:
        few = np.flatnonzero(np.isin(own.rows, [*rows, own.rows[0]]))
        asked = own.questions
        generated.append(([asked[i] for i in few], own.answers["tokens"][few]))
    for asked, answers in generated:
        decoding = model.store.measure("audit", model.decoding_error, asked, answers)
        evidence |= {"decoding_error": decoding.error, "decoding_tolerance": decoding.allowed}
        if not decoding.agrees:
            return Finding("invalid", decoding.decoding_fault, evidence, advice)
    token = next(iter(tokens))
    dropped = model.store.measure("audit", model.dropped_shortcuts)
    reason = f"Read at {token!r}; off a plain pass by {comparison}. {dropped}"
    return Finding("pass", reason.rstrip(), evidence)
