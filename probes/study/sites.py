"""Where in a prompt the residual stream is read or steered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, cast

from pydantic import BaseModel, ConfigDict, Field, StrictInt


class Section(BaseModel):
    """A table of the study file: unknown keys are errors, and nothing changes once read."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Marker(Section):
    """The last `marker` outside the system prompt.

    Offset 0 is its last token, -1 the token before it, and 1 the token after it.
    """

    marker: str = Field(min_length=1)
    offset: StrictInt = 0


Span = Literal["user", "answer", "reasoning"]
Pool = Literal["mean", "max", "attention"]
Component = Literal["residual", "attention", "mlp"]


class MeanOver(Section):
    """The mean over a span, or over offsets, both included."""

    mean: Span | tuple[StrictInt, StrictInt]


class EachOf(Section):
    """Every token of a span. A probe scores each, and the scores are pooled."""

    each: Span


class InColumn(Section):
    """The last token of the row's own text from this column, as it stands in the prompt."""

    column: str = Field(min_length=1)


Named = Literal["last", "end_of_user", "end_of_system", "divergence"]
Offset = Annotated[StrictInt, Field(lt=0)]
Position = Named | Offset | Marker | MeanOver | EachOf | InColumn


def span_of(position: Position) -> Span | None:
    span = position.each if isinstance(position, EachOf) else getattr(position, "mean", None)
    return cast(Span, span) if isinstance(span, str) else None


def is_in_reply(position: Position) -> bool:
    return span_of(position) in ("answer", "reasoning")


@dataclass(frozen=True)
class Site:
    layer: int
    position: Position = "last"
    component: Component = "residual"
    pool: Pool | None = None  # only where a probe scores each token

    def __str__(self) -> str:
        return f"layer {self.layer}"


@dataclass(frozen=True)
class Reading:
    """What one pass keeps: each layer's mean over a position, and some layers' single tokens."""

    position: Position = "last"
    component: Component = "residual"
    token_layers: tuple[int, ...] = ()
    deepest: int | None = None  # the last layer that is needed, if not all are

    @classmethod
    def of(cls, sites: Sequence[Site]) -> "Reading":
        """The sites differ in their layers alone."""
        layers = tuple(site.layer for site in sites if site.pool)
        return cls(sites[0].position, sites[0].component, layers, max(s.layer for s in sites))

    def layers(self, n_layers: int) -> range:
        return range(n_layers if self.deepest is None else self.deepest + 1)
