"""L2 logistic regression for many label vectors at once, with scikit-learn's objective."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from probegate.probes.arrays import Floats
from probegate.probes.deferred import Tensor, functional, torch
from probegate.probes.fitting.descent import descend
from probegate.probes.fitting.linear import Design, LinearFit
from probegate.probes.fitting.newton import newton_fit
from probegate.probes.fitting.spaces import CURVATURE, FeatureSpace, RowSpace
from probegate.probes.hardware import choose_device, exact_arithmetic, fitting_device

# Bounds on the Hessian's condition number. Beyond them it is factorised in float64.
_ACCURATE_IN_FLOAT32, _DEFINITE_IN_FLOAT32 = 2e4, 2e5


def solve_logistic(
    features: Tensor,
    present: Tensor,
    labels: Tensor,
    costs: Sequence[Tensor],
    steps: int | None = None,
    penalties: Tensor | None = None,
) -> list[LinearFit]:
    """One set of fits for each of `costs`: C times each row's weight.

    `features` is [problems, rows, width], and `present` is 0 on rows that are padding. `labels` and
    each of `costs` are [problems, fits, rows], and `penalties` [problems, fits, width]. With
    `steps`, every fit takes that many and is not run to convergence.
    """
    n_rows, width = features.shape[1:]
    n_present = present.sum(dim=1)[:, None, None]
    curvatures = [CURVATURE * cost.sum(2, keepdim=True).mean(1, True) / n_present for cost in costs]
    # One rows x rows product beats three narrower ones, unless there are too few to matter.
    by_rows = penalties is None and n_rows < (2 * width if labels.shape[1] > 8 else width)
    condition = float((torch.stack(curvatures) * _strongest_variation(features)).max())
    is_mild = condition < (_ACCURATE_IN_FLOAT32 if by_rows and not steps else _DEFINITE_IN_FLOAT32)
    design = Design(features, present, torch.float32 if is_mild else torch.float64)
    with_intercept = functional.pad(
        labels.new_ones(1, 1, width) if penalties is None else penalties, (0, 1)
    )

    def solve(cost: Tensor, h: Tensor) -> LinearFit:
        space = RowSpace(design, h) if by_rows else FeatureSpace(design, h)
        point, converged = descend(space, labels, cost, with_intercept, steps)
        fit = space.fit_at(point)
        for index in map(tuple, (~converged).nonzero().tolist() if steps is None else []):
            problem = slice(index[0], index[0] + 1)
            scales = 1 if penalties is None else penalties[index].rsqrt()
            exact = Design(features[problem] * scales, present[problem], torch.float64)
            weights, fit.intercept[index] = newton_fit(
                exact, by_rows, labels[index], cost.expand_as(labels)[index]
            )
            fit.weights[index] = weights * scales
        return fit

    return list(map(solve, costs, curvatures))


def _strongest_variation(features: Tensor) -> Tensor:
    """[problems, 1, 1]: about the largest eigenvalue of the Gram matrix, by power iteration."""
    longest = torch.linalg.vector_norm(features, dim=2).argmax(dim=1)
    rows = features[range(len(features)), longest, None] @ features.mT
    for _ in range(2):
        rows = (
            functional.normalize(functional.normalize(rows, dim=2) @ features, dim=2) @ features.mT
        )
    return rows.square().sum(dim=2, keepdim=True)


@dataclass(frozen=True)
class LogisticFits:
    coef: Floats  # [fits, width]
    intercept: Floats  # [fits]


@exact_arithmetic()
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
    mean = features.mean(dim=0)  # float32 can then hold what is left
    (fit,) = solve_logistic((features - mean)[None], present, columns, [C * present[:, None]])
    coef = fit.coef[0].double()
    return LogisticFits(coef.cpu().numpy(), (fit.intercept[0] - coef @ mean).cpu().numpy())
