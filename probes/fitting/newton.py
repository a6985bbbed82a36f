"""Exact Newton steps in float64, for the few fits too ill-conditioned for the batched solver."""

from probegate.probes.deferred import Tensor, functional, torch
from probegate.probes.errors import BrokenMeasurement
from probegate.probes.fitting.linear import Design

_TOLERANCE = 1e-3  # on the largest change in any training logit
_MAX_STEPS = 200
_HALVINGS = 30


def newton_fit(
    design: Design, by_rows: bool, labels: Tensor, costs: Tensor
) -> tuple[Tensor, Tensor]:
    """The weights (on the rows, or else on the features) and intercept of a single problem."""
    features = design.centred[0]
    to_logits = design.row_gram[0] if by_rows else features
    to_logits = torch.cat([to_logits, torch.ones_like(to_logits[:, :1])], dim=1)
    labels, costs = labels.double(), costs.double()
    penalised = torch.ones_like(to_logits[0])
    penalised[-1] = 0
    lengths = 0.5 ** torch.arange(_HALVINGS, dtype=labels.dtype, device=labels.device)

    def pull_back(by_row: Tensor) -> Tensor:
        return torch.cat([by_row if by_rows else features.T @ by_row, by_row.sum(0, True)])

    solution = torch.zeros_like(penalised)
    for _ in range(_MAX_STEPS):
        p = (to_logits @ solution).sigmoid()
        gradient = penalised * solution + pull_back((costs * (p - labels))[:, None])[:, 0]
        hessian = penalised.diag() + pull_back((costs * p * (1 - p))[:, None] * to_logits)
        step = torch.linalg.solve(hessian, gradient)
        if (to_logits @ step).abs().max() < _TOLERANCE:
            weights, intercept = (solution - step).split([len(step) - 1, 1])
            coef = weights @ features if by_rows else weights
            return weights, intercept[0] - coef @ design.mean[0, 0]
        trials = solution - lengths[:, None] * step
        logits = trials @ to_logits.T
        partner = logits - trials[:, -1:] if by_rows else trials[:, :-1]
        losses = costs * (
            labels * functional.softplus(-logits) + (1 - labels) * functional.softplus(logits)
        )
        solution = trials[(losses.sum(1) + (trials[:, :-1] * partner).sum(1) / 2).argmin()]
    raise BrokenMeasurement("The logistic fit did not converge: standardise features or lower C.")
