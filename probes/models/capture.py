"""Reads the residual stream of every layer at each prompt's site."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from probegate.probes.arrays import Floats
from probegate.probes.data.prompts import as_prompt
from probegate.probes.hardware import exact_arithmetic
from probegate.probes.memory import backing_off
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.batching import plan_batches, shared_prefix
from probegate.probes.models.forward import Prefix
from probegate.probes.models.rendering import Encoded, Renderer
from probegate.probes.study.sites import Position
from probegate.probes.study.template import Template


def site_mask(prompts: Sequence[Encoded], hidden: Tensor) -> Tensor:
    """[rows, tokens, 1]: each row's site. Rows end together, so sites count from the end."""
    bounds = [[prompt.start - len(prompt.ids), prompt.stop - len(prompt.ids)] for prompt in prompts]
    first, stop = torch.tensor(bounds).T[..., None]
    offsets = torch.arange(-hidden.shape[1], 0)
    inside: Tensor = (offsets >= first) & (offsets < stop)
    return inside.to(hidden.device)[..., None]


def read_site(hidden: Tensor, prompts: Sequence[Encoded]) -> Tensor:
    """The float32 mean over each row's site."""
    ending = hidden[:, min(prompt.start - len(prompt.ids) for prompt in prompts) :]
    inside = site_mask(prompts, ending)
    return ending.float().masked_fill(~inside, 0).sum(1) / inside.sum(1)


@contextmanager
def recording(anatomy: Anatomy, prompts: Sequence[Encoded]) -> Iterator[dict[int, Tensor]]:
    """Fills a dict with each layer's [rows, width] during the pass that feeds the prompts."""
    recorded: dict[int, Tensor] = {}

    def record(layer: int, hidden: Tensor) -> None:
        recorded[layer] = read_site(hidden, prompts)

    with anatomy.hooked({layer: partial(record, layer) for layer in range(anatomy.shape.n_layers)}):
        yield recorded


def stacked(recorded: dict[int, Tensor]) -> Floats:
    device = recorded[0].device
    return torch.stack([recorded[layer].to(device) for layer in sorted(recorded)]).cpu().numpy()


def capture(anatomy: Anatomy, prompts: Sequence[Encoded]) -> Iterator[tuple[list[int], Floats]]:
    """Yields each batch's row numbers and its activations [layers, rows, width]."""
    prompts = [prompt.up_to_site() for prompt in prompts]
    prefix = Prefix(anatomy, shared_prefix(prompts))

    def run(rows: list[int]) -> Floats:
        chosen = [prompts[row] for row in rows]
        batch, rest = prefix.start([prompt.ids for prompt in chosen], room=0)
        with recording(anatomy, chosen) as recorded:
            batch.feed(rest)
        return stacked(recorded)

    lengths = [len(prompt.ids) for prompt in prompts]
    return backing_off(plan_batches(anatomy, lengths, len(prefix.ids)), run)


@exact_arithmetic()
def extract(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Any],
    *,
    position: Any = "last",
    columns: Mapping[str, Sequence[str]] | None = None,
    **template: Any,
) -> Floats:
    """A float32 array [blocks + 1, prompts, width], with the chat template applied.

    A prompt is a string or a list of messages. `position` is as in a study file, and `template`
    takes its `chat`, `system_prompt`, `prefill` and `template_args`. `columns` holds each prompt's
    text for a position that names a column.
    """
    if isinstance(prompts, str):
        raise TypeError("prompts must be a list of prompts, not one string")
    anatomy = Anatomy(model)
    shape = anatomy.shape
    places = [f"prompts[{row}]" for row in range(len(prompts))]
    activations = np.empty((shape.n_layers, len(prompts), shape.width), dtype=np.float32)
    if not places:
        return activations
    site: Position = TypeAdapter(Position).validate_python(position)
    renderer = Renderer(tokenizer, Template(**template), shape.context_length)
    encoded = renderer.encode(list(map(as_prompt, prompts, places)), site, places, columns)
    was_training = model.training
    try:
        model.eval()
        for rows, values in capture(anatomy, encoded):
            activations[:, rows] = values
    finally:
        model.train(was_training)
    return activations
