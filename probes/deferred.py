"""Torch, imported at its first use. A command that only reads a study never waits for it."""

from typing import TYPE_CHECKING, Any

from probegate.probes.startup import imported_on_use

__all__ = ["Tensor", "functional", "nn", "torch"]

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn
    from torch.nn import functional
else:
    torch, nn, functional = map(imported_on_use, ["torch", "torch.nn", "torch.nn.functional"])
    Tensor = Any  # for annotations only: the class is torch.Tensor
