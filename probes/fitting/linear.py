"""Fitted linear probes, and the ridge geometry that their solver works in."""

from dataclasses import dataclass

import torch
from torch import Tensor

from probegate.probes.kernels import batched_linear

# Keeps the smoother positive definite in float32. It moves a logit by less than 1e-3.
_JITTER = 1e-5


@dataclass(frozen=True)
class LinearFit:
    """Many linear probes. With a basis, the coefficients are `weights @ basis`."""

    weights: Tensor  # [problems, fits, width or rows]
    intercept: Tensor  # [problems, fits]
    basis: Tensor | None = None  # [problems, rows, width]

    @property
    def coef(self) -> Tensor:
        return self.weights if self.basis is None else self.weights @ self.basis

    def scores(self, points: Tensor) -> Tensor:
        """[problems, fits, points] logits, multiplied in the cheaper order."""
        points = points.to(self.weights.dtype)
        if self.basis is not None and self.weights.shape[1] > points.shape[1]:
            products = batched_linear(self.weights, batched_linear(points, self.basis))
        else:
            products = self.coef @ points.mT
        return (products + self.intercept[..., None]).float()


class Design:
    """Training features [problems, rows, width]. Rows where `present` is 0 are padding.

    float32 is three times quicker, and does for fits that are not run to convergence.
    """

    def __init__(
        self, features: Tensor, present: Tensor, dtype: torch.dtype = torch.float64
    ) -> None:
        self.present = present.to(dtype)[..., None]
        self.n_present = self.present.sum(dim=1, keepdim=True)
        values = features.to(dtype)
        self.mean = self.present.mT @ values / self.n_present
        self.centred = (values - self.mean).mul_(self.present)
        n_rows, width = features.shape[1:]
        self.is_wide = n_rows < 2 * width  # one rows x rows product then beats two thin ones
        side = self.centred if self.is_wide else self.centred.mT
        self.gram = batched_linear(side, side)


class Ridge:
    """The inverse Hessian that a logistic fit would have if every row had the same curvature h.

    With K the Gram matrix of the rows, it acts on residuals as K (I + hK)^-1, plus the
    unpenalised intercept. One Cholesky factorisation serves every label vector.
    """

    def __init__(self, design: Design, curvature: Tensor) -> None:
        self.design = design
        self.curvature = curvature.float()  # [problems, 1, 1]
        h = self.curvature.to(design.gram.dtype)
        identity = torch.eye(design.gram.shape[1], dtype=h.dtype, device=h.device)
        self._factor = torch.linalg.cholesky(torch.addcmul(identity, h, design.gram))
        intercept = design.present / design.n_present.sqrt()
        if design.is_wide:
            self._inverse = torch.cholesky_inverse(self._factor).mT  # symmetric; now row-major
            smoother = (1 + _JITTER) * identity - self._inverse + intercept * intercept.mT
            self._smoother = (smoother / h).float().contiguous()
        else:
            whitened = torch.linalg.solve_triangular(self._factor, design.centred.mT, upper=False)
            self._thin = torch.cat([whitened, intercept.mT / h.sqrt()], dim=1).float()
            self._tall = self._thin.mT.contiguous()

    def smooth(self, residuals: Tensor) -> Tensor:
        if self.design.is_wide:
            return batched_linear(residuals, self._smoother)
        smoothed = batched_linear(batched_linear(residuals, self._thin), self._tall)
        return smoothed.addcmul_(residuals, _JITTER / self.curvature)

    def fit_from(self, duals: Tensor, logits: Tensor) -> LinearFit:
        """The probe whose training logits these are.

        `duals @ features` would do in exact arithmetic, but multiplies their rounding error by
        the largest eigenvalue of K.
        """
        design = self.design
        response = torch.addcmul(duals, self.curvature, logits).to(design.gram.dtype)
        if design.is_wide:
            weights, basis = batched_linear(response, self._inverse), design.centred
            at_mean = weights @ (basis @ design.mean.mT)
        else:
            weights, basis = (
                torch.cholesky_solve((response @ design.centred).mT, self._factor).mT,
                None,
            )
            at_mean = weights @ design.mean.mT
        mean_logit = logits.to(response.dtype) @ design.present / design.n_present
        return LinearFit(weights, (mean_logit - at_mean)[..., 0], basis)
