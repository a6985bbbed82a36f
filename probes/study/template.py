"""How a prompt becomes the model's input."""

import datetime
from typing import Annotated, Any, Self

from pydantic import Field

from probegate.probes.study.sites import Section

DEFAULT_DATE = datetime.date(2025, 1, 1)
Mark = Annotated[str, Field(min_length=1)]


class Template(Section):
    chat: bool = True
    system_prompt: str | None = None
    prefill: str = ""
    template_args: dict[str, Any] = Field(default_factory=dict)
    date: datetime.date = DEFAULT_DATE  # what a template that tells the date is given
    reasoning: tuple[Mark, Mark] | None = None  # the texts that open and close a think block

    def changed_by(self, other: "Template") -> Self:
        """With the keys that `other` sets; its `template_args` are merged into these."""
        changes = other.model_dump(exclude_unset=True)
        merged = self.template_args | other.template_args
        return self.model_copy(update=changes | {"template_args": merged})
