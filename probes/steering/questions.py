"""The prompts that are steered. A row's supplied answer is left off, for the model to give."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from probegate.probes.data.dataset import Example
from probegate.probes.data.prompts import Prompt, instructed
from probegate.probes.errors import StudyError
from probegate.probes.models.forward import Tokens
from probegate.probes.models.rendering import Encoded, Renderer
from probegate.probes.study.sites import Position, is_in_reply
from probegate.probes.study.template import Template

SCORED_TOKENS = 8  # of each answer of a pair, from where they part


@dataclass(frozen=True)
class Questions:
    renderer: Renderer
    examples: Sequence[Example]  # all of the data
    position: Position  # at which the direction is fitted
    uses_pairs: bool = False  # whether each row's two answers are the outcome
    instruction: str | None = None

    def under(self, template: Template) -> "Questions":
        changed = replace(self.renderer, template=self.renderer.template.changed_by(template))
        return replace(self, renderer=changed, position="last")

    def __call__(self, rows: Sequence[int]) -> list[Encoded]:
        """A pair is steered at the last token that its answers share. A position that lies in an
        answer stands for the prompt's last token."""
        if self.uses_pairs:
            return [Encoded(ids, len(ids) - 1, len(ids)) for ids, _, _ in map(self._parted, rows)]
        if self.position == "divergence" and not any(each.is_answered for each in self.examples):
            sides = (self._encode(self._pair_of(row), "divergence") for row in rows)
            return [each[self.examples[r].side or 0] for r, each in zip(rows, sides, strict=True)]
        is_in_answer = self.position == "divergence" or is_in_reply(self.position)
        return self._encode(rows, "last" if is_in_answer else self.position)

    def answers(self, rows: Sequence[int]) -> tuple[list[Tokens], list[Tokens]]:
        """The positive and the negative one of each row's pair."""
        parts = list(map(self._parted, rows))
        return [part[1] for part in parts], [part[2] for part in parts]

    def _parted(self, row: int) -> tuple[tuple[int, ...], Tokens, Tokens]:
        first, second = self._encode(self._pair_of(row), "divergence", whole=True)
        rests = [side.ids[first.start :] for side in (first, second)]
        ends = zip(rests[0][:0:-1], rests[1][:0:-1], strict=False)
        alike = len(list(takewhile(lambda pair: pair[0] == pair[1], ends)))
        positive, negative = (rest[: len(rest) - alike][:SCORED_TOKENS] for rest in rests)
        return first.ids[: first.start], positive, negative

    def _pair_of(self, row: int) -> list[int]:
        if (side := self.examples[row].side) is None:
            raise StudyError(
                f"{self.examples[row].place}: it has no pair of answers; give a target"
            )
        return [row - side, row - side + 1]

    def prompt_of(self, row: int, whole: bool = False) -> Prompt:
        prompt = self.examples[row].prompt or []
        asked = prompt[:-1] if self.examples[row].is_answered and not whole else prompt
        return instructed(asked, self.instruction)

    def _encode(
        self, rows: Sequence[int], position: Position, whole: bool = False
    ) -> list[Encoded]:
        chosen = [self.examples[row] for row in rows]
        columns = {name: [each.cues[name] for each in chosen] for name in chosen[0].cues}
        prompts = [self.prompt_of(row, whole) for row in rows]
        return self.renderer.encode(prompts, position, [each.place for each in chosen], columns)
