"""Hypothesis composes nuisances at random around a known truth, and wrong greens are counted."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.calibration.array_scenarios import distance
from tests.calibration.harness import run_once
from tests.calibration.sceptic_scenarios import Planted, drifting

# The claim, each layer's best possible AUROC, and the most wrong greens that are allowed.
TRUTHS = {
    "no signal": ({"kind": "decodable"}, [0.5], 0.01),
    "AUROC 0.7": ({"kind": "decodable"}, [0.7], 0.05),
    "0.88 then 0.9": ({"kind": "saturates", "by_layer": 0}, [0.88, 0.9], 0.05),
    "0.7 in each source": ({"kind": "generalizes"}, [0.7], 0.05),
}


@dataclass(frozen=True)
class Nuisances:
    """The first coordinate holds the signal. No nuisance adds to what it says of a new item."""

    truth: str
    seed: int
    rows: int
    width: int
    positives: float
    copies: int
    copy_noise: float
    drift: float
    sources: int
    pairs: bool
    dead: int
    huge: bool
    heavy_tails: bool

    def write(self, folder, seed):
        rng, items = np.random.default_rng(self.seed), max(12, self.rows // self.copies) // 2 * 2
        claim, aurocs, _ = TRUTHS[self.truth]
        labels = self._labels(rng, items)
        count = max(self.sources, 2 if claim["kind"] == "generalizes" else 1)
        sources = np.arange(items) * count // items
        layers = np.stack([self._layer(rng, labels, sources, auroc) for auroc in aurocs])
        layers = layers.repeat(self.copies, axis=1)
        layers[..., 1:] += self.copy_noise * rng.normal(size=layers[..., 1:].shape)
        if self.huge:
            layers[..., -1] = 1e4 * layers[..., -1] + 1e5
        layers = np.pad(layers, ((0, 0), (0, 0), (0, self.dead)))
        columns = {"label": labels.repeat(self.copies)}
        return Planted(layers, columns, claim, sources.repeat(self.copies)).write(folder, seed)

    def _labels(self, rng, items):
        if self.pairs:
            return np.arange(items) % 2
        run = max(1, items // 12) if self.drift else 1
        runs = -(-items // run)
        labels = rng.permutation(runs) < max(3, round(self.positives * runs))
        return labels.repeat(run)[:items].astype(int)

    def _layer(self, rng, labels, sources, auroc):
        shape = len(labels), self.width
        values = rng.standard_t(2, shape) if self.heavy_tails else rng.normal(size=shape)
        values += 0.5 * rng.normal(size=(sources.max() + 1, self.width))[sources]
        if self.drift:
            values += drifting(rng, *shape, self.drift)
        if self.pairs:
            values += rng.normal(size=(len(labels) // 2, self.width)).repeat(2, axis=0)
        values[:, 0] = rng.normal(size=len(labels)) + distance(auroc) * labels
        return values


def nuisances(truth, widths):
    return st.builds(
        Nuisances,
        truth=st.just(truth),
        seed=st.randoms(use_true_random=True).map(lambda rng: rng.getrandbits(32)),
        rows=st.sampled_from([240, 100, 400]),
        width=st.sampled_from(widths),
        positives=st.sampled_from([0.5, 0.25, 0.1]),
        copies=st.sampled_from([1, 1, 1, 2, 5, 30]),
        copy_noise=st.sampled_from([0, 0.05, 0.3]),
        drift=st.sampled_from([0, 0, 0.8, 0.95]),
        sources=st.integers(1, 4),
        pairs=st.booleans(),
        dead=st.sampled_from([0, 300]),
        huge=st.booleans(),
        heavy_tails=st.booleans(),
    )


def wrong_greens(truth, runs, widths):
    """The examples that passed, those that were wrongly refuted, and the number tried."""
    passed, refuted, tried = [], [], []

    @settings(max_examples=runs)
    @given(nuisances(truth, widths))
    def run(example):
        deciding, passes = run_once(example, 0)[:2]
        tried.append(example)
        if passes:
            passed.append(example)
        if deciding.verdict == "fail" and truth != "no signal":
            refuted.append(example)

    run()
    return passed, refuted, len(tried)


@pytest.mark.parametrize("truth", TRUTHS)
def test_a_few_composed_nuisances(truth):
    passed, refuted, _ = wrong_greens(truth, 10, [64, 4, 512])
    assert len(passed + refuted) <= (truth != "no signal"), passed + refuted


@pytest.mark.calibration
@pytest.mark.parametrize("truth", TRUTHS)
def test_many_composed_nuisances(truth, record_property):
    passed, refuted, runs = wrong_greens(truth, 400, [64, 4, 16, 256, 1024, 4096])
    claim, _, limit = TRUTHS[truth]
    level = "none" if truth == "no signal" else "boundary"
    fails = "" if level == "none" else f"{len(refuted) / runs:.1%}"
    cells = [f"`{claim['kind']}`", level, f"composed nuisances, {truth}", "100 to 400", str(runs)]
    record_property("table_row", " | ".join([*cells, f"{len(passed) / runs:.1%}", fails, ""]))
    assert len(passed) <= limit * runs, passed
    assert len(refuted) <= limit * runs, refuted
