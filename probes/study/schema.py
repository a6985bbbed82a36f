"""The tables of a study file, claims aside."""

import operator
from functools import cache, reduce
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, StrictFloat, StrictInt, create_model, model_validator

from probegate.probes.errors import StudyError, nearest
from probegate.probes.study.claims import Claim, Count, FlipClaim, NewTokens, SteeringClaim
from probegate.probes.study.sites import Section, Site
from probegate.probes.study.template import Template

Text = Annotated[str, Field(min_length=1)]
Label = StrictBool | StrictInt | StrictFloat | str
Seed = Annotated[StrictInt, Field(ge=0, lt=1 << 32)]
ClaimName = Annotated[str, Field(pattern=r"^[\w-]+$")]


class ModelSection(Template):
    name: Text
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    max_memory: dict[str, str] | None = None  # accelerate's, such as { 0 = "20GiB", cpu = "90GiB" }
    trust_remote_code: StrictBool = False

    def replaced_by(self, name: str | None, folder: Path) -> tuple[Self, Path]:
        """The model to use and the folder that its name is relative to, given --probe-model."""
        if name is None:
            return self, folder
        if not name.strip():
            raise StudyError("--probe-model is empty")
        return self.model_copy(update={"name": name, "revision": None}), Path.cwd()


class ActivationsSection(Section):
    path: Text


class DataSection(Section):
    path: Text
    records: Text | None = None
    instruction: Text | None = None  # the user says it before each row's text, or alone
    text: Text | None = None
    answer: Text | None = None
    pair: tuple[Text, Text] | None = None  # the positive column, then the negative
    tools: Text | None = None
    label: Text | StrictBool | StrictInt | None = None  # a column, or one label for every row
    group: Text | None = None
    source: Text | None = None
    limit: Count | None = None
    sample: Count | None = None
    covariates: tuple[Text, ...] = ()
    transcript: Literal["whole", "last_human_turn", "text"] = "whole"

    @model_validator(mode="after")
    def _pair_stands_alone(self) -> Self:
        if self.pair and (self.label is not None or self.answer or self.pair[0] == self.pair[1]):
            raise ValueError("pair names two different columns, and takes no label or answer")
        return self

    @property
    def is_labelled(self) -> bool:
        return self.label is not None or self.pair is not None


class LabelsSection(Section):
    behaviour: Text | None = None
    max_new_tokens: NewTokens = 128
    reads: Literal["answer", "all"] | None = None  # default: all, for a regex that names a marker
    corrections: Text | None = None  # a file from `probegate labels`, with a person's own labels
    judge: Text | None = None  # a model that labels refusals, in place of the patterns
    positive: Label | Annotated[tuple[Label, ...], Field(min_length=1)] | None = None
    scale: Literal["ordered", "classes"] | None = None  # of a label column of numbers
    template: Template = Template()  # what differs from [model] when labelling

    @property
    def positives(self) -> tuple[Label, ...]:
        if isinstance(self.positive, tuple):
            return self.positive
        return () if self.positive is None else (self.positive,)


class Variant(Section):
    model: dict[str, Any] = Field(default_factory=dict)  # keys that replace those of [model]
    activations: ActivationsSection | None = None
    seed: Seed | None = None


