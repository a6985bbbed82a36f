"""The one interface to activations, whether they come from a model, from files or from memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from probegate.probes.arrays import Floats, Ints
from probegate.probes.errors import BrokenMeasurement
from probegate.probes.study.sites import Position, Reading, Site, span_of

if TYPE_CHECKING:
    from torch import Tensor

OVERFLOW_ADVICE = "float16 overflows in some models: use bfloat16 or float32."


@dataclass(frozen=True)
class Tokens:
    """Every token of each row's site, at one layer."""

    # For some rows, yields places among them and values [rows, tokens, width], padded with 0.
    stream: Callable[[Ints], Iterator[tuple[Ints, "Tensor"]]]
    lengths: Ints
    fingerprint: str


@dataclass(frozen=True)
class Activations:
    """A [layers, rows, width] array, at one position, that need not fit in memory."""

    readers: dict[int, Callable[[], Floats]]  # by layer number
    fingerprint: str
    origin: str
    tokens: dict[int, Tokens] = field(default_factory=dict)  # by layer number
    unread: tuple[int, ...] = ()  # rows that lack the position, and hold a stand-in

    def layer(self, number: int, rows: Ints | slice = slice(None)) -> Floats:
        with np.errstate(over="ignore"):
            values = np.array(self.readers[number]()[rows], dtype=np.float32)
        if not np.isfinite(values).all():
            broken = int((~np.isfinite(values)).any(axis=1).sum())
            raise BrokenMeasurement(
                f"{self.origin}: layer {number} holds NaN or infinity in {broken} rows. "
                + OVERFLOW_ADVICE
            )
        return values

    def constant_layers(self, among: list[int]) -> list[int]:
        return [number for number in among if ((found := self.layer(number)) == found[0]).all()]

    def of_rows(self, rows: Ints) -> Floats:
        """[layers, rows, width]"""
        return np.stack([self.layer(number, rows) for number in self.readers])


@dataclass(frozen=True)
class View:
    """Some rows at one site. They are read only when numpy asks for their values.

    Where the site is many tokens, those values are each row's mean.
    """

    activations: Activations
    site: Site
    rows: Ints

    @property
    def fingerprint(self) -> list[Any]:
        tokens = self.site.pool and [self.site.pool, self.activations.tokens[self.site.layer]]
        return [self.activations, self.site.layer, self.rows, tokens]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return self.activations.layer(self.site.layer, self.rows)

    @property
    def lengths(self) -> Ints:
        return self.activations.tokens[self.site.layer].lengths[self.rows]

    def tokens(self) -> Iterator[tuple[Ints, "Tensor"]]:
        return self.activations.tokens[self.site.layer].stream(self.rows)


Features = Floats | View  # [rows, width]


def token_view(features: Features) -> View | None:
    return features if isinstance(features, View) and features.site.pool else None


@dataclass(frozen=True)
class ActivationSource:
    layers: list[int]
    width: int
    read: Callable[[Reading], Activations]  # computes them if need be

    def at(self, position: Position) -> Activations:
        return self.read(Reading(position))

    def view(self, site: Site, rows: Ints) -> View:
        return self.views([site], rows)[0]

    def views(self, sites: Sequence[Site], rows: Ints) -> list[View]:
        """The sites differ in their layers alone, and are read in one pass."""
        found = self.read(Reading.of(sites))
        if count := int(np.isin(rows, found.unread).sum()):
            raise BrokenMeasurement(
                f"{found.origin} wrote no {span_of(sites[0].position)} in {count} of the rows that "
                "are compared. Raise max_new_tokens under [labels]."
            )
        return [View(found, site, rows) for site in sites]
