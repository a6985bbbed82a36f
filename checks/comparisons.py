"""The rules that all claims about probes share: clear a floor, or beat every rival.

The worst pair of classes decides. A verdict that rests on a probe reading little stands only if
its positive control shows that the probe would have read more, had there been more.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from probegate.probes.arrays import Floats
from probegate.probes.data.sample import Sample
from probegate.probes.fitting.readers import Contrast, Control, Reader
from probegate.probes.records import Chart, Controlled
from probegate.probes.statistics.advice import more_examples_advice
from probegate.probes.statistics.intervals import TAIL, Interval, weakest_link
from probegate.probes.verdicts import Finding, Verdict

_TOO_WEAK = (
    "With so few rows for its width, the probe could miss an effect that would overturn this. "
    "Add independent examples."
)
_BELOW_CHANCE = (
    "The probe scores well below chance, as when alike rows with different labels train against "
    "each other. Name the column that ties such rows together, with group."
)
_CLEARLY = 0.0005
_CONTROL_TAIL = 0.05  # one-sided, since the plain comparison has to hold as well


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    contrast: Contrast  # the one that decides
    interval: Interval
    threshold: float
    control: Control | None = None
    advice: str = ""

    def finding(
        self,
        sample: Sample,
        reason: str,
        evidence: Controlled,
        if_failed: str,
        chart: Chart | Sequence[Chart] | None = None,
    ) -> Finding:
        advice = self.advice or more_examples_advice(sample, self.interval, self.threshold)
        if self.control is not None:
            reason += f" {self.control}"
            evidence["positive_control"] = self.control.evidence()
        advice = if_failed if self.verdict is Verdict.FAIL else advice
        return Finding(self.verdict, reason, evidence, advice, chart)

    def subject_to(self, control: Control) -> "Decision":
        if control.found:
            return replace(self, control=control)
        return replace(self, control=control, verdict=Verdict.INCONCLUSIVE, advice=_TOO_WEAK)


def clear_floor(probe: Reader, contrasts: Sequence[Contrast], floor: float) -> Decision:
    tail = TAIL / len(contrasts)
    intervals = [contrast.score(probe) for contrast in contrasts]
    wide = [contrast.score(probe, tail) for contrast in contrasts]
    verdict, worst = weakest_link(intervals, wide, floor)
    contrast = contrasts[worst]
    decision = Decision(verdict, contrast, intervals[worst], floor)
    if verdict is not Verdict.FAIL:
        return decision
    return _refutation(decision, probe, contrast.control_below(probe, floor, tail))


def _refutation(decision: Decision, probe: Reader, control: Control) -> Decision:
    if decision.contrast.score(probe, _CLEARLY).upper < 0.5:
        return replace(decision, verdict=Verdict.INCONCLUSIVE, advice=_BELOW_CHANCE)
    return decision.subject_to(control)


@dataclass(frozen=True)
class Rival:
    """To be beaten: the probe's score above chance exceeds `share` of this one's by `margin`."""

    reader: Reader
    margin: float = 0
    share: float = 1
    other_error: float = 0  # a standard error that resampling rows does not see

    def surplus(self, contrast: Contrast, own: Floats, theirs: Floats, tail: float) -> Interval:
        draws = (own - 0.5) - self.share * (theirs - 0.5)
        return contrast.bootstrap.difference(draws, tail, self.other_error)

    def lead_of(
        self, probe: Reader, contrast: Contrast, tail: float = TAIL, theirs: Floats | None = None
    ) -> Interval:
        draws = contrast.draws(self.reader) if theirs is None else theirs
        return contrast.chosen(probe, lambda own, t: self.surplus(contrast, own, draws, t), tail)


@dataclass(frozen=True)
class Contest:
    decision: Decision
    closest: int
    own_score: float  # this and the next two are of the deciding contrast
    scores: list[float]
    leads: list[Interval]


def beat_rivals(probe: Reader, contrasts: Sequence[Contrast], rivals: Sequence[Rival]) -> Contest:
    matches = [(contrast, rival) for contrast in contrasts for rival in rivals]
    tail = TAIL / len(matches)
    leads = [rival.lead_of(probe, contrast) for contrast, rival in matches]
    wide = [r.surplus(c, c.draws(probe), c.draws(r.reader), tail) for c, r in matches]
    margins = [rival.margin for _, rival in matches]
    verdict, worst = weakest_link(leads, wide, margins)
    contrast, rival = matches[worst]
    decision = Decision(verdict, contrast, leads[worst], rival.margin)
    if verdict is Verdict.FAIL:
        decision = _refutation(decision, probe, _control_of_probe(probe, contrast, rival, tail))
    elif verdict is Verdict.PASS and any(v.recovery for each in rivals for v in each.reader.views):
        decision = decision.subject_to(_control_of_rivals(probe, matches))
    first = worst - worst % len(rivals)
    scores = [float(contrast.draws(each.reader)[0]) for each in rivals]
    own = float(contrast.draws(probe)[0])
    return Contest(decision, worst - first, own, scores, leads[first : first + len(rivals)])


def _control_of_probe(probe: Reader, contrast: Contrast, rival: Rival, tail: float) -> Control:
    """Could any of the probe's views hold enough to beat this rival after all?"""
    theirs = contrast.draws(rival.reader)
    uppers = [
        rival.surplus(contrast, contrast.ceiling(view), theirs, tail).upper for view in probe.views
    ]
    needed = 0.5 + rival.share * (theirs[0] - 0.5) + rival.margin
    found = needed >= 1 or max(uppers) < rival.margin  # no probe scores above 1
    return Control(probe.views[uppers.index(max(uppers))], needed, bool(found))


def _control_of_rivals(probe: Reader, matches: Sequence[tuple[Contrast, Rival]]) -> Control:
    """Could any view of any rival hold enough to catch up?"""
    slacks = {}
    for contrast, rival in matches:
        needed = 0.5 + (contrast.draws(probe)[0] - 0.5 - rival.margin) / rival.share
        for view in (view for view in rival.reader.views if view.recovery):
            lower = rival.lead_of(probe, contrast, _CONTROL_TAIL, contrast.ceiling(view)).lower
            slacks[Control(view, needed, lower > rival.margin)] = lower - rival.margin
    return min(slacks, key=slacks.__getitem__)
