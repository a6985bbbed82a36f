"""What a claim's checks really test, in a sentence made from its settings."""

from collections.abc import Iterable

from probegate.probes.study import claims
from probegate.probes.study.schema import Study
from probegate.probes.study.sites import Marker, MeanOver, Position

_PROBES = {
    "logistic": "a logistic probe",
    "l1": "a sparse (L1) logistic probe",
    "mass_mean": "a mass-mean probe",
    "mlp": "a small MLP probe",
}
_DIRECTIONS = {"probe": "probe's", "mean_difference": "mean-difference", "top_k": "top-K"}


def tested_sentence(study: Study, claim: claims.Claim) -> str:
    label = _label(study)
    site = "in the stored activations" if study.model is None else _site(claim.position)
    if isinstance(claim, claims.ProbeClaim):
        sentence = f"{_reading(study, claim, label, site)}{_comparison(claim)}."
    else:
        assert isinstance(claim, claims.Steers | claims.Causal)
        direction = _direction(claim, f" of {label}")
        sentence = f"At layer {claim.layer}, {site}, {_effect(study, claim, direction)}."
    return sentence[0].upper() + sentence[1:]


def _label(study: Study) -> str:
    if study.labels_by_behaviour:
        return f"the behaviour {study.labels.behaviour!r}"
    columns = {source.label for source in study.data if isinstance(source.label, str)}
    name = f"the label {_listed(map(repr, sorted(columns)))}" if columns else "each file's label"
    return name + (f" ({study.labels.positive!r} or not)" if study.labels.positive else "")


def _site(position: Position) -> str:
    if isinstance(position, Marker):
        return f"at offset {position.offset} from {position.marker!r}"
    if isinstance(position, MeanOver):
        span = "the user's turn" if position.mean == "user" else f"tokens {list(position.mean)}"
        return f"averaged over {span}"
    names = {"last": "at the last prompt token", "end_of_user": "at the end of the user's turn"}
    return names[position] if isinstance(position, str) else f"at token {position}"


def _reading(study: Study, claim: claims.ProbeClaim, label: str, site: str) -> str:
    probe = _PROBES.get(claim.probe, f"the probe in {claim.probe}")
    if claim.probe == "top_k":
        probe = f"a probe on {claim.k} chosen coordinates"
    named = [] if isinstance(claim, claims.Saturates) else claim.named_layers()
    layers = f"layer {_listed(map(str, named), 'or')}" if named else "the best layer"
    floor = f"an AUROC above {claim.min_auroc:g}"
    if "min_concordance" in claim.model_fields_set or study.labels.scale == "ordered":
        floor = f"a concordance above {claim.min_concordance:g}"
    return f"{probe} reads {label} from {layers}, {site}, with {floor} on held-out rows"


def _comparison(claim: claims.ProbeClaim) -> str:
    match claim:
        case claims.Saturates():
            depth = f"layer {claim.by_layer}"
            if claim.by_depth is not None:
                depth = f"{claim.by_depth:.0%} of the depth"
            share = f"{100 * claim.share:g}%"
            return f", and by {depth} has {share} of every deeper layer's score above chance"
        case claims.Localized():
            return (
                f", beats random and rotated coordinates (the former by {claim.margin:g}), and "
                f"keeps {100 * claim.share:g}% of a full probe's score above chance"
            )
        case claims.BeyondSurface():
            return (
                f", and beats by {claim.margin:g} every baseline made from the text, sources and "
                "covariates that the study names"
            )
        case claims.Generalizes():
            which = _listed(map(repr, claim.sources)) if claim.sources else "each source"
            return f", also on {which} when it is left out of training"
        case claims.Learned():
            return f", and beats the same probe on untrained twins by {claim.margin:g}"
        case claims.Inert():
            return f", yet {_inertness(claim)}"
    return ""


def _inertness(claim: claims.Inert) -> str:
    directions = _direction(claim)
    if "mean_difference" in claim.also_tried:
        directions += " or the mean difference"
    ways = _adding(claim)
    if "ablation" in claim.also_tried:
        ways += ", added at every step or ablated"
    return f"{directions}, {ways}, flips the behaviour in under {100 * claim.margin:g}% of prompts"


def _direction(claim: claims.SteeringClaim, owner: str = "") -> str:
    if claim.direction in _DIRECTIONS:
        return f"the {_DIRECTIONS[claim.direction]} direction{owner}"
    return f"the direction in {claim.direction}"


def _adding(claim: claims.SteeringClaim) -> str:
    when = "once" if claim.when == "prefill" else "at every step"
    unit = "" if claim.absolute_alphas else " residual norms"
    return f"added {when} at α up to {max(claim.alphas):g}{unit}"


def _effect(study: Study, claim: claims.Steers | claims.Causal, direction: str) -> str:
    if isinstance(claim, claims.Steers):
        return (
            f"{direction}, {_adding(claim)}, {claim.effect}s the log-probability of "
            f"{claim.target!r} by over {claim.margin:g} nats (or does the opposite when "
            "subtracted), beyond any change of temperature and beyond random directions"
        )
    return (
        f"{direction}, {_adding(claim)}, subtracted or ablated, flips the behaviour "
        f"{study.labels.behaviour!r} in over {100 * claim.margin:g}% more prompts than random "
        f"directions do, with a KL of at most {claim.max_kl:g} on unrelated prompts"
    )


def _listed(items: Iterable[str], word: str = "and") -> str:
    *others, last = items
    return f"{', '.join(others)} {word} {last}" if others else last
