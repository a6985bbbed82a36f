"""A study under one of its variants: its fixtures, its input and its provenance."""

import sys
from collections.abc import Callable
from functools import cached_property

from probegate.checks import registry
from probegate.deciding_code import users_files
from probegate.fixtures import labelling, probing, reviewing, steering, study
from probegate.fixtures.scope import Scope
from probegate.fixtures.study import Options
from probegate.input_files import other_file_hashes
from probegate.probes.errors import StudyError
from probegate.probes.hardware import exact_arithmetic
from probegate.probes.models.language_model import LanguageModel
from probegate.probes.study.imports import require_current
from probegate.probes.study.loading import LoadedStudy
from probegate.probes.study.registration import Lock
from probegate.provenance import describe_start


class VariantRun:
    def __init__(
        self,
        file: LoadedStudy,
        options: Options,
        lock: Lock,
        variant: Callable[[str | None], Scope],
    ) -> None:
        self.file, self.options, self.claims = file, options, file.claims()
        given = {"loaded": file, "options": options, "variant_scope": variant}
        self.scope = Scope([study, labelling, reviewing, probing, steering], None, **given)
        self.scopes = {
            name: Scope([sys.modules[type(claim).__module__]], self.scope, claim=claim)
            for name, claim in self.claims.items()
        }
        self.store, self.code = self.scope.get(study.store), users_files(file)
        self.checks = {name: registry.checks_for(file, each) for name, each in self.claims.items()}
        self.provenance = describe_start(file, lock, options.model, self.code)

    def check_input(self) -> None:
        """Meets the problems that can be found without running the model."""
        if self.options.model is not None and self.file.study.model is None:
            raise StudyError("--probe-model cannot apply: this study has [activations], no [model]")
        if self.options.model and any("name" in v.model for v in self.file.study.variants.values()):
            raise StudyError("--probe-model cannot apply: this study's variants name their models")
        require_current(self.code)
        for name, claim in self.claims.items():
            for late in registry.checks_for(self.file, claim).keys() - self.checks[name].keys():
                raise StudyError(
                    f"the check {late!r} was registered after this study was collected. Move it "
                    "from its test file to conftest.py."
                )
        self.scope.require("device", "dataset")
        self.provenance["files"] = other_file_hashes(self.file, self.store.file_hash)
        self.scope.require(*["review"] * bool(self.file.study.labels.behaviour))
        self.scope.require("column_targets", "activation_source")
        for name, claim in self.claims.items():
            try:
                for kind in reversed(type(claim).__mro__):
                    self.scopes[name].require(*vars(kind).get("validated", ()))
            except StudyError as error:
                raise StudyError(f"claims.{name}: {error}") from error

    @cached_property
    @exact_arithmetic()
    def error(self) -> Exception | None:
        """What keeps this variant's checks from running, such as labels of one class."""
        try:
            with self.store.stopwatch.stage("read input"):
                self.scope.require("sample")
        except Exception as error:
            return error
        return None

    def models(self) -> list[LanguageModel]:
        made = self.scope.made(study.language_model), self.scope.made(labelling.judge)
        return [model for model in made if model is not None]

    def release_models(self) -> None:
        """Frees the weights for the next study. They are loaded again if needed."""
        for model in self.models():
            model.release()
