"""The parts of the sentences that say what a claim's checks really test."""

from collections.abc import Iterable, Sequence

from probegate.probes.study.claims import ProbeClaim, SteeringClaim
from probegate.probes.study.schema import Study
from probegate.probes.study.sites import EachOf, InColumn, Marker, MeanOver, Position

_DIRECTIONS = {"probe": "probe's", "mean_difference": "mean-difference", "top_k": "top-K"}
_DIRECTIONS["leace"] = "LEACE"
_CHOSEN = "the layer that does best in first-token trials on other rows"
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
    other = _CHOSEN if isinstance(claim, SteeringClaim) else "the best layer"
    layers = f"layer {listed(map(str, named), 'or')}" if named else other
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
    where = layers_of(claim.named_layers()) if claim.layer != "auto" else _CHOSEN
    what = direction(claim, f" of {_label(study)}")
    return f"at {where}, {_site(claim.position)}, {what}, {applying(claim)}"


def layers_of(layers: Sequence[int]) -> str:
    return f"layer{'s' * (len(layers) > 1)} {listed(map(str, layers))}"


def steering_terms(claim: SteeringClaim) -> str:
    """What ends the sentence of any steering claim."""
    terms = [f"fitting on {listed(map(repr, claim.train))}"] if claim.train else []
    terms += [f"steering {listed(map(repr, claim.test))}"] if claim.test else []
    if claim.preserves:
        limit = f"at most {claim.max_loss:g} nats a token"
        terms.append(f"letting the loss on {claim.preserves!r} rise by {limit}")
    return f", {listed(terms)}" if terms else ""


def _label(study: Study) -> str:
    if study.labels_by_behaviour:
        return f"the behaviour {study.labels.behaviour!r}"
    columns = {source.label for source in study.data if isinstance(source.label, str)}
    name = f"the label {listed(map(repr, sorted(columns)))}" if columns else "each file's label"
    if all(source.pair for source in study.probed_data):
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
    if (file := claim.direction_file) is not None:
        row = f"row {file.row} of " * (file.row is not None) + f"{file.key} in " * bool(file.key)
        return f"the {'direction' if claim.rank == 1 else 'subspace'} in {row}{file.path}"
    found = f"the {_DIRECTIONS[str(claim.direction)]} direction{owner}"
    return found + f", widened to a subspace of rank {claim.rank}" * (claim.rank > 1)


def applying(claim: SteeringClaim) -> str:
    when = "once" if claim.when == "prefill" else "at every step"
    if claim.only_removes:
        return f"erased {when}" if claim.direction == "leace" else "ablated in every layer"
    unit = "" if claim.absolute_alphas else " residual norms"
    return f"added {when} at α up to {max(claim.alphas):g}{unit}"


def listed(items: Iterable[str], word: str = "and") -> str:
    *others, last = items
    return f"{', '.join(others)} {word} {last}" if others else last
