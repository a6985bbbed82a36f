"""Work that is done once, or not at all, gives what doing all of it would."""

import io

import numpy as np
import pytest
import torch

import probegate
from probegate.probes import kernels, progress
from probegate.probes.data import similar_texts
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.capture import capture
from probegate.probes.models.forward import Prefix
from probegate.probes.models.rendering import Encoded
from probegate.probes.models.shortcuts import vetted
from probegate.probes.statistics import pairs
from probegate.probes.statistics.metrics import auroc
from probegate.probes.study.sites import Reading
from probegate.reports import figures
from tests import tiny_models as tiny
from tests.studies import QUICK, distinct_texts, fixtures_of, model_study


def forest(seed):
    """Prompts that leave earlier ones at any token, and are read anywhere near their ends."""
    rng, sequences = np.random.default_rng(seed), [(5, 6, 7)]
    for _ in range(24):
        parent = sequences[rng.integers(len(sequences))][:90]
        cut = rng.choice([3, len(parent), rng.integers(3, len(parent) + 1)])
        sequences.append((*parent[:cut], *rng.integers(8, 60, rng.choice([1, 3, 30])).tolist()))
    return [Encoded(ids, len(ids) - rng.integers(2, 4), len(ids) - 1) for ids in sequences[1:]]


def counting_tokens(model, counts):
    count = lambda module, args, output: counts.append(args[0].numel())  # noqa: E731
    return model.get_input_embeddings().register_forward_hook(count)


@pytest.mark.parametrize("deepest", [None, 0, 2])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_tree_of_prompts_is_read_as_each_would_be_alone(family, deepest):
    model, prompts = tiny.tiny_model(family), forest(deepest or 1)
    seen = []
    for rows, found in capture(vetted(model), prompts, Reading(deepest=deepest)):
        seen += rows
        for index, prompt in enumerate(prompts[row] for row in rows):
            plain = tiny.plain_states(model, prompt.ids)[:, prompt.start : prompt.stop].mean(axis=1)
            wanted = plain if deepest is None else plain[: deepest + 1]
            np.testing.assert_allclose(
                found.means[:, index], wanted, atol=2e-3 * np.abs(wanted).max()
            )
    assert sorted(seen) == list(range(len(prompts)))


def test_the_turns_of_conversations_cost_little_more_than_the_conversations():
    model, rng, counts = tiny.tiny_model(), np.random.default_rng(0), []
    whole = [tuple(rng.integers(8, 60, 200).tolist()) for _ in range(6)]
    turns = [Encoded(ids[:end], end - 1, end) for ids in whole for end in range(25, 201, 25)]
    with counting_tokens(model, counts):
        list(capture(Anatomy(model), turns))
    assert sum(counts) == 6 * 200 + 6 * 7


def test_a_study_runs_no_block_beyond_its_claims_until_a_test_asks(tmp_path, tiny_llama):
    study = model_study(tmp_path, tiny_llama, {"c": {"kind": "decodable", "layers": [2]} | QUICK})
    fixtures, calls = fixtures_of(study), []
    blocks = fixtures["language_model"].anatomy.blocks
    blocks[2].register_forward_hook(lambda module, args, output: calls.append(len(args[0])))
    early = np.asarray(fixtures["views"][0])
    assert sum(calls) <= 1  # the prefix of all rows
    np.testing.assert_allclose(
        fixtures["activations"][2, fixtures["sample"].rows], early, atol=1e-5
    )
    assert len(fixtures["activations"]) == len(blocks) + 1


def test_extract_can_stop_at_a_layer():
    model, tokenizer = tiny.tiny_model(), tiny.tiny_tokenizer()
    for keys in ({}, {"position": {"mean": "answer"}, "max_new_tokens": 3}):
        whole = probegate.extract(model, tokenizer, tiny.PROMPTS[:4], **keys)
        early = probegate.extract(model, tokenizer, tiny.PROMPTS[:4], last_layer=2, **keys)
        np.testing.assert_array_equal(early, whole[:3])
    with pytest.raises(probegate.StudyError, match="last_layer must be from 0 to"):
        probegate.extract(model, tokenizer, tiny.PROMPTS, last_layer=99)


