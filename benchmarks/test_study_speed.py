"""Whole studies on planted activations of real shapes, with an empty cache."""

import os
import tempfile

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import threadpool_limits

import probegate
from probegate.probes.fitting.capacity import RANDOM_SETS, SIZES, capacity_sweep
from probegate.probes.fitting.sweep import Selection
from tests.studies import array_study, distinct_texts, fixtures_of


def correlated(layers, rows, width):
    """Activations with a decaying spectrum, and labels that 27.5% of the rows have."""
    torch.manual_seed(0)
    labels = torch.randperm(rows) < 0.275 * rows
    rank = min(width, 1536)
    mixing = torch.arange(1, rank + 1)[:, None] ** -0.6 * torch.randn(rank, width)
    causes = torch.randn(layers, rows, rank)
    causes[..., 3] += 3 * labels
    return (causes @ mixing).numpy(), labels.int().numpy()


@pytest.mark.parametrize("shape", [(4, 200, 64), (29, 2218, 1536)], ids=str)
def test_a_decodable_claim(shape, benchmark, tmp_path):
    """The large one has the size of the layer-probe write-up, and texts and reports too."""
    is_large = shape[1] > 1000
    columns = {"text": distinct_texts(shape[1])} if is_large else {}
    study = array_study(tmp_path, *correlated(*shape), {"d": {"kind": "decodable"}}, **columns)

    def run():
        folder = tmp_path / "report" if is_large else None
        return probegate.run(study, cache=tempfile.mkdtemp(dir=tmp_path), report=folder)

    report = benchmark.pedantic(run, rounds=1 if is_large else 3, warmup_rounds=not is_large)
    print(shape, f"{benchmark.stats.stats.mean:.2f} s:", report.provenance[0]["seconds"])
    assert report.green


def fit_sets(x, y, trainings):
    rng, scores = np.random.default_rng(0), []
    with threadpool_limits(1):
        for train, k in trainings:
            scaled = StandardScaler().fit(x[train]).transform(x)
            known, labels = scaled[train], y[train]
            top = np.argsort(
                -np.abs(known[labels == 1].mean(axis=0) - known[labels == 0].mean(axis=0))
            )
            for columns in [
                top[:k],
                *(rng.choice(len(top), k, replace=False) for _ in range(RANDOM_SETS)),
            ]:
                model = LogisticRegression(class_weight="balanced").fit(known[:, columns], labels)
                scores.append(model.decision_function(scaled[:, columns][~train]))
    return scores


def test_capacity_sweep(versus, tmp_path):
    fixtures = fixtures_of(array_study(tmp_path, *correlated(1, 240, 5120)), cache=tmp_path)
    setup, views, chosen = fixtures["setup"], fixtures["views"], Selection(None, [0] * 5, [1] * 5)
    x, y = np.asarray(views[0]), setup.sample.targets[0]
    jobs = [(train, k) for k in SIZES for train in setup.split.outer_trainings]
    cores = len(os.sched_getaffinity(0))
    with Parallel(cores) as parallel:
        parallel(delayed(fit_sets)(x, y, jobs[:1]) for _ in range(cores))  # starts the workers
        ours, theirs = versus(
            lambda: capacity_sweep(setup, views, chosen, SIZES),
            lambda: parallel(delayed(fit_sets)(x, y, jobs[i::cores]) for i in range(cores)),
            target=15,
            rounds=5,
        )
    np.testing.assert_allclose(ours.top[0, 0, ~jobs[0][0]], theirs[0][0], atol=0.05)
