"""A claim's probe or direction, described for use outside the study."""

from collections import Counter
from typing import Any

from probegate.fixtures.scope import Scope
from probegate.fixtures.study import language_model
from probegate.probes.data.activations import View
from probegate.probes.data.targets import Targets
from probegate.probes.fitting.deployment import fit_for_use
from probegate.probes.fitting.given import SITE_KEYS
from probegate.probes.fitting.probes import LinearProbe
from probegate.probes.fitting.sweep import ProbeSetup, Selection
from probegate.probes.steering.rig import Rig
from probegate.probes.study.claims import ProbeClaim, SteeringClaim
from probegate.probes.study.schema import Study
from probegate.probes.study.template import Template


def export_probe(
    claim: ProbeClaim,
    study: Study,
    targets: Targets,
    setup: ProbeSetup,
    views: list[View],
    selection: Selection,
    scope: Scope,
) -> dict[str, Any] | None:
    """`tensors` and `description` as plain values, for a fitted linear probe of two classes."""
    choices = Counter(zip(selection.views, selection.settings, strict=True))
    view, setting = max(choices, key=choices.__getitem__)
    probe, classes = setup.with_C(setting).probe, targets.classes
    if len(classes) != 2 or claim.has_given_probe or not isinstance(probe, LinearProbe):
        return None
    fitted, facts = fit_for_use(views[view], setup.sample, probe, study.seed)
    positive = classes[1] if targets.positive_is_known else None
    description = {
        "format": 1,
        "layer": views[view].site.layer,
        **claim.model_dump(mode="json", include=set(SITE_KEYS)),
        "max_new_tokens": study.labels.max_new_tokens,
        "classes": list(classes),
        "proceed_on": "comply" if "comply" in classes else positive,
        **facts,
    }
    tensors = {"weight": fitted.weight.tolist(), "bias": [fitted.bias]}
    if fitted.query is not None:
        tensors["query"] = fitted.query.tolist()
    return {"tensors": tensors, "description": description | _made_for(study, scope)}


def export_direction(claim: SteeringClaim, study: Study, rig: Rig, scope: Scope) -> dict[str, Any]:
    """The very vectors that were tested, each of length 1."""
    setup, eraser, tensors = rig.lever.setup, rig.lever.removal.eraser, {}
    by_layer = rig.lever.units
    for index, layer in enumerate(setup.layers):
        tensors[f"layer_{layer}"] = by_layer[index].squeeze().tolist()
        if eraser is not None:
            tensors[f"reader_{layer}"] = eraser.readers[index].tolist()
            tensors[f"centre_{layer}"] = [float(eraser.centres[index])]
    description = {
        "direction_format": 1,
        "layer": setup.layers[0] if len(setup.layers) == 1 else list(setup.layers),
        "position": claim.model_dump(mode="json")["position"],
        "classes": list(setup.division.sample.classes),
        "residual_norms": setup.norms,
    }
    found = {"tensors": tensors, "description": description | _made_for(study, scope)}
    return found | {"folder": "directions"}


def _made_for(study: Study, scope: Scope) -> dict[str, Any]:
    if study.model is None:
        return {"model": None}
    model, keys = scope.get(language_model), set(Template.model_fields)
    return {
        "model": {**model.describe(), "checksums": model.store.measure("audit", model.checksums)},
        "template": study.model.model_dump(mode="json", include=keys),
    }