@pytest.mark.parametrize("has_room", [True, False])
def test_packed_weights_and_equal_rows_leave_the_logits_and_the_model_alone(has_room, monkeypatch):
    monkeypatch.setattr(kernels, "_LEAST_PACKED", 1)
    monkeypatch.setattr(kernels, "free_memory", lambda: has_room << 50)
    model, rows = tiny.tiny_model(), [[9, 8], [9, 8], [9, 7], [9, 8]]
    before, anatomy = {k: v.clone() for k, v in model.state_dict().items()}, Anatomy(model)
    push = torch.tensor([0.0, 1, 0, 0])[:, None, None]  # parts rows that were equal
    with anatomy.hooked({2: lambda hidden: hidden + push * torch.arange(hidden.shape[2]).cos()}):
        batch, rest = Prefix(anatomy, ()).start(rows, room=12)
        found = [batch.feed(tokens, 1) for tokens in [rest, *[[[10]] * 4] * 11]]
        plain = model(batch.ids).logits[:, 1:]
    torch.testing.assert_close(torch.cat(found, dim=1), plain, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    packed = anatomy.packed._copy_of(model.lm_head.weight, plain)
    assert (packed is not None) == (has_room and kernels._has_onednn())


def weighted_pairs(scores, targets, weights):
    credit = (targets[:, None] > targets) * (1 + np.sign(scores[:, None] - scores)) / 2
    return ((credit.T @ weights) * weights).sum(axis=0)


@pytest.mark.parametrize("levels", [2, 5, 1000])
@pytest.mark.parametrize(("groups", "tolerance"), [(7, 1e-3), (200, 1e-3), (1500, 0.08)])
def test_resampled_pairs_are_those_of_a_count_of_every_pair(levels, groups, tolerance):
    """With many groups the count is approximate, and the error is set against its spread."""
    rng = np.random.default_rng(levels)
    targets, group = rng.integers(levels, size=1500), rng.permutation(1500) % groups
    scores = (targets / targets.std() + rng.standard_normal((2, 1500))).round(1)
    weights = np.c_[np.ones(groups), rng.poisson(1, (groups, 200))] + (groups < 10)
    counter = pairs.WeightedPairs(np.arange(1500), targets, group, torch.tensor(weights).byte())
    weights = weights[group]
    found = (counter.ordered(scores) / counter.ordered(targets[None])).numpy()
    exact = np.mean([weighted_pairs(each, targets, weights) for each in scores], axis=0)
    exact /= weighted_pairs(targets, targets, weights)
    assert found[0] == pytest.approx(exact[0], abs=1e-5)
    assert (found - exact).std() < tolerance * exact.std()


def test_the_concordance_of_many_rows_is_that_of_every_pair():
    rng = np.random.default_rng(0)
    targets, scores = rng.integers(30, size=(2, 1, 700)) / 3, rng.normal(size=(2, 1, 700)).round(1)
    scores[1] = 0
    ones = np.ones((700, 1))
    exact = [
        weighted_pairs(s, t, ones) / weighted_pairs(t, t, ones)
        for (s,), (t,) in zip(scores, targets, strict=True)
    ]
    np.testing.assert_allclose(auroc(scores, targets, np.zeros(700, int)), np.ravel(exact))


def test_copies_are_found_among_thousands_of_questions_on_one_document():
    rng, questions = np.random.default_rng(0), distinct_texts(3000)
    documents = [" ".join(rng.choice(questions, 3)) for _ in range(3)]
    texts = [f"{documents[row % 3]} {each}" for row, each in enumerate(questions)]
    texts += [f"{text} please" for text in texts[::15]]
    found = set(map(tuple, similar_texts.similar_text_pairs(texts).tolist()))
    vectors = similar_texts._ngram_vectors(texts)
    cosines = (vectors[:3000:15] * vectors[3000:]).sum(axis=1)
    assert len(close := np.flatnonzero(cosines >= similar_texts.TEXT_SIMILARITY)) > 190
    assert {(15 * n, 3000 + n) for n in close} <= found


def test_a_figure_is_drawn_again_only_when_its_evidence_changes(tmp_path, tiny_llama, monkeypatch):
    drawn, draw = [], figures.drawn
    monkeypatch.setattr(figures, "drawn", lambda text: drawn.append(text) or draw(text))

    def pictures(layers):
        study = model_study(
            tmp_path, tiny_llama, {"c": {"kind": "decodable", "layers": layers} | QUICK}
        )
        probegate.run(study, report=tmp_path / "out")
        return (tmp_path / "out/figures/x.c.layer_sweep.png").read_bytes(), len(drawn)

    first = pictures([1, 2])
    assert pictures([1, 2]) == first
    assert pictures([1, 3])[0] != first[0]


def test_a_log_gets_one_line_for_each_long_stage(monkeypatch):
    monkeypatch.setattr(progress, "stream", log := io.StringIO())
    monkeypatch.setattr(progress, "logged", set())
    for stage, seconds in [("quick", 10), ("labels", 0), ("steering", 0), ("labels", 0)]:
        monkeypatch.setitem(progress._QUIET_SECONDS, False, seconds)
        with progress.Progress(desc=stage, total=3, mininterval=0) as bar:
            for _ in range(3):
                bar.update()
    assert "\r" not in log.getvalue()
    assert [line.split()[-1] for line in log.getvalue().splitlines() if line] == [
        "labels",
        "steering",
    ]


def test_large_clusters_of_paraphrases_keep_all_their_pairs():
    rng, words, texts = np.random.default_rng(0), distinct_texts(900), []
    for item in np.split(np.array(words[:120]), 4):
        for _ in range(400):
            changed = item.copy()
            changed[rng.integers(30)] = rng.choice(words)
            texts.append(" ".join(changed))
    vectors = similar_texts._ngram_vectors(texts).toarray()
    margins = np.triu(vectors @ vectors.T - similar_texts.TEXT_SIMILARITY, 1)
    found = np.zeros_like(margins, dtype=bool)
    found[*similar_texts.similar_text_pairs(texts).T] = True
    assert (margins > 1e-5).sum() > 5000
    assert found[margins > 1e-5].mean() > 0.999
    assert not found[margins < -1e-5].any()


def test_many_small_groups_against_a_few_large_ones():
    rng, targets = np.random.default_rng(0), np.arange(1500) % 2
    group = np.where(targets, np.arange(1500), 2 * rng.choice(3, 1500, p=[0.9, 0.05, 0.05]))
    scores, weights = targets + rng.standard_normal((1, 1500)), rng.poisson(1, (1500, 200))
    weights[2] += 1
    counter = pairs.WeightedPairs(np.arange(1500), targets, group, torch.tensor(weights).byte())
    found = (counter.ordered(scores) / counter.ordered(targets[None])).numpy()
    exact = np.divide(*(weighted_pairs(s, targets, weights[group]) for s in (scores[0], targets)))
    assert (found - exact).std() < 0.15 * exact.std()
