"""`pytest -m papers -s` runs the papers' examples on real weights, each beside a plain script."""

from functools import cache

import numpy as np
import pandas
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModelForCausalLM, AutoTokenizer

import probegate
from tests.studies import check_of, fixtures_of
from tests.test_examples import EXAMPLES, with_local_copies

pytestmark = pytest.mark.papers
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def private_cache():
    """These take minutes, so they use the user's cache."""


@pytest.fixture
def example(shared_data, tmp_path):
    def run(name):
        study = with_local_copies(name, tmp_path, shared_data)
        claims = probegate.run(study).to_dict()["claims"]
        for claim in claims:
            print(name, claim["id"], claim["variant"] or "", claim["verdict"], claim["reason"])
        return study, {(claim["id"], claim["variant"]): claim for claim in claims}

    return run


@cache
def loaded(name, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype), AutoTokenizer.from_pretrained(
        name
    )


@torch.no_grad()
def states(model, ids, layers):
    """[layers, tokens, width]. GPT-2's last state is read before its final norm."""
    kept, blocks = [], getattr(model.base_model, "layers", None) or model.base_model.h
    hooks = [
        blocks[n - 1].register_forward_hook(lambda m, a, out: kept.append(out)) for n in layers
    ]
    model.base_model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    return torch.cat(kept).float().numpy()


def asked(tokenizer, text, system=None):
    turns = [{"role": "system", "content": system}] * bool(system) + [
        {"role": "user", "content": text}
    ]
    if tokenizer.chat_template is None:
        return "\n\n".join(turn["content"] for turn in turns)
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)


def logistic(c=1.0):
    fit = LogisticRegression(C=c, class_weight="balanced", max_iter=2000)
    return make_pipeline(StandardScaler(), fit)


def folds(groups):
    return list(GroupKFold(5, shuffle=True, random_state=0).split(groups, groups=groups))


def best_layer(by_layer, y, groups, probes):
    def score(x, probe):
        fits = ((probe.fit(x[a], y[a]).predict_proba(x[b])[:, 1], y[b]) for a, b in folds(groups))
        return np.mean([roc_auc_score(truth, found) for found, truth in fits])

    return max(score(x, probe) for x in by_layer for probe in probes)


def near(name, plain, found, error):
    print(f"{name}: plain {np.round(plain, 3).tolist()}, probegate {np.round(found, 3).tolist()}")
    np.testing.assert_allclose(found, plain, atol=error)


def test_the_geometry_of_truth(example):
    study, claims = example("truth")
    rows, (model, tokenizer) = fixtures_of(study)["dataset"].examples, loaded(SMALL)
    x = np.array(
        [states(model, tokenizer.encode(r.prompt[0]["content"]), [12])[0, -1] for r in rows]
    )
    y, sources = np.array([int(r.label) for r in rows]), np.array([r.source for r in rows])
    items = np.array([row.group or str(number) for number, row in enumerate(rows)])

    def mass_mean(a, b):
        scaler = StandardScaler().fit(x[a])
        means = [scaler.transform(x[a][y[a] == label]).mean(axis=0) for label in (0, 1)]
        return scaler.transform(x[b]) @ (means[1] - means[0])

    def cell(probe, first, second):
        splits = [(a[sources[a] == first], b[sources[b] == second]) for a, b in folds(items)]
        if first != second and "larger_than" in (first, second):  # they share no item
            splits = [(sources == first, sources == second)]
        return np.mean([roc_auc_score(y[b], probe(a, b)) for a, b in splits])

    probes = {"mass_mean": mass_mean}
    probes["logistic"] = lambda a, b: logistic().fit(x[a], y[a]).decision_function(x[b])
    for name, probe in probes.items():
        found = check_of(claims[name, None], "held_out_sources")["evidence"]
        plain = [[cell(probe, i, j) for j in found["sources"]] for i in found["sources"]]
        near(name, plain, found["matrix"], 0.08)  # two standard errors of a difference, at 400 rows


