"""A small non-linear probe, for many label vectors at once."""

from dataclasses import dataclass

from probegate.probes.deferred import Tensor, torch

HIDDEN_UNITS = 16
_STEPS = 150
_LEARNING_RATE = 0.3


@dataclass(frozen=True)
class MlpFit:
    basis: Tensor | None  # [problems, width, rows]: the span of the rows, where that is smaller
    inner: Tensor  # [problems, 1 + features, fits * units]; the last row is the bias
    outer: Tensor  # [problems, 1, fits, 1 + units], likewise

    def scores(self, points: Tensor) -> Tensor:
        return self.logits(self.hidden(points if self.basis is None else points @ self.basis))

    def hidden(self, points: Tensor) -> Tensor:
        """[problems, points, fits, units]"""
        values = torch.baddbmm(self.inner[:, -1:], points, self.inner[:, :-1]).relu_()
        return values.view(*values.shape[:2], -1, HIDDEN_UNITS)

    def logits(self, hidden: Tensor) -> Tensor:
        return ((hidden * self.outer[..., :-1]).sum(dim=3) + self.outer[..., -1]).mT


def fit_mlp(
    features: Tensor, labels: Tensor, weights: Tensor, c: float, steps: int | None = None
) -> MlpFit:
    """One hidden layer of ReLUs, by full-batch gradient descent on `|w|² / 2 + C · log-loss`.

    Every fit starts from the same inner weights and from zero outer ones, so real and permuted
    labels, and the two classes, are treated alike.
    """
    (n_problems, n_rows, width), n_fits = features.shape, labels.shape[1]
    basis = torch.linalg.qr(features.mT).Q if width > n_rows else None
    points = features if basis is None else features @ basis
    start = torch.randn(width + 1, HIDDEN_UNITS, generator=torch.Generator().manual_seed(0))
    start = start.to(features).expand(n_problems, -1, -1) / width**0.5
    if basis is not None:
        start = torch.cat([basis.mT @ start[:, :-1], start[:, -1:]], dim=1)
    # Steps are scaled to the features' strongest direction, which correlation can make huge.
    strongest = torch.linalg.matrix_norm(points, 2)[:, None, None] ** 2 / n_rows
    inner_rate = _LEARNING_RATE * (4 / strongest).clamp(max=1)
    outer = features.new_zeros(n_problems, 1, n_fits, HIDDEN_UNITS + 1)
    fit, decay = MlpFit(basis, start.repeat(1, 1, n_fits), outer), 1 / (c * n_rows)
    parts = [(fit.inner, inner_rate), (fit.outer, _LEARNING_RATE)]
    velocities = [torch.zeros_like(values) for values, _ in parts]
    for _ in range(steps or _STEPS):
        hidden = fit.hidden(points)
        errors = ((fit.logits(hidden).sigmoid() - labels) * weights / n_rows).mT[..., None]
        back = (errors * outer[..., :-1]).mul_(hidden > 0).flatten(2)
        gradients = [
            torch.cat([points.mT @ back, back.sum(1, keepdim=True)], dim=1),
            torch.cat([(errors * hidden).sum(1), errors.sum(1)], dim=2)[:, None],
        ]
        for (values, rate), gradient, velocity in zip(parts, gradients, velocities, strict=True):
            values.sub_(rate * velocity.mul_(0.9).add_(gradient.add_(values, alpha=decay)))
    return fit
