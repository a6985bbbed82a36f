"""L2 logistic regression for many label vectors at once, with scikit-learn's objective.

Preconditioned nonlinear conjugate gradients, run on the training logits. The coefficients are
`duals @ features`, so the penalty is `duals · logits / 2` and a step costs one matrix product.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from probegate.probes.arrays import Floats
from probegate.probes.fitting.linear import Design, LinearFit, Ridge
from probegate.probes.fitting.newton import newton_fit
from probegate.probes.hardware import choose_device, fitting_device

_CURVATURE = 0.04  # of p(1 - p); between a separable fit's and an uninformed fit's 0.25
_TOLERANCE = 0.005  # on the largest remaining change in any training logit
_MAX_STEPS = 100
_MAX_STRETCH = 100  # on a loss this much flatter than assumed, float32 cannot find the optimum
_TINY = 1e-30


def solve_logistic(
    design: Design, labels: Tensor, costs: Tensor, steps: int | None = None
) -> LinearFit:
    """`labels` and `costs` (C times each row's weight) are [problems, fits, rows].

    With `steps`, every fit takes that many and is not run to convergence.
    """
    mean_cost = costs.sum(dim=2, keepdim=True).mean(dim=1, keepdim=True) / design.n_present
    ridge = Ridge(design, _CURVATURE * mean_cost)
    duals, logits = torch.zeros_like(labels), torch.zeros_like(labels)
    converged = _descend(ridge, steps, labels, costs, duals, logits)
    fit = ridge.fit_from(duals, logits)
    if steps is None:
        for problem, column in (~converged).nonzero().tolist():
            exact = newton_fit(
                design, problem, labels[problem, column], costs.expand_as(labels)[problem, column]
            )
            fit.weights[problem, column], fit.intercept[problem, column] = exact
    return fit


def _descend(
    ridge: Ridge, steps: int | None, labels: Tensor, costs: Tensor, duals: Tensor, logits: Tensor
) -> Tensor:
    """Improves duals and logits in place. Returns which [problems, fits] have converged."""
    h, n_rows = ridge.curvature, ridge.design.n_present.float()
    # The weaker the penalty, the further a small error in training carries to new rows.
    tolerance = _TOLERANCE / (h / _CURVATURE).clamp(min=1) ** 1.5
    logit_step, dual_step = torch.zeros_like(logits), torch.zeros_like(logits)
    previous: tuple[Tensor, Tensor] | None = None
    unsettled = torch.ones_like(logits[..., :1], dtype=torch.bool)
    stretch = torch.ones_like(logits[..., :1])  # how far true steps exceed the preconditioner's
    for _ in range(steps or _MAX_STEPS):
        errors, curvatures = _loss_derivatives(logits, labels, costs)
        gradient = errors.add_(duals)
        smoothed = ridge.smooth(gradient)
        if steps is None:
            stretch = stretch.maximum(h * n_rows / curvatures.sum(dim=2, keepdim=True))
            unsettled &= ~(smoothed.abs().amax(dim=2, keepdim=True) * stretch < tolerance)
            if not (unsettled & (stretch < _MAX_STRETCH)).any():
                break
        size = _dot(gradient, smoothed)
        if previous is not None:  # Polak-Ribière, restarted when negative
            momentum = (size - _dot(gradient, previous[0])) / previous[1]
            momentum = momentum.clamp_(min=0) * unsettled
            logit_step.mul_(momentum)
            dual_step.mul_(momentum)
        previous = smoothed, size.clamp(min=_TINY)
        logit_step.sub_(smoothed)
        dual_step.sub_(gradient).addcmul_(h, smoothed)

        squared = logit_step.square()
        penalty_bend = _dot(dual_step, logit_step).clamp_(min=_TINY)
        length = -_dot(gradient, logit_step) / (penalty_bend + _dot(curvatures, squared))
        # Far from the optimum a Newton step can overshoot without bound.
        longest = 20 / squared.amax(dim=2, keepdim=True).clamp_(min=_TINY).sqrt_()
        length = length.clamp_(-longest, longest)
        if steps is None:  # a second Newton step along the same line
            ahead = logits.addcmul(length, logit_step)
            errors, curvatures = _loss_derivatives(ahead, labels, costs)
            slope = _dot(errors.add_(duals), logit_step) + length * penalty_bend
            correction = slope / (penalty_bend + _dot(curvatures, squared)) / length
            length *= (1 - correction.nan_to_num_()).clamp_(0.1, 3) * unsettled
            stretch = stretch.maximum(length)
        logits.addcmul_(length, logit_step)
        duals.addcmul_(length, dual_step)
    return (~unsettled & (stretch < _MAX_STRETCH))[..., 0]


def _loss_derivatives(logits: Tensor, labels: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
    probabilities = logits.sigmoid()
    errors = (probabilities - labels).mul_(costs)
    return errors, probabilities.addcmul_(probabilities, probabilities, value=-1).mul_(costs)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=2, keepdim=True)


@dataclass(frozen=True)
class LogisticFits:
    coef: Floats  # [fits, width]
    intercept: Floats  # [fits]


def fit_logistic(
    X: ArrayLike, Y: ArrayLike, C: float = 1.0, *, device: str | None = None
) -> LogisticFits:
    """One fit of `X` [n, d] for each column of the 0/1 labels `Y` [n, m].

    Each minimises `|w|² / 2 + C · log-loss` with a free intercept, as scikit-learn does.
    """
    where = fitting_device(choose_device(device))
    features = torch.tensor(np.asarray(X, dtype=np.float64), device=where)
    labels = torch.tensor(np.asarray(Y, dtype=np.float32), device=where)
    labels = labels[:, None] if labels.ndim == 1 else labels
    if features.ndim != 2 or labels.ndim != 2 or len(features) != len(labels):
        shapes = f"{list(features.shape)} and {list(labels.shape)}"
        raise ValueError(f"X must be [n, d] and Y [n, m], but they are {shapes}")
    if not (features.numel() and labels.numel() and features.isfinite().all()):
        raise ValueError("X and Y must not be empty, and X must hold no NaN or infinity")
    if not ((labels == 0) | (labels == 1)).all():
        raise ValueError("Y must hold only 0 and 1")
    if (single := (labels == labels[0]).all(dim=0)).any():
        raise ValueError(f"column {int(single.int().argmax())} of Y holds a single class")
    if not 0 < C < np.inf:
        raise ValueError(f"C must be positive and finite, not {C}")
    columns = labels.T.contiguous()[None]
    present = torch.ones_like(columns[:, 0])
    fit = solve_logistic(Design(features[None], present), columns, C * present[:, None])
    return LogisticFits(fit.coef[0].cpu().numpy(), fit.intercept[0].cpu().numpy())
