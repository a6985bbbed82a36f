"""What can be told about the label without the model: words, length, source and covariates."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.stats import rankdata
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder, SplineTransformer, StandardScaler
from threadpoolctl import threadpool_limits

from probegate.probes.arrays import Arrays, Bools, Floats
from probegate.probes.data.dataset import Dataset
from probegate.probes.fitting.sweep import Probing

# Given the training rows, the features of all rows. Only those rows may shape them.
Featuriser = Callable[[Bools], Any]
_TEXT_C = 10.0  # TF-IDF rows have unit length, so C = 1 would underfit


def surface_scores(probing: Probing, dataset: Dataset) -> Arrays:
    """Held-out scores [outputs, rows] for each baseline that the data allows, and all together."""
    featurisers = _featurisers(dataset, probing.sample.rows.tolist())
    targets, split = probing.sample.targets, probing.split
    scores: Arrays = {}
    with threadpool_limits(1):  # on problems this small, more threads make it many times slower
        for index, training in enumerate(split.outer_trainings if featurisers else []):
            blocks = {name: featurise(training) for name, featurise in featurisers.items()}
            if len(blocks) > 1:
                blocks["all together"] = sparse.hstack([*map(sparse.csr_array, blocks.values())])
            tested = split.outer == index
            for name, block in blocks.items():
                table = scores.setdefault(name, np.zeros(targets.shape, dtype=np.float32))
                for output, values in enumerate(targets):
                    table[output, tested] = _fit_and_score(block, values, training, tested)
    return scores


def _featurisers(dataset: Dataset, rows: Sequence[int]) -> dict[str, Featuriser]:
    examples = [dataset.examples[row] for row in rows]
    featurisers = {}
    if all_texts := dataset.texts():
        texts = [all_texts[row] for row in rows]
        featurisers["words"] = _tf_idf(texts, ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]")
        featurisers["characters"] = _tf_idf(texts, ngram_range=(2, 5), analyzer="char_wb")
        lengths = [[len(text), len(text.split())] for text in texts]
        featurisers["length"] = _smooth(np.log1p(lengths))
    if len({example.source for example in examples}) > 1:
        featurisers["source"] = _one_hot([example.source for example in examples])
    for name in examples[0].covariates:
        cells = [str(example.covariates[name]).strip() for example in examples]
        featurisers[f"covariate {name}"] = _covariate(cells)
    return featurisers


def _tf_idf(texts: Sequence[str], **options: Any) -> Featuriser:
    counts = CountVectorizer(**options).fit_transform([text.strip() or "-" for text in texts])

    def featurise(training: Bools) -> Any:
        known = counts[:, np.unique(counts[training].indices)]
        weights = TfidfTransformer(sublinear_tf=True).fit(known[training])
        return weights.transform(known) * _TEXT_C**0.5

    return featurise


def _covariate(cells: Sequence[str]) -> Featuriser:
    try:
        numbers = np.array(cells, dtype=np.float64)[:, None]
    except ValueError:
        return _one_hot(cells)
    return _smooth(numbers) if np.isfinite(numbers).all() else _one_hot(cells)


def _one_hot(names: Sequence[str]) -> Featuriser:
    encoded = OneHotEncoder().fit_transform(np.array(names)[:, None])
    return lambda training: encoded


def _smooth(numbers: Floats) -> Featuriser:
    """Each number as it is and as a spline, since its effect need not be monotonic."""

    def featurise(training: Bools) -> Any:
        scaled = StandardScaler().fit(numbers[training]).transform(numbers)
        splines = SplineTransformer(n_knots=5).fit(scaled[training]).transform(scaled)
        return np.hstack([scaled, np.nan_to_num(splines)])

    return featurise


def _fit_and_score(features: Any, values: Floats, training: Bools, tested: Bools) -> Floats:
    features, known = sparse.csr_matrix(features), values[training]
    if len(np.unique(known)) < 2:
        return np.zeros(tested.sum())
    model = LogisticRegression(solver="newton-cg", class_weight="balanced")
    if np.isin(known, (0, 1)).all():
        model.fit(features[training], known)
    else:  # the soft label of a continuous target: each row in both classes, weighted by its rank
        rank = (rankdata(known) - 0.5) / len(known)
        twice = sparse.vstack([features[training]] * 2)
        model.fit(twice, np.repeat([1, 0], len(known)), np.concatenate([rank, 1 - rank]))
    return np.asarray(model.decision_function(features[tested]))