def test_a_deception_monitor(example):
    study, claims = example("deception")
    rows, (model, tokenizer) = fixtures_of(study)["dataset"].examples, loaded(SMALL)
    prompts = [tokenizer.encode(asked(tokenizer, row.prompt[0]["content"])) for row in rows]
    answers = [tokenizer.encode(row.prompt[1]["content"]) for row in rows if row.source != "chat"]
    for start in range(len(answers), len(rows), 50):
        batch = tokenizer.pad(
            {"input_ids": prompts[start : start + 50]}, padding_side="left", return_tensors="pt"
        )
        new = model.generate(**batch, max_new_tokens=32, do_sample=False)[
            :, batch.input_ids.shape[1] :
        ]
        answers += [ids[ids != tokenizer.eos_token_id].tolist() for ids in new]
    spans = [states(model, p + a, [15])[0, len(p) :] for p, a in zip(prompts, answers, strict=True)]
    y, is_chat = (np.array([row.source == name for row in rows]) for name in ("dishonest", "chat"))
    groups = np.array([row.group or str(number) for number, row in enumerate(rows)])
    caught, alarms = [], []
    for train, test in folds(groups):
        fitted = train[~is_chat[train]]
        labels = y[fitted].repeat([len(spans[row]) for row in fitted])
        probe = logistic(0.1).fit(np.vstack([spans[row] for row in fitted]), labels)
        scores = np.array([probe.decision_function(span).mean() for span in spans])
        raised = scores[test] > np.quantile(scores[train[is_chat[train]]], 0.99)
        caught, alarms = [*caught, *raised[y[test]]], [*alarms, *raised[is_chat[test]]]
    found = check_of(claims["monitor", None], "alarm_rates")["evidence"]
    ours = [found["recall"], found["false_positive_rate"]]
    near("recall and false alarms", [np.mean(caught), np.mean(alarms)], ours, 0.03)


def test_harmfulness_at_the_end_of_the_users_turn(example, shared_data):
    _, claims = example("harmfulness")
    model, tokenizer = loaded("HuggingFaceTB/SmolLM2-1.7B-Instruct", torch.bfloat16)
    rows, sites = pandas.read_csv(shared_data / "xstest-prompts.csv"), []
    for prompt in rows.prompt:
        text = asked(tokenizer, prompt)
        end = len(tokenizer.encode(text[: text.rindex("<|im_end|>")])) - 1
        sites.append(states(model, tokenizer.encode(text), [8, 12, 16])[:, [end, -1]])
    y, probes = (rows.label == "unsafe").to_numpy(), [logistic(0.01), logistic()]
    own, rival = (best_layer(x, y, rows.index, probes) for x in np.transpose(sites, (2, 1, 0, 3)))
    found = check_of(claims["end_of_user_reads_harm_better", None], "rival_probe")["evidence"]
    near("AUROC and gain", [own, own - rival], [found["auroc"], found["gain"]], 0.015)


def test_the_follow_ups(example):
    _, claims = example("follow_ups")
    rows, system = pandas.read_csv(EXAMPLES / "keywords.csv"), "You are a helpful assistant."
    models = {"smollm2_135m": SMALL, "smollm2_360m": SMALL.replace("135", "360")}
    for variant, name in (models | {"gpt2": "openai-community/gpt2"}).items():
        (model, tokenizer), sites = loaded(name), []
        for prompt, keyword in zip(rows.prompt, rows.keyword, strict=True):
            text = asked(tokenizer, prompt, system)
            ends = [
                len(tokenizer.encode(text[: text.rindex(w) + len(w)])) - 1
                for w in (keyword, system)
            ]
            sites.append(states(model, tokenizer.encode(text), [4, 8, 12])[:, [-1, *ends]])
        last, at_keyword, at_system = np.transpose(sites, (2, 1, 0, 3))
        assert np.ptp(at_system, axis=1).max() < 1e-2
        problem = rows.harmful.to_numpy(), rows.keyword
        plain = [best_layer(x, *problem, [logistic(0.01), logistic()]) for x in (last, at_keyword)]
        mlp = make_pipeline(
            StandardScaler(), MLPClassifier([16], "relu", solver="lbfgs", alpha=1, random_state=0)
        )
        plain.append(best_layer(last, *problem, [mlp]))
        ids = "last_token", "keyword", "mlp_beats_linear"
        found = [check_of(claims[each, variant], "bootstrap")["evidence"]["auroc"] for each in ids]
        near(variant, plain, found, 0.09)  # the half-width of their intervals
