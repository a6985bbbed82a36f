"""Preconditioned nonlinear conjugate gradients on the logistic loss, for many fits at once."""

from dataclasses import dataclass
from typing import Any

from probegate.probes.deferred import Tensor, torch
from probegate.probes.fitting.spaces import CURVATURE, Space

_TOLERANCE = 0.005  # on the largest remaining change in any logit
_MAX_STEPS = 150
_MAX_STRETCH = 100  # on a loss this much flatter than assumed, float32 cannot find the optimum
_LONGEST_STEP = 20  # in any logit; far from the optimum a Newton step can overshoot without bound
_COMPACT_BELOW = 0.85  # dropping settled fits copies the others, so they go several at a time
_TINY = 1e-30


@dataclass
class _Fits:
    """The fits that are still moving. Every tensor is [problems, fits, ...], or broadcasts so."""

    labels: Tensor
    costs: Tensor
    penalties: Tensor
    point: list[Tensor]
    step: list[Tensor]
    last_uphill: Tensor
    last_size: Tensor
    unsettled: Tensor
    stretch: Tensor  # how far true steps exceed the preconditioner's

    def only(self, fits: Tensor) -> "_Fits":
        def chosen(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(chosen, value))
            return value if value.shape[1] == 1 else value.index_select(1, fits)

        return _Fits(*map(chosen, vars(self).values()))


def descend(
    space: Space, labels: Tensor, costs: Tensor, penalties: Tensor, steps: int | None
) -> tuple[list[Tensor], Tensor]:
    """The point reached, and which [problems, fits] have converged."""
    point, ones = space.origin(labels), torch.ones_like(labels[..., :1])
    step = space.origin(labels)
    stretch = ones / penalties[..., :-1].amin(dim=2, keepdim=True).clamp(max=1)
    never = ones * torch.inf
    fits = _Fits(labels, costs, penalties, point, step, step[1], never, ones > 0, stretch)
    numbers = torch.arange(labels.shape[1], device=labels.device)
    converged = torch.zeros_like(fits.unsettled)

    def hand_in() -> None:
        converged[:, numbers] = ~fits.unsettled & (fits.stretch < _MAX_STRETCH)
        for whole, part in zip(point, fits.point, strict=True):
            if whole is not part:
                whole.index_copy_(1, numbers, part)

    for _ in range(steps or _MAX_STEPS):
        _advance(space, fits, until_settled=steps is None)
        if steps is None:
            moving = (fits.unsettled & (fits.stretch < _MAX_STRETCH)).any(dim=0).nonzero()[:, 0]
            if len(moving) == 0:
                break
            if len(moving) < _COMPACT_BELOW * len(numbers) and len(numbers) > 16:
                hand_in()
                fits, numbers = fits.only(moving), numbers[moving]
    hand_in()
    return point, converged[..., 0]


def _advance(space: Space, fits: _Fits, until_settled: bool) -> None:
    point, step, h = fits.point, fits.step, space.curvature
    probabilities = point[-1].sigmoid()
    errors = (probabilities - fits.labels).mul_(fits.costs)
    curvatures = probabilities.addcmul_(probabilities, probabilities, value=-1).mul_(fits.costs)
    gradient = space.gradient(errors).add_(point[0])
    uphill = space.uphill(gradient, fits.penalties)
    if until_settled:
        assumed = h * space.design.n_present.float()
        fits.stretch = fits.stretch.maximum(assumed / curvatures.sum(dim=2, keepdim=True))
        # The weaker the penalty, the further a small error in training carries to new rows.
        tolerance = _TOLERANCE / (h / CURVATURE).clamp(min=1) ** 1.5
        fits.unsettled &= ~(_largest(uphill[-1]) * fits.stretch < tolerance)

    size = _dot(gradient, uphill[1])
    momentum = (size - _dot(gradient, fits.last_uphill)) / fits.last_size  # Polak-Ribière
    momentum = momentum.clamp_(min=0) * fits.unsettled
    fits.last_uphill, fits.last_size = uphill[1], size.clamp(min=_TINY)
    for part, change in zip(step, uphill, strict=True):
        torch.addcmul(change, momentum, part, out=part)

    bend = _dot(step[0], step[1]).clamp_(min=_TINY) + _dot(curvatures.mul_(step[-1]), step[-1])
    longest = _LONGEST_STEP / _largest(step[-1]).clamp_(min=_TINY)
    length = (_dot(gradient, step[1]) / bend).clamp_(-longest, longest).mul_(fits.unsettled)
    fits.stretch = fits.stretch.maximum(length)
    for part, change in zip(point, step, strict=True):
        part.addcmul_(length, change, value=-1)


def _largest(values: Tensor) -> Tensor:
    return values.amax(dim=2, keepdim=True).maximum(-values.amin(dim=2, keepdim=True))


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=2, keepdim=True)
