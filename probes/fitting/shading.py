"""The rows that a token probe scores highest and most wrongly, with each token's score."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from probegate.probes.arrays import Floats
from probegate.probes.data.activations import View
from probegate.probes.data.splits import UNSCORED
from probegate.probes.deferred import torch
from probegate.probes.fitting.probes import LinearProbe
from probegate.probes.fitting.sweep import ProbeSetup, Selection
from probegate.probes.fitting.tokens import TokenLayer, TokenProbes

_ROWS = 3


@dataclass(frozen=True)
class Shaded:
    why: str
    row: int  # of the data
    label: str
    layer: int
    score: float
    token_scores: Floats


def shade_rows(setup: ProbeSetup, views: Sequence[View], selection: Selection) -> list[Shaded]:
    """Each by the probe that scored it, which never saw it. With several classes, for its own."""
    sample, split = setup.sample, setup.split
    rows = np.flatnonzero(split.outer != UNSCORED)
    outputs = sample.class_of_row * (len(sample.targets) > 1)
    scores, truth = (each[outputs[rows], rows] for each in (selection.scores, sample.targets))
    wrongness = np.abs(_shares_below(scores) - _shares_below(truth))
    if not sample.is_continuous:
        wrongness = scores * (1 - 2 * truth)
    chosen = {"highest score": rows[np.argsort(-scores, kind="stable")[:_ROWS]]}
    chosen["most wrong"] = rows[np.argsort(-wrongness, kind="stable")[:_ROWS]]

    def shaded(why: str, row: int, layer: TokenLayer, probes: TokenProbes) -> Shaded:
        ((_, tokens),) = replace(layer.view, rows=sample.rows[[row]]).tokens()
        tokens = tokens[:, : layer.lengths[row]].to(layer.device).float()
        each = probes[0, 0, outputs[row]].token_scores(tokens).ravel().cpu().numpy()
        label = (
            sample.classes[sample.class_of_row[row]] if sample.classes else sample.targets[0, row]
        )
        score = float(selection.scores[outputs[row], row])
        return Shaded(why, int(sample.rows[row]), str(label), layer.view.site.layer, score, each)

    found, columns = [], torch.from_numpy(sample.targets).to(setup.device)
    for fold in np.unique(split.outer[np.concatenate(list(chosen.values()))]):
        layer = TokenLayer(views[selection.views[fold]], setup.device)
        probe = cast(LinearProbe, setup.with_C(selection.settings[fold]).probe)
        probes = layer.fit(columns, split.trainings[[fold]], probe)
        for why, own in chosen.items():
            found += [shaded(why, row, layer, probes) for row in own if split.outer[row] == fold]
    return sorted(found, key=lambda each: (each.why, -abs(each.score)))


def _shares_below(values: Floats) -> Floats:
    return np.searchsorted(np.sort(values), values) / len(values)
