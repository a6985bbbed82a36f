"""What can be told about the label without the model: words, length, source and covariates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy  # its submodules, and scikit-learn, load on first use: a cached run needs neither
from threadpoolctl import threadpool_limits

from probegate.probes.arrays import Bools, Floats, random_stream
from probegate.probes.data.dataset import Dataset
from probegate.probes.data.prompts import Prompt
from probegate.probes.fitting.cues import TOKEN, cues_of, frequencies, presence, transcript
from probegate.probes.fitting.positive_control import Recovery, measure_recovery, standardised
from probegate.probes.fitting.probes import Logistic, Mlp, Probe, TopK
from probegate.probes.fitting.readers import Reader
from probegate.probes.fitting.sweep import ProbeSetup

_TEXT_COSTS = (10.0, 1.0, 100.0)  # TF-IDF rows have unit length, so they need a large C
_TABLE_PROBE = Logistic((1.0, 0.01))
_CUE_PROBES: dict[str, Probe] = {"one text cue": TopK(k=1), "ten text cues": TopK(k=10)}
_COUNT_PROBES = {"four counts": TopK(k=4), "all counts": _TABLE_PROBE}


@dataclass(frozen=True)
class _Table:
    """A few dense columns, which a probe reads as it does a layer."""

    values: Floats
    probe: Probe = _TABLE_PROBE
    signal: Floats | None = None  # what its positive control follows


@dataclass(frozen=True)
class Baseline:
    scores: Floats  # held out, as [outputs, rows]
    recovery: Recovery | None = None

    def reader(self, name: str) -> Reader:
        return Reader(name, self.scores, partial(replace, self.recovery) if self.recovery else None)


@dataclass(frozen=True)
class SpanTexts:
    """For each row of the data, where a probe reads a span of text."""

    name: str
    texts: list[str]
    written: list[str]  # by the model, up to the span's end


def surface_baselines(
    setup: ProbeSetup, dataset: Dataset, thorough: bool, span: SpanTexts | None = None
) -> dict[str, Baseline]:
    """No feature is shaped by a label. Text is read whole, and again within the probe's span.

    A `thorough` run tunes each in-fold, adds the single cues, and runs the positive controls. The
    bags of n-grams have none: no number of rows could rule out every mix of rare words.
    """
    examples = [dataset.examples[row] for row in setup.sample.rows]
    prompts = [example.prompt for example in examples if example.prompt] if dataset.texts() else []
    bags, tables, readings = {}, {}, {"": prompts} if prompts else {}
    if span is not None:
        replies = [span.written[row] for row in setup.sample.rows]
        readings[""] = [p + _said(r) * bool(r) for p, r in zip(prompts, replies, strict=True)]
        readings[f" in the {span.name}"] = [_said(span.texts[row]) for row in setup.sample.rows]
    transcripts = {where: list(map(transcript, each)) for where, each in readings.items()}
    for where, texts in transcripts.items():
        bags[f"words{where}"] = _tf_idf(texts, ngram_range=(1, 2), token_pattern=TOKEN.pattern)
        bags[f"characters{where}"] = _tf_idf(
            texts, ngram_range=(2, 5), analyzer="char_wb", lowercase=False
        )
        lengths = [[len(text), len(text.split())] for text in texts]
        tables[f"length{where}"] = _smooth(np.log1p(lengths))
    if len({example.source for example in examples}) > 1:
        tables["source"] = _Table(presence([{example.source} for example in examples]))
    for name in examples[0].covariates:
        cells = [str(example.covariates[name]).strip() for example in examples]
        tables |= _covariate(f"covariate {name}", cells)
    blocks = [*bags.values(), *(scipy.sparse.csr_array(table.values) for table in tables.values())]
    if len(blocks) > 1:
        weighed = blocks[: len(bags)] + [b / _TEXT_COSTS[0] ** 0.5 for b in blocks[len(bags) :]]
        bags["all together"] = scipy.sparse.hstack(weighed).tocsr()
    found = {name: Baseline(_bag_scores(setup, bag, thorough)) for name, bag in bags.items()}
    for name, table in tables.items():
        found[name] = _read(setup, table, table if thorough else None)
    if thorough and sum(name.startswith("covariate") for name in tables) > 1:
        together = np.hstack([table.values for table in tables.values()])
        found["interactions"] = _read(setup, _Table(together, Mlp((10.0,))), None)
    for where, each in readings.items() if thorough else []:
        cues = presence(list(map(cues_of, each)))
        for name, probe in _CUE_PROBES.items():
            control = _with_a_new_cue(setup, cues, probe)
            found[name + where] = _read(setup, _Table(cues, probe), control)
        counts = frequencies(transcripts[where])
        for name, probe in _COUNT_PROBES.items():
            found[name + where] = _read(setup, _Table(counts, probe), None)
    return found


def _said(text: str) -> Prompt:
    return [{"role": "assistant", "content": text}]


def _read(setup: ProbeSetup, table: _Table, control: _Table | None) -> Baseline:
    setup = replace(setup, probe=table.probe)
    scores = setup.select(np.array(list(setup.sweep([table.values])))).scores
    recovery = measure_recovery(setup, control.values, control.signal) if control else None
    return Baseline(scores, recovery)


def _with_a_new_cue(setup: ProbeSetup, cues: Floats, probe: Probe) -> _Table:
    """One more word, in as many prompts as have the positive label."""
    rng, rate = random_stream(setup.seed, "cue"), 0.5
    if len(setup.sample.classes) == 2:
        rate = setup.sample.targets.mean()
    word = (rng.random(len(cues)) < rate).astype(np.float32)
    return _Table(np.column_stack([cues, word]), probe, word)


def _tf_idf(texts: Sequence[str], **options: Any) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer

    return scipy.sparse.csr_array(
        TfidfVectorizer(sublinear_tf=True, **options).fit_transform(texts)
    )


def _covariate(name: str, cells: Sequence[str]) -> dict[str, _Table]:
    """A number may be a measurement or, if its values repeat, the name of a category."""
    try:
        numbers = np.array(cells, dtype=np.float64)
    except ValueError:
        numbers = np.array([np.nan])
    if not np.isfinite(numbers).all():
        return {name: _Table(presence([{cell} for cell in cells]))}
    tables = {name: _smooth(numbers[:, None])}
    if 2 < len(np.unique(numbers)) <= len(numbers) / 2:
        tables[f"{name}, by value"] = _Table(presence([{repr(number)} for number in numbers]))
    return tables


def _smooth(numbers: Floats) -> _Table:
    """Each number's rank as it is and as a spline, since its effect need not be monotonic."""
    from sklearn.preprocessing import SplineTransformer

    ranks = standardised(scipy.stats.rankdata(numbers, axis=0))
    if not ranks.size:
        return _Table(np.zeros((len(numbers), 1), dtype=np.float32))
    splines = SplineTransformer(n_knots=4, degree=2).fit_transform(ranks)
    return _Table(np.hstack([ranks, splines], dtype=np.float32), signal=ranks[:, 0])


