"""What `steers` and `causal` need of a fitted direction before they may give a verdict on it."""

from dataclasses import replace

from probegate.probes.records import Controlled
from probegate.probes.statistics.intervals import TAIL
from probegate.probes.steering.levers import Lever
from probegate.probes.study.sentences import layers_of
from probegate.probes.verdicts import Finding

_PASSING_TAIL = 0.005
_NOISE = (
    "The fitted direction may be noise, so what it does says nothing about the concept. Add "
    'examples, or try direction = "probe" or another layer.'
)
_NARROWER = (
    "The classes' spreads differ beyond chance in only {} dimensions, so no more were removed. Add "
    "examples, or lower rank."
)


def if_it_reads_the_label(lever: Lever, found: Finding) -> Finding:
    """One that does not is noise. That refutes nothing, and may hold a lever by luck."""
    if lever.given is not None:
        return found
    auroc = lever.auroc(TAIL if found.verdict == "fail" else _PASSING_TAIL)
    reads, where = auroc.lower > 0.5, layers_of(lever.setup.layers)
    control = Controlled(positive_control={"where": where, "read": auroc.estimate, "found": reads})
    note = f" Positive control: on held-out rows the direction has an AUROC of {auroc}."
    found = replace(found, reason=found.reason + note, evidence={**found.evidence, **control})
    if not reads:
        return replace(found, verdict="inconclusive", advice=_NOISE)
    if (rank := min(map(len, lever.units))) == lever.claim.rank:
        return found
    if found.verdict == "fail":
        return replace(found, verdict="inconclusive", advice=_NARROWER.format(rank))
    return replace(found, reason=f"{found.reason} Only {rank} of its dimensions are beyond chance.")
