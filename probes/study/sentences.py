"""The parts of the sentences that say what a claim's checks really test."""

from collections.abc import Iterable

from probegate.probes.study.claims import ProbeClaim, SteeringClaim
from probegate.probes.study.schema import Study
from probegate.probes.study.sites import EachOf, InColumn, Marker, MeanOver, Position

_DIRECTIONS = {"probe": "probe's", "mean_difference": "mean-difference", "top_k": "top-K"}
_SPANS: dict[object, str] = {
    "user": "the user's turn",
    "answer": "the answer (the model's own, where none is supplied)",
    "reasoning": "the reasoning (the model's own, where no answer is supplied)",
}
_POOLS = {
    "mean": "their mean score",
    "max": "their highest score",
    "attention": "learned attention",
}


def reading(study: Study, claim: ProbeClaim, probe: str, names_layers: bool = True) -> str:
    named = claim.named_layers() if names_layers else []
    layers = f"layer {listed(map(str, named), 'or')}" if named else "the best layer"
    floor = f"an AUROC above {claim.min_auroc:g}"
    if "min_concordance" in claim.model_fields_set or study.labels.scale == "ordered":
        floor = f"a concordance above {claim.min_concordance:g}"
    site = "in the stored activations" if study.model is None else _site(claim.position)
    if claim.position == "last" and any(s.answer or (s.pair and s.text) for s in study.data):
        site = site.replace("prompt token", "token of the supplied answer")
    site += f", pooled by {_POOLS[claim.pool]}" * isinstance(claim.position, EachOf)
    layers = f"the {claim.component} output of " * (claim.component != "residual") + layers
    return f"{probe} reads {_label(study)} from {layers}, {site}, with {floor} on held-out rows"


def steering(study: Study, claim: SteeringClaim) -> str:
    what = direction(claim, f" of {_label(study)}")
    return f"at layer {claim.layer}, {_site(claim.position)}, {what}, {adding(claim)}"


def _label(study: Study) -> str:
    if study.labels_by_behaviour:
        return f"the behaviour {study.labels.behaviour!r}"
    columns = {source.label for source in study.data if isinstance(source.label, str)}
    name = f"the label {listed(map(repr, sorted(columns)))}" if columns else "each file's label"
    if all(source.pair for source in study.data):
        return "which side of its pair a row is"
    if len(positives := [repr(value) for value in study.labels.positives]) > 1:
        return f"{name} ({listed(positives, 'or')}, against the rest)"
    return name + "".join(f" ({value} or not)" for value in positives)


def _site(position: Position) -> str:
    if isinstance(position, Marker):
        return f"at offset {position.offset} from {position.marker!r}"
    if isinstance(position, MeanOver):
        return f"averaged over {_SPANS.get(position.mean) or f'tokens {list(position.mean)}'}"
    if isinstance(position, EachOf):
        return f"at each token of {_SPANS[position.each]}"
    if isinstance(position, InColumn):
        return f"at the text that column {position.column!r} names"
    names = {
        "last": "at the last prompt token",
        "end_of_user": "at the end of the user's turn",
        "end_of_system": "at the end of the system prompt",
        "divergence": "at the first token where a pair differs",
    }
    return names[position] if isinstance(position, str) else f"at token {position}"


def direction(claim: SteeringClaim, owner: str = "") -> str:
    if claim.direction in _DIRECTIONS:
        return f"the {_DIRECTIONS[claim.direction]} direction{owner}"
    return f"the direction in {claim.direction}"


def adding(claim: SteeringClaim) -> str:
    when = "once" if claim.when == "prefill" else "at every step"
    unit = "" if claim.absolute_alphas else " residual norms"
    return f"added {when} at α up to {max(claim.alphas):g}{unit}"


def listed(items: Iterable[str], word: str = "and") -> str:
    *others, last = items
    return f"{', '.join(others)} {word} {last}" if others else last