def _bag_scores(setup: ProbeSetup, bag: Any, tuned: bool) -> Floats:
    targets, split = setup.sample.targets, setup.split
    costs = _TEXT_COSTS if tuned else _TEXT_COSTS[:1]
    sweep = np.zeros((1, len(costs), len(split.trainings), *targets.shape), dtype=np.float32)
    with threadpool_limits(1):  # on problems this small, more threads make it many times slower
        for index, training in enumerate(split.trainings if tuned else split.outer_trainings):
            known = bag[:, np.unique(bag[training].indices)]
            for output, values in enumerate(targets):
                sweep[0, :, index, output] = _fit_and_score(known, values, training, costs)
    return setup.select(sweep).scores


def _fit_and_score(
    features: Any, values: Floats, training: Bools, costs: Sequence[float]
) -> Floats:
    from sklearn.linear_model import LogisticRegression

    known, rows, weights = values[training], features[training], None
    if len(np.unique(known)) < 2 or not features.shape[1]:
        return np.zeros((len(costs), len(values)))
    if not np.isin(known, (0, 1)).all():  # a soft label: each row in both classes, by its rank
        rank = (scipy.stats.rankdata(known) - 0.5) / len(known)
        rows, weights = scipy.sparse.vstack([rows] * 2), np.concatenate([rank, 1 - rank])
        known = np.repeat([1, 0], len(known))
    model = LogisticRegression(solver="newton-cg", class_weight="balanced", warm_start=True)
    fits = (model.set_params(C=c).fit(rows, known, weights) for c in costs)
    return np.array([fit.decision_function(features) for fit in fits])
