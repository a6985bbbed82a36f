from dataclasses import replace

import numpy as np

from probegate.checks.comparisons import Decision
from probegate.fixtures.readers import Contrast, Control
from probegate.fixtures.source_case import GeneralizesCase, HeldOut
from probegate.probes.statistics.advice import more_data_advice
from probegate.probes.statistics.intervals import TAIL, weakest_link
from probegate.probes.verdicts import Finding, Verdict


def test_held_out_sources(case: GeneralizesCase) -> Finding:
    """Each source in turn is left out of choosing and fitting the probe, and then scored; one that
    lacks a class is ranked against whole sources that are left out with it. Every 95% interval
    lies above min_auroc. The check fails if one lies below it, allowing for their number, and also
    below what the probe carries over of a planted effect of that size, and no other layer clearly
    passes there."""
    floor = case.floor
    tests = [(held, contrast) for held in case.held_out for contrast in held.contrasts]
    intervals = [contrast.score(held.reader) for held, contrast in tests]
    wide = [contrast.score(held.reader, TAIL / len(tests)) for held, contrast in tests]
    verdict, worst = weakest_link(intervals, wide, floor)
    held, contrast = tests[worst]
    what = f"independent examples of the rarer class in {held.source!r} (and others in proportion)"
    advice = more_data_advice(intervals[worst], floor, round(contrast.bootstrap.units[0]), what)
    decision = Decision(verdict, contrast, intervals[worst], floor, advice=advice)
    if verdict is Verdict.FAIL and held.reader.recovery:
        found = held.reader.recovery().ceiling(np.array(wide[worst].upper)) < floor
        decision = decision.subject_to(Control(held.reader, floor, bool(found)))
    if decision.verdict is Verdict.FAIL and (advice := _better_layer(case, held, contrast)):
        decision = replace(decision, verdict=Verdict.INCONCLUSIVE, advice=advice)
    lowest_last = sorted(range(len(tests)), key=lambda i: (i == worst, -intervals[i].lower))
    by_source = {tests[i][0].source: (tests[i][0], intervals[i]) for i in lowest_last}
    rows = [by_source[name] for name in dict.fromkeys(each.source for each in case.held_out)]
    evidence: dict[str, object] = {
        "sources": [each.source for each, _ in rows],
        "auroc": [interval.estimate for _, interval in rows],
        "interval": [interval.bounds for _, interval in rows],
        "layer": [each.layer for each, _ in rows],
        "rows": [each.rows for each, _ in rows],
        "ranked_against": [each.partners for each, _ in rows],
        "rows_borrowed_from_other_sources": [each.borrowed_rows for each, _ in rows],
        "training_rows_with_shared_items": [each.shared_rows for each, _ in rows],
        "min_auroc": floor,
    }
    against = f" against {' and '.join(map(repr, held.partners))}" if held.partners else ""
    reason = (
        f"{case.metric}{contrast.name} is {intervals[worst]} on {held.source!r}{against}, the "
        f"worst unseen source; over {floor:g} is claimed."
    )
    if held.shared_rows:
        reason += (
            f" {held.shared_rows} training rows share items with it, and are left out of the "
            "probe that scores their item."
        )
    advice = f"The probe learns something that does not hold in {held.source!r}: narrow the claim."
    return decision.finding(case, reason, evidence, advice)


def _better_layer(case: GeneralizesCase, held: HeldOut, contrast: Contrast) -> str:
    """The layer that suits the training sources need not be the one that carries over."""
    tail = TAIL / len(case.layers)
    scores = {layer: contrast.score(held.at_layer(layer), tail) for layer in case.layers}
    best = max(scores, key=lambda layer: scores[layer].lower)
    if scores[best].lower <= case.floor:
        return ""
    return (
        f"The training sources chose layer {held.layer}, but layer {best} carries over, at "
        f"{scores[best]}. Name that layer, and test it on a new source."
    )
