"""Do capture, decoding and steering on this model equal plain passes, one prompt at a time?"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

import numpy as np

from probegate.probes.arrays import Arrays, Floats, Ints, gathered, unit
from probegate.probes.data.prompts import as_prompt
from probegate.probes.deferred import torch
from probegate.probes.errors import StudyError
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.answering import Answerer
from probegate.probes.models.batching import plan_batches, shared_prefix
from probegate.probes.models.capture import Captured, capture
from probegate.probes.models.forward import Prefix
from probegate.probes.models.generation import Decoder
from probegate.probes.models.interventions import Mode, Trials
from probegate.probes.models.reference import (
    allowed_error,
    centred,
    jittering,
    plain_logits,
    reference_capture,
    relative_error,
)
from probegate.probes.models.rendering import Encoded, Renderer
from probegate.probes.models.steered_text import first_logits, padded, steered_completions
from probegate.probes.study.sites import Component, EachOf, Reading

# They start alike and differ in length, so that a shared prefix is followed by padding.
_PROMPTS = [
    "Please name a colour.",
    "Please explain, in a few plain words, why the sea is salty while most lakes are not.",
    "Please count to ten, slowly.",
    "Please write a line about autumn rain on a tin roof.",
]
_NEW_TOKENS = 4
_LONGEST = 10_000
AUDITED_TOKENS = 64


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float
    allowed: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.allowed

    @property
    def decoding_fault(self) -> str:
        return (
            f"Decoding chose tokens that a plain forward pass would not: they fall short of its "
            f"best by {self.error:.1e}, where {self.allowed:.1e} is allowed."
        )


def compare_with_plain_passes(anatomy: Anatomy, renderer: Renderer) -> Iterator[Comparison]:
    prompts = renderer.encode([as_prompt(text, text) for text in _PROMPTS], "last", _PROMPTS)
    comparison, plain = _compare_capture("capture", anatomy, prompts)
    yield comparison
    # Positions such as a keyword or an answer: a token or a span that ends before its prompt does.
    inner = [
        Encoded(p.ids, len(p.ids) // 2, len(p.ids) // 2 + 1 + i % 2) for i, p in enumerate(prompts)
    ]
    yield _compare_capture("capture inside the prompt", anatomy, inner)[0]
    every = Reading(EachOf(each="answer"), token_layers=tuple(range(anatomy.shape.n_layers)))
    rows, captured = next(capture(anatomy, inner, every))
    yield _compare_tokens("capture of each token", anatomy, [inner[i] for i in rows], captured)
    answerer = Answerer(renderer.tokenizer, _NEW_TOKENS, renderer.reasoning)
    for done in answerer.read(anatomy, prompts, [every]):
        if every in done.found:
            yield _compare_tokens("capture of its own answer", anatomy, *done.found[every])
            break
    with suppress(StudyError):  # a study that names a component would be refused
        for part in ("attention", "mlp"):
            yield _compare_capture(f"capture of the {part} output", anatomy, inner, part)[0]

    decoder = Decoder(anatomy, renderer.tokenizer, _NEW_TOKENS)
    yield from _compare_labels("labels", decoder, prompts)
    shape = anatomy.shape
    for limit in sorted({limit for limit in (shape.window, shape.switch) if limit}):
        if limit + 8 + _NEW_TOKENS <= min(shape.context_length or _LONGEST, _LONGEST):
            # One is short, one crosses the limit while it generates, and one starts beyond it.
            filler = prompts[1].ids * (limit // len(prompts[1].ids) + 2)
            long = [
                Encoded(filler[:n], n - 1, n) for n in (min(8, limit // 2), limit - 1, limit + 8)
            ]
            yield _compare_capture(f"capture past {limit:,} tokens", anatomy, long)[0]
            yield from _compare_labels(f"labels past {limit:,} tokens", decoder, long)

    layer, each = anatomy.shape.n_layers // 2, np.arange(len(prompts))
    sizes = np.linalg.norm(plain[layer], axis=1)
    vectors = unit(plain[layer] - np.roll(plain[layer], 1, axis=0))  # the kind that studies find
    for mode in get_args(Mode):
        scale = np.ones_like(sizes) if mode == "ablation" else sizes
        trials = Trials(prompts, (layer,), mode, vectors, each, each, scale)
        written = gathered(steered_completions(decoder, trials))["tokens"]
        steered = _Plain(anatomy, prompts, [row[row >= 0].tolist() for row in written], trials)
        yield steered.greedy(f"steering, {mode}: tokens")
        for path, logits in first_logits(decoder, trials).items():
            yield steered.logits(f"steering, {mode}: {path} logits", list(logits[:, None]))


def _compare_labels(
    name: str, decoder: Decoder, prompts: Sequence[Encoded]
) -> Iterator[Comparison]:
    found = gathered(
        (rows, {"": padded(new, _NEW_TOKENS)}) for rows, new, _ in decoder.complete(prompts)
    )
    tokens = [row[row >= 0].tolist() for row in found[""]]
    plain = _Plain(decoder.anatomy, prompts, tokens)
    yield plain.greedy(f"{name}: tokens")
    yield plain.logits(f"{name}: cached logits", _cached_logits(decoder.anatomy, prompts, tokens))


def _compare_capture(
    name: str, anatomy: Anatomy, prompts: Sequence[Encoded], component: Component = "residual"
) -> tuple[Comparison, Floats]:
    batches = capture(anatomy, prompts, Reading(component=component))
    captured = gathered((rows, {"all": each.means.swapaxes(0, 1)}) for rows, each in batches)["all"]
    reference = reference_capture(anatomy, prompts, component)
    return _worst_layer(name, captured.swapaxes(0, 1), reference), reference["plain"]


def _compare_tokens(
    name: str, anatomy: Anatomy, prompts: Sequence[Encoded], captured: Captured
) -> Comparison:
    """At the last token of each row's site."""
    ends = [Encoded(prompt.ids, prompt.stop - 1, prompt.stop) for prompt in prompts]
    places = range(len(prompts)), [prompt.length - 1 for prompt in prompts]
    values = torch.stack([tokens[places].float() for tokens in captured.tokens.values()])
    return _worst_layer(name, values.numpy(), reference_capture(anatomy, ends))


