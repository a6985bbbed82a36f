from probegate.checks.comparisons import clear_floor
from probegate.probes.data.sample import Sample
from probegate.probes.fitting.readers import Contrast, Reader
from probegate.probes.records import Controlled
from probegate.probes.study.claims import Claim
from probegate.probes.verdicts import Finding


class BootstrapEvidence(Controlled):
    auroc: float
    interval: list[float]
    min_auroc: float
    resamples: int
    effective_units: tuple[float, float]


def test_bootstrap(
    claim: Claim, sample: Sample, reader: Reader, contrasts: list[Contrast], floor: float
) -> Finding:
    """The 95% interval of the held-out AUROC, from resampling whole groups, lies above min_auroc,
    for every pair of classes. The check fails if it lies below, and at every layer also below what
    the probe reads of an effect of that size that is planted in these activations."""
    decision = clear_floor(reader, contrasts, floor)
    interval = decision.interval
    evidence: BootstrapEvidence = {
        "auroc": interval.estimate,
        "interval": interval.bounds,
        "min_auroc": floor,
        "resamples": claim.resamples,
        "effective_units": decision.contrast.bootstrap.units,
    }
    relation = {"pass": "is above", "fail": "is below", "inconclusive": "straddles"}
    reason = (
        f"{sample.metric} {interval}{decision.contrast.name} "
        f"{relation[interval.against(floor)]} {floor:g}."
    )
    advice = 'Drop the claim, or record a decodable claim as refuted with expect = "fail".'
    return decision.finding(sample, reason, evidence, advice)
