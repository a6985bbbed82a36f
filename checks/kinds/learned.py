"""`learned`: an untrained twin of the model does worse."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, StrictInt

from probegate.checks.common import probe_checks
from probegate.checks.rivals import beat_every_rival
from probegate.fixtures.scope import Scope, fixture
from probegate.fixtures.study import language_model, own_answers
from probegate.probes.data.activations import ActivationSource
from probegate.probes.data.dataset import Dataset
from probegate.probes.data.sample import Sample
from probegate.probes.data.stored_activations import open_activations
from probegate.probes.errors import StudyError
from probegate.probes.fitting.readers import Contrast, Reader, best_reader
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.store.store import Store
from probegate.probes.study.claims import Check, Gain, ProbeClaim
from probegate.probes.study.loading import LoadedStudy
from probegate.probes.study.schema import Study
from probegate.probes.study.sentences import reading
from probegate.probes.study.sites import Site
from probegate.probes.verdicts import Finding


class Learned(ProbeClaim):
    kind: Literal["learned"]
    margin: Gain = 0.02
    twins: (
        Annotated[StrictInt, Field(ge=2, le=20)] | Annotated[tuple[str, ...], Field(min_length=2)]
    ) = 3
    validated: ClassVar[tuple[str, ...]] = ("stored_twins",)

    def input_files(self) -> list[str]:
        return [] if isinstance(self.twins, int) else list(self.twins)

    def checks(self, study: Study) -> list[Check]:
        return [*probe_checks(study), test_untrained_twins]

    def sentence(self, study: Study, probe: str) -> str:
        rival = f"the same probe on untrained twins by {self.margin:g}"
        return f"{reading(study, self, probe)}, and beats {rival}"


@fixture
def stored_twins(
    claim: Learned, loaded: LoadedStudy, dataset: Dataset, sites: list[Site], store: Store
) -> list[ActivationSource]:
    """The twins' activations, if they come from files."""
    if isinstance(claim.twins, int) == (loaded.study.model is None):
        raise StudyError("twins is a number with a [model], and a list of files with [activations]")
    found = []
    for name in claim.input_files():
        found.append(open_activations(name, loaded.folder, dataset, store.file_hash))
        if absent := sorted({site.layer for site in sites} - set(found[-1].layers)):
            raise StudyError(f"{name} has no layer {absent[0]}")
    return found


@fixture
def twins(
    claim: Learned,
    stored_twins: list[ActivationSource],
    sites: list[Site],
    setup: ProbeSetup,
    store: Store,
    scope: Scope,
) -> list[Reader]:
    """Each twin's best probe, chosen as the model's is."""
    views = [source.views(sites, setup.sample.rows) for source in stored_twins]
    for number in range(count := claim.twins if isinstance(claim.twins, int) else 0):
        twin = scope.get(language_model).untrained_twin(setup.seed * count + number)
        source = twin.source(scope.get(own_answers).locate, max(site.layer for site in sites))
        views.append(source.views(sites, setup.sample.rows))
        twin.release()
    return [
        best_reader(f"twin {n}", setup, v, store, f" of twin {n}") for n, v in enumerate(views, 1)
    ]


def test_untrained_twins(
    claim: Learned, sample: Sample, reader: Reader, contrasts: list[Contrast], twins: list[Reader]
) -> Finding:
    """The same probing is done on randomly initialised twins of the model. The paired 95% interval
    of the model's gain over each lies above the margin. The check fails if one lies below it,
    allowing for their number. Either way, the side that reads less is credited with what its
    probe misses of a planted effect."""
    advice = "Random weights expose the label as well, so the probe says nothing about training."
    return beat_every_rival(sample, reader, contrasts, twins, claim.margin, advice)
