"""Where the cache keeps a model's activations: each row's means, and some layers' tokens."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from probegate.probes.arrays import Arrays, Floats, Ints
from probegate.probes.data.activations import Activations, Tokens
from probegate.probes.deferred import Tensor, torch
from probegate.probes.models.capture import Captured, Captures
from probegate.probes.models.rendering import Encoded
from probegate.probes.store.keys import digest
from probegate.probes.store.row_table import RowTable
from probegate.probes.store.store import Store
from probegate.probes.study.sites import Reading


class ActivationTables:
    def __init__(self, store: Store, model: object, reading: Reading) -> None:
        self._means = store.table("activations", model, reading.component, reading.deepest)
        self._tokens = {
            layer: store.table("tokens", model, reading.component, layer)
            for layer in reading.token_layers
        }
        for table in [self._means, *self._tokens.values()]:
            table.refreshed()

    def has_means_of(self, prompts: Sequence[Encoded]) -> bool:
        return not self._means.missing(_keys(prompts))

    def fill(
        self, prompts: Sequence[Encoded], compute: Callable[[list[Encoded]], Captures]
    ) -> None:
        def work(rows: list[int]) -> Iterator[int]:
            for done, captured in compute(missing := [prompts[row] for row in rows]):
                self.add([missing[row] for row in done], captured)
                yield len(done)

        self._means.share_out(
            _keys(prompts), work, "activations", "prompt", [*self._tokens.values()]
        )

    def add(self, prompts: Sequence[Encoded], captured: Captured) -> None:
        keys = _keys(prompts)
        self._means.add(keys, _by_layer(captured.means))
        for layer, table in self._tokens.items():
            values = captured.tokens[layer]
            # numpy has no bfloat16, so its bits are kept as they are.
            values = values.view(torch.int16) if values.dtype == torch.bfloat16 else values.float()
            table.add(keys, {"values": values.numpy()})

    def activations(self, prompts: Sequence[Encoded], n_layers: int, origin: str) -> Activations:
        keys, lengths = _keys(prompts), np.array([prompt.length for prompt in prompts])

        def read(layer: int) -> Floats:
            return self._means.read(keys, [str(layer)])[str(layer)]

        tokens = {
            layer: Tokens(partial(_stream, table, keys), lengths, table.fingerprint(keys))
            for layer, table in self._tokens.items()
        }
        readers = {layer: partial(read, layer) for layer in range(n_layers)}
        return Activations(dict(readers), self._means.fingerprint(keys), origin, tokens)


def _stream(table: RowTable, keys: Sequence[str], rows: Ints) -> Iterator[tuple[Ints, Tensor]]:
    for places, stored in table.stream([keys[row] for row in rows], ["values"]):
        values = torch.from_numpy(stored["values"])
        yield np.asarray(places), values.view(torch.bfloat16) if values.itemsize == 2 else values


def _keys(prompts: Sequence[Encoded]) -> list[str]:
    return [digest(prompt.ids[: prompt.stop], prompt.start) for prompt in prompts]


def _by_layer(values: Floats) -> Arrays:
    return {str(layer): by_row for layer, by_row in enumerate(values)}
