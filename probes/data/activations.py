"""The one interface to activations, whether they come from a model, from files or from memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from probegate.probes.arrays import Floats, Ints
from probegate.probes.errors import BrokenMeasurement
from probegate.probes.study.sites import Position, Site


@dataclass(frozen=True)
class Activations:
    """A [layers, rows, width] array, at one position, that need not fit in memory."""

    readers: dict[int, Callable[[], Floats]]  # by layer number
    fingerprint: str
    origin: str

    def layer(self, number: int, rows: Ints | slice = slice(None)) -> Floats:
        with np.errstate(over="ignore"):
            values = np.array(self.readers[number]()[rows], dtype=np.float32)
        if not np.isfinite(values).all():
            broken = int((~np.isfinite(values)).any(axis=1).sum())
            raise BrokenMeasurement(
                f"{self.origin}: layer {number} holds NaN or infinity in {broken} rows. "
                "float16 overflows in some models: use bfloat16 or float32."
            )
        return values


@dataclass(frozen=True)
class View:
    """Some rows at one site. They are read only when numpy asks for their values."""

    activations: Activations
    site: Site
    rows: Ints

    @property
    def fingerprint(self) -> list[Any]:
        return [self.activations, self.site.layer, self.rows]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return self.activations.layer(self.site.layer, self.rows)


Features = Floats | View  # [rows, width]


@dataclass(frozen=True)
class ActivationSource:
    layers: list[int]
    width: int
    at: Callable[[Position], Activations]  # computes them if need be

    def view(self, site: Site, rows: Ints) -> View:
        return View(self.at(site.position), site, rows)
