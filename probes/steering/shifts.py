"""Control-token normalisation: what an intervention does to a target, beyond all other tokens."""

from collections.abc import Sequence

import numpy as np

from probegate.probes.arrays import Batches, Ints
from probegate.probes.deferred import Tensor, torch
from probegate.probes.errors import BrokenMeasurement
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.interventions import Steerer, Trials

_CONTROLS_PER_SIDE = 12
_LEAST_REACH = 1000  # ranks below the target that controls may come from


def measure_shifts(
    anatomy: Anatomy,
    trials: Trials,
    targets: Ints,
    controls: Sequence[int] | None = None,
    rivals: Sequence[int] = (),
) -> Batches:
    """For each trial, in nats and summed over the tokens of its prompt's target.

    `targets` is [prompts, tokens], and each prompt already ends with all of its target but the
    last token. The result holds the target's `log_probability`, its `raw` shift, `relative`
    (raw minus the controls' mean shift), `specific` (what a shift and a temperature fitted to
    tokens of nearby rank leave) and `spanned` (the same, with no reaching beyond those tokens).
    `specific_by_token` and `likeliest_by_token`, the higher log-probability of before and after,
    are not summed, and `kl` is. For the first token it also holds `named` (the mean specific shift
    of the `controls`), `logit_scale` (one over that temperature), `kl_elsewhere` and
    `logit_margin`.
    `rivals` holds another first token for each prompt. Its measures begin with `rival_`, and
    `kl_elsewhere` leaves it out too.
    """
    baseline, seen = None, None
    for chosen, done in Steerer(anatomy, trials).logits(targets.shape[1]):
        target = torch.from_numpy(targets[trials.prompt[chosen]]).to(done.logits.device)[..., None]
        rival = target.new_tensor(rivals)[trials.prompt[chosen], None, None] if rivals else None
        with torch.inference_mode():
            if baseline is None or done.unsteered is not seen:
                baseline, seen = _Baseline(done.unsteered), done.unsteered
            measures = baseline.compare(done.logits, done.rows, target, controls, rival)
        results = {name: values.cpu().numpy() for name, values in measures.items()}
        if not all(np.isfinite(values).all() for values in results.values()):
            raise BrokenMeasurement("Under steering, the model's logits hold NaN or infinity.")
        yield chosen, results | done.log


