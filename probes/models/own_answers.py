"""A study's sites, with the model's own answer filled in where the data supplies none."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from probegate.probes.arrays import Arrays
from probegate.probes.models.answering import Answerer
from probegate.probes.models.language_model import Encoder, LanguageModel
from probegate.probes.models.rendering import Encoded
from probegate.probes.study.sites import Position, Reading, is_in_reply, span_of


@dataclass
class OwnAnswers:
    """The answers are generated once, when first needed, and all the readings are taken then."""

    model: LanguageModel
    encode: Encoder
    max_new_tokens: int
    readings: Sequence[Reading]  # of all the study's claims
    _located: dict[str | None, list[Encoded]] = field(default_factory=dict)

    @cached_property
    def _in_reply(self) -> list[Reading]:
        whole = (replace(each, deepest=None) for each in self.readings)  # writing takes all layers
        return [each for each in dict.fromkeys(whole) if is_in_reply(each.position)]

    @property
    def deepest(self) -> int:
        """The last layer that any claim reads."""
        return max((each.deepest or 0 for each in self.readings), default=0)

    @cached_property
    def rows(self) -> list[int]:
        """Those that the model answers."""
        prompts = self.encode.prompts if self._in_reply else []
        return [row for row, prompt in enumerate(prompts) if prompt[-1]["role"] != "assistant"]

    @cached_property
    def _answerer(self) -> Answerer:
        renderer = self.encode.renderer
        return Answerer(renderer.tokenizer, self.max_new_tokens, self.encode.reasoning())

    @property
    def questions(self) -> list[Encoded]:
        """The prompt of each of `rows`."""
        asked = self.encode() if self.rows else []
        return [asked[row] for row in self.rows]

    def generate(self, prompts: Sequence[Encoded]) -> Arrays:
        return self.model.answers(prompts, self._answerer, self._in_reply)

    @cached_property
    def answers(self) -> Arrays:
        """`text` and `tokens`, for each of `rows`."""
        return self.generate(self.questions)

    def locate(self, position: Position) -> list[Encoded]:
        """Each row's tokens and site. It is empty where the model wrote no such span."""
        if not (is_in_reply(position) and self.rows):
            return self.encode(position)
        if (span := span_of(position)) not in self._located:
            found = list(self.encode(position))
            for row, tokens in zip(self.rows, self.answers["tokens"], strict=True):
                found[row] = self._answerer.site(found[row], tokens[tokens >= 0].tolist(), span)
            self._located[span] = found
        return self._located[span]

    def unread_rows(self) -> set[int]:
        positions = {reading.position for reading in self._in_reply}
        return {
            i for each in positions for i, site in enumerate(self.locate(each)) if site.is_empty
        }
