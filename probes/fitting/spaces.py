"""The two sets of coordinates in which the logistic solver can move.

Each is preconditioned by the Hessian that a fit would have if every row had the same curvature h,
so one factorisation serves every label vector. A point, or a step, is a list of tensors
[problems, fits, ...]: first the penalty's gradient, second the position, and last the logits.
"""

from probegate.probes.deferred import Tensor, functional, torch
from probegate.probes.fitting.linear import Design, LinearFit
from probegate.probes.kernels import batched_linear, inverse_factor

CURVATURE = 0.04  # of p(1 - p); between a separable fit's and an uninformed fit's 0.25
# Keeps the smoother positive definite in float32. It moves a logit by less than 1e-3.
_JITTER = 1e-5


class RowSpace:
    """The position is the training logits themselves, so a step costs one rows x rows product.

    With K the rows' Gram matrix, the preconditioner is K (I + hK)^-1, plus the free intercept.
    Every feature has the same penalty.
    """

    def __init__(self, design: Design, curvature: Tensor) -> None:
        self.design, self.curvature = design, curvature
        h = curvature.to(design.centred.dtype)
        factor = torch.linalg.cholesky(_plus_diagonal(h * design.row_gram, 1))
        self._inverse = torch.cholesky_inverse(factor).mT  # symmetric; now row-major
        intercept = design.present / design.n_present.sqrt()
        smoother = torch.baddbmm(self._inverse, intercept, intercept.mT, beta=-1)
        self._smoother = _plus_diagonal(smoother, 1 + _JITTER).div_(h).float()

    def origin(self, labels: Tensor) -> list[Tensor]:
        return [labels.new_zeros(labels.shape) for _ in range(2)]

    def gradient(self, errors: Tensor) -> Tensor:
        return errors

    def uphill(self, gradient: Tensor, penalties: Tensor) -> list[Tensor]:
        logits = batched_linear(gradient, self._smoother)
        return [gradient.addcmul(self.curvature, logits, value=-1), logits]

    def fit_at(self, point: list[Tensor]) -> LinearFit:
        """`duals @ features` would multiply their rounding error by K's largest eigenvalue."""
        design, (duals, logits) = self.design, point
        response = torch.addcmul(duals, self.curvature, logits).to(design.centred.dtype)
        weights = batched_linear(response, self._inverse)
        mean_logit = logits.to(response.dtype) @ design.present / design.n_present
        at_mean = weights @ (design.centred @ design.mean.mT)
        return LinearFit(weights, (mean_logit - at_mean)[..., 0], design.centred)


class FeatureSpace:
    """The position is the coefficients and the intercept. `penalties` weigh the former's squares.

    Rounding in this preconditioner can slow a fit, but does not move its optimum.
    """

    def __init__(self, design: Design, curvature: Tensor) -> None:
        self.design, self.curvature = design, curvature
        h = curvature.to(design.centred.dtype)
        self._features = functional.pad(design.centred.float(), (0, 1), value=1)
        whitener = inverse_factor(_plus_diagonal(h * design.feature_gram, 1)).mT
        self._inverse = functional.pad(batched_linear(whitener, whitener).float(), (0, 1, 0, 1))
        self._inverse[:, -1:, -1:] = 1 / (h * design.n_present)

    def origin(self, labels: Tensor) -> list[Tensor]:
        widths = [self._features.shape[2]] * 2 + [labels.shape[2]]
        return [labels.new_zeros(*labels.shape[:2], width) for width in widths]

    def gradient(self, errors: Tensor) -> Tensor:
        return batched_linear(errors, self._features.mT)

    def uphill(self, gradient: Tensor, penalties: Tensor) -> list[Tensor]:
        position = batched_linear(gradient, self._inverse)
        return [position * penalties, position, batched_linear(position, self._features)]

    def fit_at(self, point: list[Tensor]) -> LinearFit:
        position = point[1].to(self.design.mean.dtype)
        coef = position[..., :-1]
        return LinearFit(coef, position[..., -1] - (coef @ self.design.mean.mT)[..., 0])


Space = RowSpace | FeatureSpace


def _plus_diagonal(matrices: Tensor, value: float) -> Tensor:
    matrices.diagonal(dim1=1, dim2=2).add_(value)
    return matrices
