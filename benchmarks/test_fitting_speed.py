import os

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import threadpool_limits

import probegate
from benchmarks import inputs
from benchmarks.test_study_speed import correlated

ROWS, WIDTH, FITS = 1552, 1536, 1000
BASELINE_FITS = 100


def features(kind, request):
    if kind == "gaussian":
        return np.random.default_rng(0).standard_normal((ROWS, WIDTH), dtype=np.float32)
    if kind == "power law":
        return scale(correlated(1, ROWS, WIDTH)[0][0].astype(np.float64)).astype(np.float32)
    prompts = inputs.alpaca_prompts(request.getfixturevalue("shared_data"), ROWS)
    layers = probegate.extract(*inputs.small_model(), prompts)[[10, 18, 26]]
    return scale(np.hstack(list(layers))[:, :WIDTH].astype(np.float64)).astype(np.float32)


def fit_each(x, columns):
    with threadpool_limits(1):
        return [LogisticRegression(max_iter=1000).fit(x, y).predict_proba(x)[:, 1] for y in columns]


@pytest.mark.parametrize("kind", ["activations", "power law", "gaussian"])
def test_permuted_fits(kind, versus, request):
    x, rng = features(kind, request), np.random.default_rng(0)
    y = np.stack([rng.permutation(ROWS) < 0.275 * ROWS for _ in range(FITS)], axis=1)
    cores = len(os.sched_getaffinity(0))
    with Parallel(cores) as parallel:

        def baseline(count=BASELINE_FITS):
            shares = np.array_split(y.T[:count], cores)
            return parallel(delayed(fit_each)(x, share) for share in shares)

        baseline(cores)  # starts the workers
        fits, theirs = versus(
            lambda: probegate.fit_logistic(x, y),
            baseline,
            target=inputs.by_device(60, 200),
            scale=FITS / BASELINE_FITS,
        )
    judge = LogisticRegression(solver="newton-cholesky", tol=1e-10)
    exact = np.array([judge.fit(x.astype(float), y[:, j]).predict_proba(x)[:, 1] for j in range(3)])
    error = np.abs(expit(fits.coef[:3] @ x.T + fits.intercept[:3, None]) - exact).max()
    print(
        f"off a converged fit: ours {error:.4f}, baseline {np.abs(theirs[0][:3] - exact).max():.4f}"
    )
    assert error < 0.01


def test_permuted_fits_beside_himalaya(versus, request):
    """It has no logistic loss, but its ridge fits can serve a permutation test too."""
    ridge = pytest.importorskip("himalaya.kernel_ridge")
    pytest.importorskip("himalaya.backend").set_backend("torch")
    x, rng = features("power law", request), np.random.default_rng(0)
    y = np.stack([rng.permutation(ROWS) < 0.275 * ROWS for _ in range(FITS)], axis=1)
    model = ridge.KernelRidge(alpha=4.0, fit_intercept=True)  # the logistic loss's curvature at 0
    model.fit(x[:50], y[:50, :2].astype("f4"))
    fits, theirs = versus(
        lambda: probegate.fit_logistic(x, y), lambda: model.fit(x, y.astype("f4")).predict(x), 2
    )
    assert np.corrcoef(x @ fits.coef[0], theirs[:, 0])[0, 1] > 0.8  # the losses differ
