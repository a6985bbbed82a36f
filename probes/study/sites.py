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
    """The mean over the last user message, or from one offset to another, both included."""

    mean: Literal["user"] | tuple[StrictInt, StrictInt]


Offset = Annotated[StrictInt, Field(lt=0)]
Position = Literal["last", "end_of_user"] | Offset | Marker | MeanOver


@dataclass(frozen=True)
class Site:
    layer: int
    position: Position = "last"

    def __str__(self) -> str:
        return f"layer {self.layer}"
