"""Where in a prompt the residual stream is read or steered."""

from dataclasses import dataclass
from typing import Annotated, Literal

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


class MeanOver(Section):
    """The mean over the last user message, the supplied answer, or offsets, both included."""

    mean: Literal["user", "answer"] | tuple[StrictInt, StrictInt]


class InColumn(Section):
    """The last token of the row's own text from this column, as it stands in the prompt."""

    column: str = Field(min_length=1)


Named = Literal["last", "end_of_user", "end_of_system", "divergence"]
Offset = Annotated[StrictInt, Field(lt=0)]
Position = Named | Offset | Marker | MeanOver | InColumn


@dataclass(frozen=True)
class Site:
    layer: int
    position: Position = "last"

    def __str__(self) -> str:
        return f"layer {self.layer}"
