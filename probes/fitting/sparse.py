"""L1 logistic regression for many label vectors at once: `|w|₁ + C · log-loss`."""

from probegate.probes.deferred import Tensor, torch
from probegate.probes.errors import BrokenMeasurement
from probegate.probes.fitting.linear import LinearFit
from probegate.probes.kernels import batched_linear

_TOLERANCE = 3e-4  # on the optimality conditions, in units of the penalty
_MAX_STEPS = 20_000


def solve_sparse_logistic(
    features: Tensor, labels: Tensor, costs: Tensor, steps: int | None = None
) -> LinearFit:
    """Accelerated proximal gradients; each fit has its own step size and restarts."""
    rows = torch.cat([features, torch.ones_like(features[..., :1])], dim=2)
    columns = rows.mT.contiguous()
    penalised = torch.ones_like(rows[0, 0])
    penalised[-1] = 0
    weights = rows.new_zeros(*labels.shape[:2], rows.shape[2])
    logits = torch.zeros_like(labels)
    ahead, ahead_logits = weights, logits
    rate = (1 / costs.sum(dim=2, keepdim=True)).expand(*labels.shape[:2], 1)
    age = torch.zeros_like(rate)
    unsettled = torch.ones_like(rate, dtype=torch.bool)
    for _ in range(steps or _MAX_STEPS):
        errors = (ahead_logits.sigmoid() - labels) * costs
        target = ahead - rate * batched_linear(errors, columns)
        proposal = target - target.clamp(-rate * penalised, rate * penalised)
        move = proposal - ahead
        logit_move = batched_linear(move, rows)
        proposal_logits = ahead_logits + logit_move
        # The secant curvature along the move says whether this step size was safe.
        bend = ((proposal_logits.sigmoid() - labels) * costs - errors) * logit_move
        safe = bend.sum(2, keepdim=True) * rate <= move.square().sum(2, keepdim=True)
        unsettled &= ~(move.abs().amax(dim=2, keepdim=True) < _TOLERANCE * rate)
        if not unsettled.any():
            break
        accepted = safe & unsettled
        uphill = (move * (proposal - weights)).sum(2, keepdim=True) < 0
        age = torch.where(accepted, (age + 1) * ~uphill, age)
        momentum = age / (age + 3)
        ahead = torch.where(accepted, proposal + momentum * (proposal - weights), ahead)
        ahead_logits = torch.where(
            accepted, proposal_logits + momentum * (proposal_logits - logits), ahead_logits
        )
        weights = torch.where(accepted, proposal, weights)
        logits = torch.where(accepted, proposal_logits, logits)
        rate = rate * torch.where(unsettled, torch.where(safe, 1.1, 0.5), 1.0)
    if steps is None and unsettled.any():
        raise BrokenMeasurement("The L1 logistic fit did not converge: lower C.")
    return LinearFit(weights[..., :-1], weights[..., -1])
