"""The finding that `beyond_surface` and `learned` share: beat every rival by the margin."""

from collections.abc import Sequence

from probegate.checks.comparisons import Rival, beat_rivals
from probegate.fixtures.case import ProbeCase
from probegate.fixtures.readers import Reader
from probegate.probes.study.claims import ProbeClaim
from probegate.probes.verdicts import Finding


def beat_every_rival(
    case: ProbeCase[ProbeClaim], rivals: Sequence[Reader], margin: float, if_failed: str
) -> Finding:
    contest = beat_rivals(case, case.reader, [Rival(reader, margin) for reader in rivals])
    decision, closest = contest.decision, contest.closest
    evidence: dict[str, object] = {
        "auroc": contest.own_score,
        "margin": margin,
        "rivals": [reader.name for reader in rivals],
        "rival_auroc": contest.scores,
        "gain": [gain.estimate for gain in contest.leads],
        "gain_interval": [gain.bounds for gain in contest.leads],
    }
    reason = (
        f"{case.metric}{decision.contrast.name} is {contest.own_score:.3f}, and "
        f"{contest.scores[closest]:.3f} for the closest of {len(rivals)} rivals "
        f"({rivals[closest].name}): a gain of {decision.interval}, where over {margin:g} is "
        "claimed."
    )
    return decision.finding(case, reason, evidence, if_failed)
