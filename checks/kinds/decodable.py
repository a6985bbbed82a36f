"""`decodable`: a probe reads the label."""

from typing import ClassVar, Literal, TypedDict

import numpy as np

from probegate.checks.common import probe_checks
from probegate.fixtures.scope import fixture
from probegate.probes.arrays import Floats
from probegate.probes.data.activations import ActivationSource, View
from probegate.probes.data.targets import Targets
from probegate.probes.errors import StudyError
from probegate.probes.fitting.given import SITE_KEYS, exported_site, load_weights
from probegate.probes.fitting.readers import Contrast, Reader
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.statistics.advice import more_examples_advice
from probegate.probes.statistics.intervals import Bootstrap
from probegate.probes.store.store import Store
from probegate.probes.study.claims import Check, ProbeClaim
from probegate.probes.study.loading import LoadedStudy
from probegate.probes.study.schema import Study
from probegate.probes.study.sentences import reading
from probegate.probes.study.sites import Site
from probegate.probes.verdicts import Finding


class Decodable(ProbeClaim):
    kind: Literal["decodable"]
    validated: ClassVar[tuple[str, ...]] = ("given_weights",)
    takes_weights: ClassVar[bool] = True

    def checks(self, study: Study) -> list[Check]:
        return probe_checks(study) + [test_given_probe] * self.has_given_probe

    def sentence(self, study: Study, probe: str) -> str:
        return reading(study, self, f"the probe in {self.probe}" if self.has_given_probe else probe)


@fixture
def given_weights(
    claim: Decodable,
    loaded: LoadedStudy,
    sites: list[Site],
    activation_source: ActivationSource,
    column_targets: Targets | None,
) -> Floats | None:
    """The weights in the claim's file, if it names one."""
    if not claim.has_given_probe:
        return None
    if len(sites) != 1:
        raise StudyError("a probe given as weights reads one layer: say layers = [12]")
    if column_targets is not None:
        column_targets.require_sign("a probe given as weights")
    weights = load_weights(claim.probe, loaded.folder, activation_source.width, "the probe")
    site = exported_site(claim.probe, loaded.folder)
    here = {"layer": sites[0].layer} | claim.model_dump(mode="json", include=set(SITE_KEYS))
    for key in here if loaded.study.model else ["layer"]:
        if site is not None and site[key] != here[key]:
            raise StudyError(
                f"the probe {claim.probe} was fitted at {key} {site[key]}, but this claim reads "
                f"{key} {here[key]}"
            )
    return weights


class GivenProbeEvidence(TypedDict):
    auroc: float
    interval: list[float]
    fresh_probe_auroc: float
    min_auroc: float


def test_given_probe(
    claim: Decodable,
    setup: ProbeSetup,
    views: list[View],
    given_weights: Floats,
    reader: Reader,
    overall: Contrast,
    floor: float,
    store: Store,
) -> Finding:
    """The user's own weights score every row, with no fitting, and the 95% interval of their AUROC
    lies above min_auroc. The other checks use a fresh probe, because weights that were trained on
    these very rows would score well whatever the labels mean."""
    features = np.asarray(views[0])
    one_fold = np.zeros(len(features), dtype=np.int64)
    bootstrap = Bootstrap(setup.sample, one_fold, claim.resamples, setup.seed, store=store)
    interval = bootstrap.interval(bootstrap.draws((features @ given_weights)[None]))
    fresh = overall.draws(reader)[0]
    evidence: GivenProbeEvidence = {
        "auroc": interval.estimate,
        "interval": interval.bounds,
        "fresh_probe_auroc": fresh,
        "min_auroc": floor,
    }
    reason = (
        f"The given weights score {interval}, and a fresh probe {fresh:.3f}; over "
        f"{floor:g} is claimed."
    )
    verdict = interval.against(floor)
    advice = "Check the layer, the sign, and that the weights apply to unscaled activations."
    if verdict != "fail":
        advice = more_examples_advice(setup.sample, interval, floor)
    return Finding(verdict, reason, evidence, advice)
