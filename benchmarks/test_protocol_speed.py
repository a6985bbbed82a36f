"""The layer search and the transfer matrix beside plain scripts, from prompts to figures."""

import csv

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks import inputs
from benchmarks.test_capture_speed import sorted_loop
from probegate.probes.steering.steers import SteersTrials
from tests.studies import fixtures_of


def test_layer_search(versus, shared_data, tmp_path_factory):
    """31 layers x 8 doses x 24 prompts. The script does one layer's trials, which are scaled up."""
    (model, tokenizer), layer = inputs.small_model(), 15
    texts = inputs.alpaca_prompts(shared_data, 200)
    data = {"rows": [{"text": t, "y": " the " in t} for t in texts], "text": "text", "label": "y"}
    claims = {"c": {"kind": "steers", "layer": "auto", "target": "I"}}
    study = {"model": (model, tokenizer), "data": [data], "claims": claims}

    def ours():
        fixtures = fixtures_of(study, cache=tmp_path_factory.mktemp("cache"))
        assert len(fixtures["search"].curve) >= model.config.num_hidden_layers
        return SteersTrials(fixtures["rig_at"]((layer,), True), fixtures["outcome"], 0)

    trials = ours()
    fed = tokenizer.pad({"input_ids": [list(p.ids) for p in trials.rig.runner.prompts]})
    fed, vector = fed.convert_to_tensors("pt").to(model.device), trials.rig.lever.vector

    @torch.inference_mode()
    def hooked_pass(scale):
        def add(module, args, hidden):
            hidden[:, -1] += scale * torch.tensor(vector).to(hidden)

        with model.model.layers[layer - 1].register_forward_hook(add):
            logits = model(**fed, logits_to_keep=1).logits[:, 0]
        return logits.log_softmax(dim=1)[:, trials.outcome.target[0]].cpu().numpy()

    found, plain = versus(
        ours,
        lambda: [hooked_pass(dose.scale) for dose in trials.doses],
        target=5,
        scale=model.config.num_hidden_layers,
    )
    np.testing.assert_allclose(found.shifts["log_probability"][0], plain, atol=2e-3)


def test_transfer_matrix(versus, shared_data, tmp_path_factory):
    (model, tokenizer), layer, sources = inputs.small_model(), 12, {}
    for name in ("cities", "neg-cities", "larger-than"):
        with (shared_data / f"truth-{name}.csv").open(encoding="utf-8") as stream:
            sources[name] = [
                {"text": row["statement"], "label": int(row["label"]), "group": row.get("city", n)}
                for n, row in enumerate(csv.DictReader(stream))
            ][:400]
    columns = {name: name for name in ("text", "label", "group")}
    data = [{"rows": rows, "source": name} | columns for name, rows in sources.items()]
    claims = {"c": {"kind": "generalizes", "layers": [layer], "C": 1.0}}
    study = {"model": (model, tokenizer), "data": data, "claims": claims}

    def plain():
        y, groups, texts = (
            np.array([str(row[key]) for rows in sources.values() for row in rows])
            for key in ("label", "group", "text")
        )
        x = sorted_loop(model, tokenizer, texts.tolist())[layer]
        source, found = np.repeat(range(3), list(map(len, sources.values()))), np.zeros((3, 3))
        for train, test in GroupKFold(5, shuffle=True, random_state=0).split(x, y, groups):
            for first in range(3):
                probe = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
                with threadpool_limits(1):
                    probe.fit(x[own := train[source[train] == first]], y[own])
                for second, rows in enumerate(test[source[test] == each] for each in range(3)):
                    found[first, second] += roc_auc_score(y[rows], probe.decision_function(x[rows]))
        return found / 5

    found, expected = versus(
        lambda: fixtures_of(study, cache=tmp_path_factory.mktemp("cache"))["transfer"], plain, 5
    )
    np.testing.assert_allclose(np.diag(list(found.values())), np.diag(expected), atol=0.1)