class _Baseline:
    """The unsteered distributions of a batch of prompts: [prompts, tokens, vocabulary]."""

    def __init__(self, logits: Tensor) -> None:
        self.log_p = logits.float().log_softmax(dim=2)
        self.ranking = self.log_p.argsort(dim=2, descending=True)
        self.rank = torch.empty_like(self.ranking)
        ranks = torch.arange(logits.shape[2], device=logits.device).expand_as(self.ranking)
        self.rank.scatter_(2, self.ranking, ranks)

    def compare(
        self,
        logits: Tensor,
        rows: Ints,
        target: Tensor,
        controls: Sequence[int] | None,
        rival: Tensor | None,
    ) -> dict[str, Tensor]:
        prompt = torch.from_numpy(rows).to(logits.device)[:, None, None]
        step = torch.arange(logits.shape[1], device=logits.device)[:, None]
        log_q = logits.float().log_softmax(dim=2)

        def with_neighbours(token: Tensor) -> tuple[Tensor, Tensor]:
            """Log-probabilities before, and their shifts: the token's, then its neighbours'."""
            ranks = _ranks_around(self.rank[prompt, step, token], logits.shape[2])
            tokens = torch.cat([token, self.ranking[prompt, step, ranks]], dim=2)
            before = self.log_p[prompt, step, tokens]
            return before, log_q.gather(2, tokens) - before

        before, shift = with_neighbours(target)
        after, common = before + shift, shift[..., 1:].mean(2)
        specific, spanned, slope = _beyond_line(before, shift)
        named = torch.zeros_like(specific)
        if controls is not None:
            each = [with_neighbours(torch.full_like(target, control)) for control in controls]
            common = torch.stack([moved[..., 0] for _, moved in each]).mean(0)
            named = torch.stack([_beyond_line(*pair)[0] for pair in each]).mean(0)
        others, firsts = {}, target[:, 0]
        if rival is not None:
            was, moved = (part[:, 0] for part in with_neighbours(rival.expand_as(target)))
            found = (was + moved)[:, 0], moved[:, 0], *_beyond_line(was, moved)[:2]
            names = "rival_log_probability", "rival_raw", "rival_specific", "rival_spanned"
            others, firsts = (
                dict(zip(names, found, strict=True)),
                torch.cat([firsts, rival[:, 0]], 1),
            )
        favourite = self.ranking[prompt[:, 0], 0, 0]
        margin = after[:, 0, 0] - log_q[:, 0].gather(1, favourite)[:, 0]
        return (
            {
                "log_probability": after[..., 0].sum(1),
                "raw": shift[..., 0].sum(1),
                "relative": (shift[..., 0] - common).sum(1),
                "specific": specific.sum(1),
                "spanned": spanned.sum(1),
                "named": named[:, 0],
                "specific_by_token": specific,
                "likeliest_by_token": before[..., 0].maximum(after[..., 0]),
                "logit_scale": 1 + slope[:, 0],
                "logit_margin": margin,
            }
            | self._divergences(log_q, rows, firsts)
            | others
        )

    def _divergences(self, log_q: Tensor, rows: Ints, target: Tensor) -> dict[str, Tensor]:
        """KL from the baseline, summed over the steps; and at the first, without the targets."""
        whole, elsewhere = torch.empty(2, len(rows), device=log_q.device)
        for row in np.unique(rows):
            own = torch.from_numpy(np.flatnonzero(rows == row)).to(log_q.device)
            steps = self.log_p[row].flatten()
            whole[own] = (steps - log_q[own].flatten(1)) @ steps.exp()
            p, q, token = self.log_p[row, 0].clone(), log_q[own, 0], target[own[0]]
            p[token] = q[:, token] = -1e4
            p = p.log_softmax(dim=0)
            elsewhere[own] = (p - q.log_softmax(dim=1)) @ p.exp()
        return {"kl": whole, "kl_elsewhere": elsewhere}


def _ranks_around(rank: Tensor, vocabulary: int) -> Tensor:
    """Ranks on both sides of the target's, ever more widely spaced, to span its probability."""
    spacing = torch.linspace(0, 1, _CONTROLS_PER_SIDE, device=rank.device)
    room_below = (vocabulary - 1 - rank).minimum(rank.clamp(min=_LEAST_REACH))
    above = rank - (rank.clamp(min=1) ** spacing).round().long()
    below = rank + (room_below.clamp(min=1) ** spacing).round().long()
    # A target at either end has all its controls on the other side.
    return torch.cat([above.where(rank > 0, below), below.where(room_below > 0, above)], dim=2)


def _beyond_line(before: Tensor, shift: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first token's shift less the line `shift = a + b * before` through the others; the same
    with the line held level beyond them; and b.

    The line is Siegel's, from medians, because a real lever also moves a few of the target's
    rivals, and least squares would read that as a temperature.
    """
    x, y = before[..., 1:], shift[..., 1:]
    run = x[..., None] - x[..., None, :]
    slopes = (y[..., None] - y[..., None, :]) / run.where(run.abs() > 1e-3, torch.nan)
    slope = _median(_median(slopes)).nan_to_num()[..., None]
    rest = shift - slope * before
    specific = rest[..., 0] - _median(rest[..., 1:])
    overhang = before[..., 0] - before[..., 0].clamp(x.amin(dim=-1), x.amax(dim=-1))
    return specific, specific + slope[..., 0] * overhang, slope[..., 0]


def _median(values: Tensor) -> Tensor:
    """Torch's own is the lower of the two middle values, which would tilt every line one way."""
    return (values.nanmedian(dim=-1).values - (-values).nanmedian(dim=-1).values) / 2
