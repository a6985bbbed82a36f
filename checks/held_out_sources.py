from probegate.fixtures.rival_cases import GeneralizesCase
from probegate.probes.statistics.advice import more_data_advice
from probegate.probes.statistics.intervals import TAIL, weakest_link
from probegate.probes.verdicts import Finding


def test_held_out_sources(case: GeneralizesCase) -> Finding:
    """Each source in turn is left out of choosing and fitting the probe, and then scored. Every
    source's 95% interval lies above min_auroc. The check fails if one lies below it, allowing for
    the number of sources."""
    sources, floor = case.held_out_sources, case.floor
    intervals = [source.bootstrap.interval(source.draws) for source in sources]
    wide = [source.bootstrap.interval(source.draws, TAIL / len(sources)) for source in sources]
    verdict, worst = weakest_link(intervals, wide, floor)
    evidence = {
        "sources": [source.name for source in sources],
        "auroc": [interval.estimate for interval in intervals],
        "interval": [interval.bounds for interval in intervals],
        "layer": [source.layer for source in sources],
        "rows": [source.rows for source in sources],
        "rows_borrowed_from_other_sources": [source.borrowed_rows for source in sources],
        "min_auroc": floor,
    }
    name = sources[worst].name
    reason = (
        f"{case.metric} is {intervals[worst]} on {name!r}, the worst unseen source; "
        f"over {floor:g} is claimed."
    )
    advice = f"The probe learns something that does not hold in {name!r}: narrow the claim."
    if verdict != "fail":
        units = round(sources[worst].bootstrap.units[0])
        what = f"independent examples of the rarer class in {name!r} (and others in proportion)"
        advice = more_data_advice(intervals[worst], floor, units, what)
    return Finding(verdict, reason, evidence, advice)
