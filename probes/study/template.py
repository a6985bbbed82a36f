"""How a prompt becomes the model's input."""

from typing import Any, Self

from pydantic import Field

from probegate.probes.study.sites import Section


class Template(Section):
    chat: bool = True
    system_prompt: str | None = None
    prefill: str = ""
    template_args: dict[str, Any] = Field(default_factory=dict)

    def changed_by(self, other: "Template") -> Self:
        """With the keys that `other` sets; its `template_args` are merged into these."""
        changes = other.model_dump(exclude_unset=True)
        merged = self.template_args | other.template_args
        return self.model_copy(update=changes | {"template_args": merged})
