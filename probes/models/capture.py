"""Reads the layers at each prompt's site."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from probegate.probes.arrays import Floats
from probegate.probes.deferred import Tensor, nn, torch
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.forward import Batch, Tokens
from probegate.probes.models.prefix_tree import PrefixTree
from probegate.probes.models.rendering import Encoded
from probegate.probes.study.sites import Reading

_LAST_TOKEN = Reading()


@dataclass(frozen=True)
class Captured:
    means: Floats  # [layers, rows, width]
    tokens: dict[int, Tensor]  # by layer, [rows, tokens, width] in the model's dtype, padded with 0


Captures = Iterator[tuple[list[int], Captured]]  # each batch's row numbers, and its activations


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


def _read_tokens(hidden: Tensor, prompts: Sequence[Encoded]) -> Tensor:
    chosen = hidden[site_mask(prompts, hidden)[..., 0]]
    return nn.utils.rnn.pad_sequence(
        list(chosen.split([p.length for p in prompts])), batch_first=True
    ).cpu()


@contextmanager
def recording(
    anatomy: Anatomy, prompts: Sequence[Encoded], reading: Reading = _LAST_TOKEN
) -> Iterator[list[Captured]]:
    """For the pass that feeds the prompts. Afterwards, the list holds what it saw."""
    means: dict[int, Tensor] = {}
    tokens: dict[int, Tensor] = {}

    def record(layer: int, hidden: Tensor) -> None:
        means[layer] = read_site(hidden, prompts)
        if layer in reading.token_layers:
            tokens[layer] = _read_tokens(hidden, prompts)

    layers, result = reading.layers(anatomy.shape.n_layers), list[Captured]()
    readers = {layer: partial(record, layer) for layer in layers}
    with anatomy.watching(readers, reading.component), anatomy.stopping_after(reading.deepest):
        yield result
    stacked = torch.stack([means[layer].to(means[0].device) for layer in layers])
    result.append(Captured(stacked.cpu().numpy(), tokens))


def capture(
    anatomy: Anatomy, prompts: Sequence[Encoded], reading: Reading = _LAST_TOKEN
) -> Captures:
    prompts = [p.up_to_site() if anatomy.allows("sharing", len(p.ids)) else p for p in prompts]

    def feed(rows: list[int], batch: Batch, tokens: list[Tokens]) -> Captured:
        with recording(anatomy, [prompts[row] for row in rows], reading) as recorded:
            batch.feed(tokens)
        return recorded[0]

    return iter(PrefixTree(anatomy, prompts, feed))
