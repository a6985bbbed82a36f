"""Fitted linear probes, and the features that they are fitted on."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from probegate.probes.deferred import Tensor, torch
from probegate.probes.kernels import batched_linear


@dataclass(frozen=True)
class LinearFit:
    """Many linear probes. With a basis, the coefficients are `weights @ basis`."""

    weights: Tensor  # [problems, fits, width or rows]
    intercept: Tensor  # [problems, fits]
    basis: Tensor | None = None  # [problems, rows, width]

    @property
    def coef(self) -> Tensor:
        return self.weights if self.basis is None else batched_linear(self.weights, self.basis.mT)

    def scores(self, points: Tensor) -> Tensor:
        """[problems, fits, points] logits, multiplied in the cheaper order."""
        points = points.to(self.weights.dtype)
        if self.basis is not None and self.weights.shape[1] > points.shape[1]:
            products = batched_linear(self.weights, batched_linear(points, self.basis))
        else:
            products = self.coef @ points.mT
        return (products + self.intercept[..., None]).float()


class Design:
    """Training features [problems, rows, width]. Rows where `present` is 0 are padding."""

    def __init__(self, features: Tensor, present: Tensor, dtype: torch.dtype) -> None:
        self.present = present.to(dtype)[..., None]
        self.n_present = self.present.sum(dim=1, keepdim=True)
        values = features.to(dtype)
        self.mean = self.present.mT @ values / self.n_present
        self.centred = (values - self.mean).mul_(self.present)

    @cached_property
    def row_gram(self) -> Tensor:
        return batched_linear(self.centred, self.centred)

    @cached_property
    def feature_gram(self) -> Tensor:
        return batched_linear(self.centred.mT, self.centred.mT)
