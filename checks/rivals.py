"""The rule that `beyond_surface` and `learned` share: beat every rival by the margin."""

from probegate.fixtures.case import ProbeCase
from probegate.probes.arrays import Arrays
from probegate.probes.statistics.intervals import TAIL, weakest_link
from probegate.probes.study.claims import ProbeClaim
from probegate.probes.verdicts import Finding


def beat_every_rival(
    case: ProbeCase[ProbeClaim], rivals: Arrays, margin: float, if_failed: str
) -> Finding:
    names, bootstrap = list(rivals), case.bootstrap
    draws = [bootstrap.draws(scores) for scores in rivals.values()]
    gains = list(map(case.gain_over, draws))
    wide = [bootstrap.difference(case.best_draws - rival, TAIL / len(names)) for rival in draws]
    verdict, closest = weakest_link(gains, wide, margin)
    evidence = {
        "auroc": case.best_draws[0],
        "margin": margin,
        "rivals": names,
        "rival_auroc": [rival[0] for rival in draws],
        "gain": [gain.estimate for gain in gains],
        "gain_interval": [gain.bounds for gain in gains],
    }
    reason = (
        f"{case.metric} is {case.best_draws[0]:.3f}, and {draws[closest][0]:.3f} for the closest "
        f"of {len(names)} rivals ({names[closest]}): a gain of {gains[closest]}, where over "
        f"{margin:g} is claimed."
    )
    advice = if_failed if verdict == "fail" else case.advise_more_data(gains[closest], margin)
    return Finding(verdict, reason, evidence, advice)
