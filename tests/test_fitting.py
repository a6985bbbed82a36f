"""The batched solvers against scikit-learn."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import probegate
from probegate.probes.arrays import random_stream
from probegate.probes.data.sample import Sample
from probegate.probes.fitting.capacity import capacity_sweep
from probegate.probes.fitting.held_out import held_out_scores
from probegate.probes.fitting.probes import Logistic, MassMean, SparseLogistic, TopK
from probegate.probes.fitting.sweep import ProbeSetup, Selection
from tests.studies import planted_arrays

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
FEATURES = {
    "independent": lambda x, rng: x,
    "correlated": lambda x, rng: (
        (x / np.arange(1, x.shape[1] + 1)) @ rng.normal(size=2 * x.shape[1:])
    ),
    "outliers": lambda x, rng: np.hstack([x[:, :1] * 300 + 2000, x[:, 1:]]),
    "low rank": lambda x, rng: x[:, :1] @ rng.normal(size=(1, x.shape[1])),
    "huge": lambda x, rng: x * 50,
}


def converged(c, **options):
    return LogisticRegression(C=c, solver="newton-cholesky", tol=1e-12, max_iter=500, **options)


@pytest.mark.parametrize("kind", FEATURES)
@pytest.mark.parametrize("shape", [(17, 100), (120, 90), (300, 20), (40, 1)], ids=str)
@pytest.mark.parametrize("c", [0.01, 1.0, 100.0])
@pytest.mark.parametrize("fits", [2, 24])
def test_probabilities_on_new_rows_match_a_converged_fit(kind, shape, c, fits, device):
    (n, width), rng = shape, np.random.default_rng(1)
    x = FEATURES[kind](rng.normal(size=(n + 100, width)), rng)
    separable = x[:n] @ rng.normal(size=width)
    permuted = (rng.permutation(n) < 0.3 * n for _ in range(fits - 1))
    y = np.stack([separable > np.median(separable), *permuted], axis=1)
    found = probegate.fit_logistic(x[:n], y, C=c, device=device)
    assert found.coef.shape == (fits, width)
    centred = x - x[:n].mean(axis=0)  # the judge needs this; the intercept absorbs it
    for column in (0, fits // 2, fits - 1):
        expected = converged(c).fit(centred[:n], y[:, column]).predict_proba(centred)[:, 1]
        actual = expit(x @ found.coef[column] + found.intercept[column])
        np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize(
    ("x", "y", "c", "message"),
    [
        ([[1], [2]], [[0], [1], [1]], 1, "X must be"),
        ([[1], [np.nan]], [[0], [1]], 1, "NaN"),
        ([[1], [2]], [[0], [2]], 1, "only 0 and 1"),
        ([[1], [2]], [[0, 1], [1, 1]], 1, "column 1 of Y holds a single class"),
        ([[1], [2]], [[0], [1]], 0, "C must be positive"),
    ],
)
def test_bad_input_is_named(x, y, c, message):
    with pytest.raises(ValueError, match=message):
        probegate.fit_logistic(x, y, C=c)


def judge(kind, x, y):
    """The same probe from scikit-learn parts, fitted on the training rows alone."""
    if kind == "l1":
        options = {"solver": "liblinear", "intercept_scaling": 1000, "tol": 1e-8, "max_iter": 5000}
        model = LogisticRegression(l1_ratio=1, class_weight="balanced", **options)
    else:
        model = converged(1.0, class_weight="balanced")
    scaled = StandardScaler().fit_transform(x)
    ranked = np.argsort(-np.abs(scaled[y == 1].mean(axis=0) - scaled[y == 0].mean(axis=0)))
    columns = ranked[:5] if kind == "top_k" else ranked
    pipeline = make_pipeline(StandardScaler(), model).fit(x[:, columns], y)
    return lambda points: pipeline.predict_proba(points[:, columns])[:, 1]


@pytest.mark.parametrize("kind", ["logistic", "l1", "top_k"])
def test_held_out_scores_learn_scaling_and_selection_from_training_rows_only(kind, device):
    views, labels = planted_arrays(90, 70, shifts=(0, 2), positives=30)
    views[:, :20] *= 3  # so that scaling on all rows would give other scores
    targets = np.stack([labels, labels[::-1]]).astype(np.float32)
    trainings = np.stack([np.arange(90) >= 20, np.arange(90) < 55])
    probe = {each.name: each for each in (Logistic, SparseLogistic, TopK, MassMean)}[kind](k=5)
    results = held_out_scores(views, targets, trainings, probe, torch.device(device))
    for view, scores in zip(views, results, strict=True):
        for index, train in enumerate(trainings):
            assert np.isnan(scores[0, index][:, train]).all()
            for column, y in enumerate(targets):
                expected = judge(kind, view[train].astype(float), y[train])(view[~train])
                np.testing.assert_allclose(
                    expit(scores[0, index, column, ~train]), expected, atol=0.02
                )


AWKWARD = {
    "plain": lambda x, rng: x,
    "correlated": FEATURES["correlated"],
    "sparse": lambda x, rng: x * (rng.random(x.shape) < 0.02),  # often constant in a training
    "heavy tails": lambda x, rng: x / rng.normal(size=x.shape),
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_the_capacity_sweep_equals_separate_fits_on_each_folds_own_scaling(kind, device):
    views, labels = planted_arrays(70, 90, shifts=(2, 0), positives=25)
    rng, rows = np.random.default_rng(0), np.arange(70)
    views = [AWKWARD[kind](view, rng).astype(np.float32) for view in views]
    sample = Sample(rows, labels[None].astype(np.float32), rows, ("0", "1"))
    setup = ProbeSetup(
        sample, sample.split("auto", 0), Logistic((1.0, 0.01)), 0, torch.device(device)
    )
    choices, sizes = [(0, 1.0), (1, 1.0), (0, 1.0), (0, 0.01), (0, 1.0)], [5, 60]
    found = capacity_sweep(setup, views, Selection(None, [0, 1, 0, 0, 0], [0, 0, 0, 1, 0]), sizes)

    for train, (layer, c) in zip(setup.split.outer_trainings, choices, strict=True):
        draws, alive = random_stream(0, "random features"), np.flatnonzero(views[layer].std(0))
        for size, k in enumerate(sizes):
            sets = [draws.choice(alive, k, replace=False) for _ in range(50)]
            x = StandardScaler().fit(views[layer][train]).transform(views[layer].astype(float))
            known, y = x[train], labels[train]
            gaps = np.abs(known[y == 1].mean(axis=0) - known[y == 0].mean(axis=0))
            pairs = list(zip(sets, found.random[size], strict=True))[::10]
            if kind != "sparse":  # whose gaps tie
                pairs.append((np.argsort(-gaps)[:k], found.top[size]))
            for columns, scores in pairs:
                model = converged(c, class_weight="balanced").fit(known[:, columns], y)
                expected = model.predict_proba(x[~train][:, columns])[:, 1]
                np.testing.assert_allclose(expit(scores[0, ~train]), expected, atol=0.01)