def _worst_layer(name: str, values: Floats, reference: Arrays) -> Comparison:
    errors = relative_error(values, reference["plain"])
    allowed = allowed_error(reference["jittered"], reference["plain"])
    worst = int((errors / allowed).argmax())
    return Comparison(name, float(errors[worst]), float(allowed[worst]))


def compare_decoding(
    anatomy: Anatomy, prompts: Sequence[Encoded], tokens: Ints, trials: Trials | None = None
) -> Comparison:
    """Whether plain passes with no cache would have chosen these tokens, padded with -1, too."""
    outputs = [row[row >= 0][:AUDITED_TOKENS].tolist() for row in tokens]
    return _Plain(anatomy, prompts, outputs, trials).greedy("decoding")


class _Plain:
    """The logits that plain passes give for each of the tokens that the fast path chose."""

    def __init__(
        self,
        anatomy: Anatomy,
        prompts: Sequence[Encoded],
        tokens: Sequence[list[int]],
        trials: Trials | None = None,
    ) -> None:
        def passes() -> list[Floats]:
            return [
                plain_logits(anatomy, prompt, new[:-1], trials and trials.only([row]))
                for row, (prompt, new) in enumerate(zip(prompts, tokens, strict=True))
            ]

        self._tokens, self._logits = np.concatenate(tokens), passes()
        with jittering(anatomy):
            self._allowed = float(allowed_error(np.vstack(passes()), np.vstack(self._logits)))

    def logits(self, name: str, fast: Sequence[Floats]) -> Comparison:
        plain = [mine[: len(theirs)] for mine, theirs in zip(self._logits, fast, strict=True)]
        error = float(relative_error(np.vstack(fast), np.vstack(plain)))
        return Comparison(name, error, self._allowed)

    def greedy(self, name: str) -> Comparison:
        """Rounding may break a near tie either way, so a token need only be that near the best."""
        logits = np.vstack(self._logits)
        shortfall = logits.max(axis=1) - logits[range(len(logits)), self._tokens]
        typical = np.sqrt(np.square(logits).mean(axis=1))
        return Comparison(name, float((shortfall / typical).max()), 2 * self._allowed)


def _cached_logits(
    anatomy: Anatomy, prompts: Sequence[Encoded], tokens: Sequence[list[int]]
) -> list[Floats]:
    prefix, found = Prefix(anatomy, shared_prefix(prompts)), dict[int, Floats]()
    lengths = [len(prompt.ids) for prompt in prompts]
    for rows in plan_batches(anatomy, lengths, len(prefix.ids), _NEW_TOKENS):
        batch, fed = prefix.start([prompts[row].ids for row in rows], _NEW_TOKENS)
        steps = []
        for step in range(_NEW_TOKENS):
            steps.append(batch.feed(fed, logits=1))
            fed = [tokens[row][step : step + 1] or [0] for row in rows]
        found |= dict(zip(rows, centred(torch.cat(steps, dim=1)), strict=True))
    return [found[row][: len(new)] for row, new in enumerate(tokens)]
