"""Truly greedy decoding: the largest raw logit, whatever the model's generation config says."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from probegate.probes.arrays import Floats
from probegate.probes.deferred import Tensor
from probegate.probes.errors import BrokenMeasurement
from probegate.probes.memory import backing_off
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.batching import plan_batches, shared_prefix
from probegate.probes.models.capture import recording
from probegate.probes.models.forward import Batch, Prefix
from probegate.probes.models.rendering import Encoded
from probegate.probes.study.sites import Component

TYPICAL_TOKENS = 48  # by then most rows have settled, and left their memory to the others
_COMPACT_BELOW = 0.85  # dropping finished rows copies the cache, so they go several at a time


class Trace(Protocol):
    """Keeps every layer of some components, for each token that is generated."""

    components: Sequence[Component]

    def following(
        self, rows: int, tokens: int
    ) -> AbstractContextManager[Callable[[list[int]], None]]: ...


@dataclass(frozen=True)
class Decoder:
    anatomy: Anatomy
    tokenizer: Any
    max_new_tokens: int
    is_settled: Callable[[str], bool] = lambda text: False  # more text cannot change the label
    min_new_tokens: int = 1

    def text(self, tokens: Sequence[int]) -> str:
        spoken = [token for token in tokens if token not in self.end_tokens]
        text: str = self.tokenizer.decode(spoken, clean_up_tokenization_spaces=False)
        return text

    @cached_property
    def end_tokens(self) -> set[int]:
        configured = getattr(self.anatomy.model.generation_config, "eos_token_id", None)
        ends = configured if isinstance(configured, list) else [configured]
        return {token for token in [*ends, self.tokenizer.eos_token_id] if token is not None}

    def continue_from(
        self, batch: Batch, logits: Tensor, on_compact: Callable[[list[int]], None] | None = None
    ) -> list[list[int]]:
        """Each row's new tokens, any end token included, given the logits for its first.

        `on_compact` hears which of the first rows remain whenever finished ones leave the batch.
        """
        outputs: list[list[int]] = [[] for _ in logits]
        in_batch = list(range(len(outputs)))
        running = set(in_batch)
        context = self.anatomy.shape.context_length or 1 << 30
        allowed = (context + 1 - batch.mask.sum(dim=1)).clamp(max=self.max_new_tokens).tolist()
        while True:
            best = logits.max(dim=-1)
            tokens, finite = best.indices.tolist(), best.values.isfinite().tolist()
            for row, token, is_finite in zip(in_batch, tokens, finite, strict=True):
                if row not in running:
                    continue
                if not is_finite:
                    raise BrokenMeasurement("The model's logits hold NaN or infinity.")
                outputs[row].append(token)
                count = len(outputs[row])
                if (
                    token in self.end_tokens
                    or count >= allowed[row]
                    or (count >= self.min_new_tokens and self.is_settled(self.text(outputs[row])))
                ):
                    running.remove(row)
            if not running:
                return outputs
            # A finished row must not run on past the model's last position.
            if len(running) < _COMPACT_BELOW * len(in_batch) or batch.mask.shape[1] >= context:
                kept = [index for index, row in enumerate(in_batch) if row in running]
                batch.keep(kept)
                in_batch, tokens = [in_batch[i] for i in kept], [tokens[i] for i in kept]
                if on_compact:
                    on_compact(in_batch)
            logits = batch.feed([[token] for token in tokens], logits=1)[:, 0]

    def complete(
        self, prompts: Sequence[Encoded], trace: Trace | None = None
    ) -> Iterator[tuple[list[int], list[list[int]], Floats]]:
        """Yields each batch's rows, their new tokens, and the activations at the prompts' sites."""
        prefix, limit = Prefix(self.anatomy, shared_prefix(prompts)), self.max_new_tokens
        lengths = [len(prompt.ids) for prompt in prompts]
        expected = limit if trace else min(limit, TYPICAL_TOKENS)

        def run(rows: list[int]) -> tuple[list[list[int]], Floats]:
            chosen = [prompts[row] for row in rows]
            batch, rest = prefix.start([prompt.ids for prompt in chosen], limit)
            with recording(self.anatomy, chosen) as recorded:
                logits = batch.feed(rest, logits=1)[:, 0]
            with trace.following(len(rows), limit) if trace else nullcontext() as on_compact:
                return self.continue_from(batch, logits, on_compact), recorded[0].means

        traced = len(trace.components) if trace else 0
        batches = plan_batches(self.anatomy, lengths, len(prefix.ids), expected, traced, limit)
        for rows, (tokens, activations) in backing_off(batches, run):
            yield rows, tokens, activations
