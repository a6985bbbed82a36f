"""Activations of a model in memory, with no study and no cache."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from probegate.probes.arrays import Floats
from probegate.probes.data.activations import OVERFLOW_ADVICE
from probegate.probes.data.prompts import as_prompt
from probegate.probes.errors import StudyError
from probegate.probes.hardware import exact_arithmetic
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.answering import Answerer
from probegate.probes.models.capture import Captured, capture
from probegate.probes.models.rendering import Encoded, Renderer
from probegate.probes.models.shortcuts import dropped_shortcuts, vetted
from probegate.probes.study.claims import NewTokens
from probegate.probes.study.sites import Component, EachOf, Position, Reading, span_of
from probegate.probes.study.template import Template


@exact_arithmetic()
def extract(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Any],
    *,
    position: Any = "last",
    component: str = "residual",
    pool: str | None = None,
    columns: Mapping[str, Sequence[str]] | None = None,
    max_new_tokens: int = 128,
    last_layer: int | None = None,
    **template: Any,
) -> Any:
    """A float32 array [blocks + 1, prompts, width], with the chat template applied.

    A prompt is a string or a list of messages. `position` and `component` are as in a study file,
    and `template` takes its `chat`, `system_prompt`, `prefill` and `template_args`. `columns` holds
    each prompt's text for a position that names a column. A position with `each` gives a list with
    an array [blocks + 1, tokens, width] for each prompt, unless `pool` is "mean". With
    `last_layer`, the model is run and the result is given only up to that layer.
    """
    if isinstance(prompts, str):
        raise TypeError("prompts must be a list of prompts, not one string")
    keys = TypeAdapter(tuple[Position, Component, NewTokens])
    site, part, limit = keys.validate_python((position, component, max_new_tokens))
    if pool is not None and (pool != "mean" or not isinstance(site, EachOf)):
        raise StudyError('here pool can only be "mean", with each: other pools need a probe')
    anatomy = Anatomy(model)
    shape, is_each = anatomy.shape, isinstance(site, EachOf) and pool is None
    if last_layer not in (None, *range(shape.n_layers)):
        raise StudyError(f"last_layer must be from 0 to {shape.n_layers - 1}, not {last_layer!r}")
    layers = Reading(deepest=last_layer).layers(shape.n_layers)
    reading = Reading(site, part, tuple(layers) * is_each, last_layer)
    renderer = Renderer(tokenizer, Template(**template), shape.context_length)
    places = [f"prompts[{row}]" for row in range(len(prompts))]
    found: Any = np.empty((len(prompts), len(layers), shape.width), np.float32)
    found = [None] * len(prompts) if is_each else found
    if places:
        chats = list(map(as_prompt, prompts, places))
        encoded = renderer.encode(chats, site, places, columns)
        with anatomy.evaluating():
            if dropped := dropped_shortcuts(anatomy := vetted(model)):
                warnings.warn(dropped, stacklevel=3)
            asked = [row for row, each in enumerate(encoded) if each.is_empty]
            marks = renderer.reasoning_after([chats[i] for i in asked], [places[i] for i in asked])
            answerer = Answerer(tokenizer, limit, marks)
            for rows, sites, batch in _batches(anatomy, answerer, encoded, reading):
                if not np.isfinite(batch.means).all():
                    raise StudyError(f"The activations hold NaN or infinity. {OVERFLOW_ADVICE}")
                for index, (row, each) in enumerate(zip(rows, sites, strict=True)):
                    found[row] = _tokens(batch, index, each) if is_each else batch.means[:, index]
                    if part != "residual":  # no block has added anything yet
                        found[row][0] = 0
    return found if is_each else found.swapaxes(0, 1)


def _batches(
    anatomy: Anatomy, answerer: Answerer, prompts: list[Encoded], reading: Reading
) -> Iterator[tuple[list[int], list[Encoded], Captured]]:
    supplied, waiting = (
        np.flatnonzero([p.is_empty is side for p in prompts]) for side in (False, True)
    )
    for rows, batch in capture(anatomy, [prompts[row] for row in supplied], reading):
        yield supplied[rows].tolist(), [prompts[row] for row in supplied[rows]], batch
    if len(waiting):
        span, limit = span_of(reading.position), answerer.max_new_tokens
        for done in answerer.read(anatomy, [prompts[row] for row in waiting], [reading]):
            for row, generated in zip(waiting[done.rows], done.generated, strict=True):
                if answerer.site(prompts[row], generated, span).is_empty:
                    raise StudyError(f"prompts[{row}]: in {limit} tokens the model wrote no {span}")
            yield waiting[done.rows].tolist(), *done.found[reading]


def _tokens(batch: Captured, index: int, site: Encoded) -> Floats:
    by_layer = [batch.tokens[layer][index, : site.length] for layer in sorted(batch.tokens)]
    return np.stack([values.float().numpy() for values in by_layer])
