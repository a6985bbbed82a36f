"""The finding that `beyond_surface` and `learned` share: beat every rival by the margin."""

from collections.abc import Sequence

from probegate.checks.comparisons import Rival, beat_rivals
from probegate.probes.data.sample import Sample
from probegate.probes.fitting.readers import Contrast, Reader
from probegate.probes.records import Chart, Controlled, Level, Numbers, Series
from probegate.probes.verdicts import Finding


class RivalsEvidence(Controlled):
    auroc: float
    margin: float
    rivals: list[str]
    rival_auroc: Numbers
    gain: Numbers
    gain_interval: list[list[float]]


def beat_every_rival(
    sample: Sample,
    probe: Reader,
    contrasts: list[Contrast],
    rivals: Sequence[Reader],
    margin: float,
    if_failed: str,
) -> Finding:
    contest = beat_rivals(probe, contrasts, [Rival(reader, margin) for reader in rivals])
    decision, closest = contest.decision, contest.closest
    evidence: RivalsEvidence = {
        "auroc": contest.own_score,
        "margin": margin,
        "rivals": [reader.name for reader in rivals],
        "rival_auroc": contest.scores,
        "gain": [gain.estimate for gain in contest.leads],
        "gain_interval": [gain.bounds for gain in contest.leads],
    }
    reason = (
        f"{sample.metric}{decision.contrast.name} is {contest.own_score:.3f}, and "
        f"{contest.scores[closest]:.3f} for the closest of {len(rivals)} rivals "
        f"({rivals[closest].name}): a gain of {decision.interval}, where over {margin:g} is "
        "claimed."
    )
    gains = Series.of_estimates(evidence["gain"], evidence["gain_interval"])
    about, axis = "The probe's paired gain over each rival.", "the probe's gain over each rival"
    claimed = Level("claimed", margin, axis="x")
    chart = Chart(about, axis, "", [gains], [claimed], y_names=evidence["rivals"])
    return decision.finding(sample, reason, evidence, if_failed, chart)