class Study(Section):
    marks: tuple[Annotated[str, Field(pattern=r"^[A-Za-z]\w*$")], ...] = ()
    extensions: tuple[Text, ...] = ()  # Python files that add kinds of claim and probes
    seed: Seed = 0
    model: ModelSection | None = None
    activations: ActivationsSection | None = None
    data: tuple[DataSection, ...] = Field(min_length=1)
    labels: LabelsSection = LabelsSection()
    variants: dict[ClaimName, Variant] = Field(default_factory=dict)
    claims: dict[ClaimName, Claim]  # `with_kinds` narrows it

    @model_validator(mode="before")
    @classmethod
    def _pairs_are_read_where_they_part(cls, keys: Any) -> Any:
        match keys:
            case {"model": _, "data": [_, *_] as data, "claims": dict(claims)}:
                if all(isinstance(table, dict) for table in [*data, *claims.values()]) and {
                    "pair" in table for table in data if {"pair", "label"} & table.keys()
                } == {True}:
                    return keys | {
                        "claims": {n: {"position": "divergence"} | c for n, c in claims.items()}
                    }
        return keys

    @model_validator(mode="after")
    def _parts_fit_together(self) -> Self:
        if (self.model is None) == (self.activations is None):
            raise ValueError("give either a [model] table or an [activations] table")
        labelled = [source.is_labelled for source in self.probed_data]
        if self.labels.behaviour is None and not all(labelled):
            raise ValueError("give every [[data]] table a label, or set behaviour under [labels]")
        # A claim about flips needs a behaviour to watch, even if the probe learns other labels.
        watches = any(isinstance(claim, FlipClaim) for claim in self.claims.values())
        if self.labels.behaviour is not None and any(labelled) and not (watches and all(labelled)):
            raise ValueError("labels come from a [[data]] label or from behaviour, not from both")
        if self.model is None and self.labels.behaviour is not None:
            raise ValueError("behaviour labels need a [model]; with [activations], name a label")
        if self.labels.scale is not None and (self.labels.positives or not all(labelled)):
            raise ValueError("labels.scale needs a label column, and does not go with positive")
        if self.labels.corrections and not self.labels_by_behaviour:
            raise ValueError("labels.corrections needs labels that come from behaviour")
        if self.labels.judge is not None and self.labels.behaviour != "refusal":
            raise ValueError('labels.judge needs behaviour = "refusal"')
        if len({source.covariates for source in self.probed_data}) > 1:
            raise ValueError("every [[data]] table must list the same covariates")
        for name, variant in self.variants.items():
            if variant.activations if self.model else variant.model:
                raise ValueError(f"variants.{name}: it can only change a table that the study has")
        for name, claim in self.claims.items():
            for wanted in {*(claim.variants or ()), *claim.other_variants()} - set(self.variants):
                known = nearest(wanted, self.variants) if self.variants else "The study has none."
                raise ValueError(f"claims.{name}: there is no variant {wanted!r}. {known}")
            if self.variants and not any(map(claim.runs_under, self.variants)):
                raise ValueError(f"claims.{name}: it needs a variant other than its rival")
            if self.model is None and any(position != "last" for position in claim.positions()):
                raise ValueError(f"claims.{name}.position needs a [model]")
            if self.model is None and any(s.site_at(0) != Site(0) for s in claim.sides()):
                raise ValueError(f"claims.{name}.component needs a [model]")
            if self.model is None and isinstance(claim, SteeringClaim):
                raise ValueError(f"claims.{name}: a claim of kind {claim.kind!r} needs a [model]")
            if "divergence" in claim.positions() and not all(
                source.pair for source in self.probed_data
            ):
                raise ValueError(f"claims.{name}.position needs pair in every [[data]] table")
            if (
                isinstance(claim, SteeringClaim)
                and claim.uses_pairs
                and not any(source.pair and source.text for source in self.data)
            ):
                raise ValueError(
                    f"claims.{name}.target is missing, and the data has no paired answers"
                )
            if self.labels.behaviour is None and isinstance(claim, FlipClaim):
                raise ValueError(f"claims.{name}: set the behaviour to watch, under [labels]")
        return self

    @property
    def labels_by_behaviour(self) -> bool:
        return not self.probed_data[0].is_labelled

    @property
    def probed_data(self) -> list[DataSection]:
        """Beside labelled sources, one with no label is only text for a claim to preserve."""
        labelled = [source for source in self.data if source.is_labelled]
        is_named = any(getattr(claim, "preserves", None) for claim in self.claims.values())
        return labelled if labelled and is_named else list(self.data)


@cache
def with_kinds(*kinds: type[Claim]) -> type[Study]:
    any_kind: Any = Annotated[reduce(operator.or_, kinds), Field(discriminator="kind")]
    claims = dict[ClaimName, any_kind], Field(min_length=1)
    return create_model("Study", __base__=Study, claims=claims)
