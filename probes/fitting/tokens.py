"""Linear probes that score every token of a span, and pool the scores into one for the row.

Memory holds only a bounded summary of a layer. The tokens stream past, for many probes at once.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from probegate.probes.arrays import Bools, Floats, Ints, random_stream
from probegate.probes.data.activations import View
from probegate.probes.deferred import Tensor, functional, torch
from probegate.probes.fitting.held_out import as_labels, fit_unscaled, padded_rows
from probegate.probes.fitting.probes import LinearProbe
from probegate.probes.kernels import linear
from probegate.probes.study.sites import Pool

_MOST_PIECES = 1 << 14
_HELD_BYTES = 1 << 29  # a smaller layer is read from disk only once
_POOLED_ELEMENTS = 1 << 25
_ROUNDS = 4
_CHECKING_EVERY = 5  # of so many training rows, one chooses among the rounds
_SHARPNESS = 2.0  # of a soft maximum, for each standard deviation of the tokens' scores


@dataclass(frozen=True)
class TokenProbes:
    """All but `pool` may have any leading dimensions. Weights apply to unscaled activations."""

    pool: Pool
    weight: Tensor  # [..., width]
    bias: Tensor  # [...]
    query: Tensor  # [..., width]; attention is the softmax of `tokens @ query`
    is_two_sided: bool = False  # whether the score under the opposite query counts as much

    def __getitem__(self, index: Any) -> TokenProbes:
        weight, bias, query = self.weight[index], self.bias[index], self.query[index]
        return TokenProbes(self.pool, weight, bias, query, self.is_two_sided)

    def token_scores(self, tokens: Tensor) -> Tensor:
        """[rows, tokens, width] -> [rows, tokens, probes]"""
        return _products(tokens, self.weight).add_(self.bias.reshape(-1))

    def attention(self, tokens: Tensor, is_real: Tensor) -> Tensor:
        logits = _products(tokens, self.query)
        return logits.masked_fill_(~is_real[..., None], -torch.inf).softmax(dim=1)

    def scores(self, tokens: Tensor, is_real: Tensor) -> Tensor:
        """[..., rows]"""
        each = self.token_scores(tokens)
        if self.pool == "max":
            pooled = each.masked_fill_(~is_real[..., None], -torch.inf).amax(dim=1)
        else:  # the mean has a query of zeros
            shares = self.attention(tokens, is_real)
            if self.is_two_sided:  # the softmax of the opposite logits
                shares += functional.normalize(
                    is_real[..., None] / shares.clamp(min=1e-30), p=1, dim=1
                )
            pooled = each.mul_(shares).sum(dim=1)
        return pooled.T.reshape(*self.bias.shape, -1)


def _products(tokens: Tensor, vectors: Tensor) -> Tensor:
    """On a slice that is not contiguous, the fast kernel is a hundred times slower."""
    return linear(tokens, vectors.reshape(-1, tokens.shape[2]).contiguous())


class TokenLayer:
    """A view's tokens, on the device that fits."""

    def __init__(self, view: View, device: torch.device) -> None:
        self.view, self.device, self.pool = view, device, view.site.pool or "mean"
        self.means = torch.from_numpy(np.asarray(view)).to(device)
        self.lengths = view.lengths
        order = random_stream(0, "checking").permutation(len(self.lengths))
        self._is_checking = order % _CHECKING_EVERY == 0
        is_small = 4 * int(self.lengths.sum()) * self.means.shape[1] <= _HELD_BYTES
        self._held: list[tuple[Ints, Tensor, Tensor]] | None = [] if is_small else None

    def batches(self) -> Iterator[tuple[Ints, Tensor, Tensor]]:
        """Row numbers, their tokens [rows, tokens, width], and which of those are not padding."""
        if self._held:
            yield from self._held
            return
        held = []
        for rows, values in self.view.tokens():
            is_real = torch.from_numpy(np.arange(values.shape[1]) < self.lengths[rows, None])
            batch = rows, values.to(self.device).float(), is_real.to(self.device)
            held += [batch] * (self._held is not None)
            yield batch
        self._held = held or None

    def scores(self, probes: TokenProbes) -> Tensor:
        """[..., rows]"""
        return self.held_out(probes[None], np.zeros((1, len(self.means)), bool))[0]

    def held_out(self, probes: TokenProbes, trainings: Bools) -> Tensor:
        """[trainings, ..., rows], with NaN in each training's own rows."""
        found = self.means.new_full((*probes.bias.shape, len(self.means)), torch.nan)
        only = torch.ones_like(self.means[:, :1], dtype=torch.bool)
        whole = [(np.arange(len(self.means)), self.means[:, None], only)]
        for rows, tokens, is_real in whole if probes.pool == "mean" else self.batches():
            for index, training in enumerate(trainings):
                if len(tested := np.flatnonzero(~training[rows])):
                    scores = probes[index].scores(tokens[tested], is_real[tested])
                    found[index][..., rows[tested]] = scores
        return found

    @cached_property
    def _summary(self) -> tuple[Tensor, Tensor, Ints]:
        """Pieces that stand for the tokens, one token of each less its row's mean, and their rows.

        A piece is a token or, where there are too many, the mean of a run of them.
        """
        caps = np.arange(1, min(self.lengths.max(), _MOST_PIECES) + 1)
        totals = (len(self.lengths) - np.searchsorted(np.sort(self.lengths), caps)).cumsum()
        counts = self.lengths.clip(max=max(1, int((totals <= _MOST_PIECES).sum())))
        starts = counts.cumsum() - counts
        pieces, singles = self.means.new_empty(2, counts.sum(), self.means.shape[1])
        for rows, tokens, is_real in self.batches():
            piece = np.arange(tokens.shape[1]) * counts[rows, None] // self.lengths[rows, None]
            numbers = torch.from_numpy(piece.clip(max=counts[rows, None] - 1)).to(self.device)
            members = (functional.one_hot(numbers) * is_real[..., None]).mT.float()
            row, number = np.nonzero(np.arange(members.shape[1]) < counts[rows, None])
            places = starts[rows[row]] + number
            pieces[places] = (members @ tokens / members.sum(dim=2, keepdim=True))[row, number]
            firsts = tokens[row, members.argmax(dim=2)[row, number]]
            singles[places] = firsts - self.means[rows[row]]
        return pieces, singles, np.repeat(np.arange(len(counts)), counts)

    def _spread(self, vectors: Tensor, trainings: Bools) -> Tensor:
        """For [trainings, ..., width], how much the tokens of a training row vary along each."""
        _, singles, owners = self._summary
        stride = 1 + len(owners) // 4096
        each = []
        for along, training in zip(vectors, trainings, strict=True):
            own = singles[np.flatnonzero(training[owners])[::stride]]
            each.append(
                linear(along.contiguous(), own).square_().mean(dim=-1, keepdim=True).sqrt_()
            )
        return torch.stack(each).clamp_(min=1e-12)

    def fit(
        self, columns: Tensor, trainings: Bools, probe: LinearProbe, rough: bool = False
    ) -> TokenProbes:
        """[trainings, settings, columns] of probes, for targets [columns, rows].

        Each token is first fitted to its row's label. A rough fit uses the rows' means instead,
        and stands a soft maximum in for the pools that would need more fitting.
        """
        features, owners = (self.means, np.arange(len(self.means))) if rough else self._summary[::2]
        is_refined, fits = self.pool != "mean" and not rough, []
        checking = trainings & self._is_checking & is_refined
        trainings = trainings & ~checking
        for own in (np.flatnonzero(training[owners]) for training in trainings):
            present = features.new_ones(1, len(own))
            labels = as_labels(columns[None, :, owners[own]], present)
            fits.append(fit_unscaled(features[None, own], present, labels, probe, rough))
        weight, bias = (torch.cat(parts) for parts in zip(*fits, strict=True))
        probes = TokenProbes(self.pool, weight, bias, torch.zeros_like(weight))
        if self.pool == "mean":
            return probes
        if rough:
            query = _SHARPNESS * weight / self._spread(weight, trainings)
            return replace(probes, pool="attention", query=query, is_two_sided=self.pool != "max")
        size = max(1, _POOLED_ELEMENTS // self.means.numel())
        for setting, c in enumerate(probe.C):
            pairs = np.indices((len(trainings), len(columns))).reshape(2, -1)
            for training, column in np.array_split(pairs, -(-pairs.shape[1] // size), axis=1):
                part, single = (training, setting, column), replace(probe, C=(c,))
                rounds = self._rounds(probes[part], columns[column], trainings[training], single)
                done = self._best(rounds, columns[column], trainings[training], checking[training])
                weight[part], bias[part], probes.query[part] = done.weight, done.bias, done.query
        return probes

    def _rounds(
        self, probes: TokenProbes, columns: Tensor, trainings: Bools, probe: LinearProbe
    ) -> Iterator[TokenProbes]:
        """Few tokens may carry the label, so each probe is fitted again on those that it weighs.

        Attention learns by Gauss-Newton steps: the derivative of a row's score by the query joins
        the features, and its fitted weights are the step.
        """
        rows, present = padded_rows(trainings, self.device)
        labels = as_labels(columns.gather(1, rows)[:, None], present)
        width, problem = self.means.shape[1], torch.arange(len(rows), device=self.device)[:, None]
        yield probes
        for _ in range(_ROUNDS):
            query = probes.query
            if self.pool == "max":
                query = _SHARPNESS * probes.weight / self._spread(probes.weight, trainings)
            features = self._attended(replace(probes, query=query))[problem, rows]
            weight, bias = (
                part[:, 0, 0] for part in fit_unscaled(features, present, labels, probe)
            )
            if self.pool == "max":  # half a step, since a whole one overshoots
                weight = weight + query * self._spread(weight, trainings) / _SHARPNESS
            else:
                weight, step = weight[:, :width], weight[:, width:]
                query = query + step / self._spread(step, trainings).clamp(min=1)
            yield (probes := TokenProbes(self.pool, weight, bias, query))

    def _best(
        self, rounds: Iterable[TokenProbes], columns: Tensor, trainings: Bools, checking: Bools
    ) -> TokenProbes:
        """Each probe's round whose scores follow the labels best, on rows that did not fit it."""
        present, checks = (torch.from_numpy(m).to(self.means) for m in (trainings, checking))
        labels = as_labels(columns[:, None], present)[:, 0]
        sides = functional.normalize(torch.stack([labels, 1 - labels]) * present, p=1, dim=2)

        def centred(values: Tensor) -> Tensor:
            mean = (values * functional.normalize(checks, p=1)).sum(dim=1, keepdim=True)
            return functional.normalize((values - mean) * checks)

        tried = []
        for probes in rounds:
            scores = self.scores(probes)
            # A maximum lies above what was fitted, so zero is put back between the classes.
            bias = probes.bias - (sides * scores).sum(dim=2).mean(dim=0)
            merit = (centred(scores) * centred(labels)).sum(dim=1)
            tried.append((merit, probes.weight, bias, probes.query))
        merits, weight, bias, query = map(torch.stack, zip(*tried, strict=True))
        return TokenProbes(self.pool, weight, bias, query)[
            merits.argmax(dim=0), range(len(columns))
        ]

    def _attended(self, probes: TokenProbes) -> Tensor:
        """[probes, rows, width]: each row's tokens as the query weighs them. For attention, the
        derivative of the row's score by the query follows."""
        with_derivative = self.pool == "attention"
        count, (n_rows, width) = len(probes.bias), self.means.shape
        found = self.means.new_empty(count, n_rows, width * (1 + with_derivative))
        for rows, tokens, is_real in self.batches():
            shares = probes.attention(tokens, is_real)
            if with_derivative:
                each = probes.token_scores(tokens)
                moved = shares * (each - (shares * each).sum(dim=1, keepdim=True))
                shares = torch.stack([shares, moved], dim=3).flatten(2)
            found[:, rows] = (shares.mT @ tokens).view(len(rows), count, -1).transpose(0, 1)
        return found


def held_out_token_scores(
    view: View,
    targets: Floats,
    trainings: Bools,
    probe: LinearProbe,
    device: torch.device,
    rough: bool = False,
) -> Floats:
    """As `held_out_scores` gives them for one view."""
    layer = TokenLayer(view, device)
    columns = torch.from_numpy(targets).to(device).reshape(-1, targets.shape[-1])
    scores = layer.held_out(layer.fit(columns, trainings, probe, rough), trainings).transpose(0, 1)
    return scores.reshape(*scores.shape[:2], *targets.shape).cpu().numpy()
