"""Reads the model's own answers while it writes them."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from probegate.probes.arrays import Floats
from probegate.probes.deferred import Tensor, nn, torch
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.capture import Captured
from probegate.probes.models.generation import Decoder
from probegate.probes.models.reasoning import ReasoningFormat
from probegate.probes.models.rendering import Encoded
from probegate.probes.study.sites import Component, Reading, span_of


@dataclass(frozen=True)
class Answerer:
    tokenizer: Any
    max_new_tokens: int
    reasoning: ReasoningFormat

    def site(self, prompt: Encoded, generated: Sequence[int], span: str | None) -> Encoded:
        """It is empty if there is no such span. The last generated token is never read: it is an
        end token, or else one beyond the limit."""
        reply = list(generated[:-1])
        decode = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        text, start, stop = decode(reply), 0, len(reply)
        begin, end = self.reasoning.span(text, span or "answer")
        if begin == end:
            stop = 0
        elif (begin, end) != (0, len(text)):
            counts = range(len(reply) + 1)
            start = bisect_right(counts, begin, key=lambda n: len(decode(reply[:n]))) - 1
            stop = bisect_left(counts, True, key=lambda n: decode(reply[:n])[:end] == text[:end])
        count = len(prompt.ids)
        return Encoded((*prompt.ids, *reply), count + start, count + stop)

    def read(
        self, anatomy: Anatomy, prompts: Sequence[Encoded], readings: Sequence[Reading]
    ) -> Iterator["Answered"]:
        # One token more, because a token is read only when it is fed back in.
        decoder = Decoder(anatomy, self.tokenizer, self.max_new_tokens + 1)
        trace = _Trace(anatomy, list(dict.fromkeys(each.component for each in readings)))
        for rows, generated, at_prompt in decoder.complete(prompts, trace):
            found, asked = {}, [prompts[row] for row in rows]
            for reading in readings:
                site = partial(self.site, span=span_of(reading.position))
                sites = list(map(site, asked, generated))
                if kept := [i for i, each in enumerate(sites) if not each.is_empty]:
                    spans = [trace.span(reading.component, i, asked[i], sites[i]) for i in kept]
                    found[reading] = [sites[i] for i in kept], _captured(spans, reading)
            texts = [decoder.text(tokens[:-1]) for tokens in generated]
            yield Answered(rows, generated, texts, at_prompt, found)


@dataclass(frozen=True)
class Answered:
    rows: list[int]
    generated: list[list[int]]
    texts: list[str]
    at_prompt: Floats  # the residual stream at each prompt's last token
    found: dict[Reading, tuple[list[Encoded], Captured]]  # of the rows that have the span


def _captured(spans: list[Tensor], reading: Reading) -> Captured:
    spans = [span[: len(reading.layers(len(span)))] for span in spans]
    means = torch.stack([span.float().mean(dim=1) for span in spans], dim=1).cpu().numpy()
    tokens = {
        layer: nn.utils.rnn.pad_sequence([span[layer] for span in spans], batch_first=True).cpu()
        for layer in reading.token_layers
    }
    return Captured(means, tokens)


class _Trace:
    """Every layer's values at each token that one batch feeds back in."""

    def __init__(self, anatomy: Anatomy, components: Sequence[Component]) -> None:
        self.anatomy, self.components = anatomy, components
        self._values: dict[Component, Tensor] = {}  # each is [layers, rows, tokens, width]

    @contextmanager
    def following(self, rows: int, tokens: int) -> Iterator[Callable[[list[int]], None]]:
        """Yields what must hear which rows remain in the batch."""
        anatomy, remaining = self.anatomy, list(range(rows))
        layers, self._values = range(anatomy.shape.n_layers), {}

        def record(part: Component, layer: int, steps: Iterator[int], hidden: Tensor) -> None:
            if part not in self._values:
                self._values[part] = hidden.new_empty(len(layers), rows, tokens, hidden.shape[2])
            values = self._values[part]
            values[layer, remaining, next(steps)] = hidden[:, -1].to(values)

        with ExitStack() as stack:
            # The stream comes last, because finding another component runs the model.
            for part in sorted(self.components, key="residual".__eq__):
                hooks = {n: partial(record, part, n, iter(range(tokens))) for n in layers}
                stack.enter_context(anatomy.watching(hooks, part))
            yield partial(remaining.__setitem__, slice(None))

    def span(self, component: Component, row: int, prompt: Encoded, site: Encoded) -> Tensor:
        count = len(prompt.ids)
        return self._values[component][:, row, site.start - count : site.stop - count]
