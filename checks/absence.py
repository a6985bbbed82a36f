"""What `steers` and `causal` need before they may say that a direction has no effect."""

from dataclasses import replace

from probegate.probes.records import Controlled
from probegate.probes.steering.levers import Lever
from probegate.probes.study.sentences import layers_of
from probegate.probes.verdicts import Finding


def no_effect(lever: Lever, failure: Finding) -> Finding:
    """A fitted direction that does not read the label is noise, and refutes nothing."""
    if lever.given is not None:
        return failure
    eraser = lever.removal.eraser
    auroc = lever.setup.auroc_of(eraser.readers if eraser else lever.vector, lever.claim.resamples)
    found, where = auroc.lower > 0.5, layers_of(lever.setup.layers)
    control = Controlled(positive_control={"where": where, "read": auroc.estimate, "found": found})
    note = f" Positive control: on held-out rows the direction has an AUROC of {auroc}."
    failure = replace(
        failure, reason=failure.reason + note, evidence={**failure.evidence, **control}
    )
    advice = (
        "The fitted direction may be noise, so its lack of effect says nothing about the concept. "
        'Add examples, or try direction = "probe" or another layer.'
    )
    return failure if found else replace(failure, verdict="inconclusive", advice=advice)
