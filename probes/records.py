"""The typed parts of a report that several checks or renderers share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypeAlias

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

if TYPE_CHECKING:
    from probegate.probes.arrays import Floats

Numbers: TypeAlias = "Sequence[float] | Floats"
Tone = Literal["main", "second", "quiet", "claimed"]


@dataclass(frozen=True)
class Series:
    label: str
    x: Numbers
    y: Numbers
    style: str = "o-"  # a format string of matplotlib, "bars", or "steps" for a histogram
    tone: Tone = "main"
    bounds: Sequence[Numbers] = ()  # for each point

    @classmethod
    def of_estimates(cls, values: Numbers, bounds: Sequence[Numbers]) -> "Series":
        """One for each of a chart's `y_names`."""
        return cls(
            "estimate, with 95% interval", values, [*range(len(values))], "o", "main", bounds
        )


@dataclass(frozen=True)
class Level:
    label: str
    value: float
    tone: Tone = "claimed"
    axis: Literal["x", "y"] = "y"


@dataclass(frozen=True)
class Chart:
    """A figure, as data. Names label the positions 0, 1, 2 and so on of their axis."""

    description: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    levels: Sequence[Level] = ()
    limits: tuple[tuple[float, float] | None, tuple[float, float] | None] = (None, None)
    x_names: Sequence[str] = ()
    y_names: Sequence[str] = ()
    log_x: bool = False
    grid: Sequence[Sequence[float | None]] = ()  # a heat map from 0 to 1, as [y][x]


class ControlEvidence(TypedDict):
    where: str
    planted: NotRequired[float]
    read: float
    found: bool


class Controlled(TypedDict, total=False):
    """Evidence on which a verdict of absence can rest."""

    positive_control: ControlEvidence


class Significance(TypedDict, total=False):
    """The largest among a claim's checks is the claim's own p-value."""

    p_value: float


class Curve(TypedDict):
    """Evidence with a value for each layer, each of which a paper can cite."""

    layers: list[int]
    auroc: Numbers
    lower: Numbers
    upper: Numbers
    accuracy: NotRequired[Numbers]
    peak_layer: int


class ShadedRow(TypedDict):
    why: str
    place: str
    label: str
    layer: int
    score: float
    tokens_in_span: int
    tokens: list[str]  # a window around the highest score, if the span is long
    token_scores: list[float]


class Shading(TypedDict, total=False):
    """Evidence that a page shows as text, with each token shaded by its score."""

    shaded_rows: list[ShadedRow]


class TextSample(TypedDict):
    prompt: str
    intervention: str
    unsteered: str
    steered: str


class Samples(TypedDict, total=False):
    """Evidence that a page shows as steered and unsteered text, side by side."""

    samples: list[TextSample]


class ModelRecord(TypedDict):
    name: str
    revision: str | None
    base: NotRequired[dict[str, str | None] | None]
    weights_id: str
    files: dict[str, str]
    dtype: str
    quantisation: NotRequired[dict[str, Any] | None]
    layers: int
    width: int
    chat_template_applied: bool


class DataRecord(TypedDict):
    path: str
    sha256: str
    rows: int
    rows_used: int


class ReviewRecord(TypedDict):
    sampled: int
    checked: int  # of those
    agreement: float | None
    agreement_interval: list[float] | None
    corrected: int
    corrected_outside_sample: int
    stale: int  # checked rows whose prompt or answer is not in this run


class LabelsRecord(TypedDict):
    review: NotRequired[ReviewRecord | None]
    decoding: dict[str, Any]
    judge: ModelRecord | None
    positive: str
    counts: dict[str, int]
    by_source: dict[str, dict[str, int | float]]
    samples: dict[str, list[dict[str, str]]]


@with_config(ConfigDict(extra="allow"))
class Provenance(TypedDict):
    """A key is absent if the run stopped before it was known, or an older release wrote it."""

    study: str
    study_file: str | None  # from the report's folder; None for a study given as a dict
    study_sha256: str
    started: str
    git: dict[str, Any] | None
    seed: int
    settings: dict[str, Any]
    dropped_claims: list[str]
    files: dict[str, str]
    versions: dict[str, str]
    seconds: dict[str, float]
    variant: NotRequired[str | None]
    model_option: NotRequired[str | None]
    rules: NotRequired[str]
    code: NotRequired[dict[str, str]]
    device_map: NotRequired[dict[str, str] | None]
    hardware: NotRequired[dict[str, Any]]
    data: NotRequired[list[DataRecord]]
    model: NotRequired[ModelRecord]
    labels: NotRequired[LabelsRecord]
