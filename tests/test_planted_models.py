"""Each planted model's truth, shown with plain transformers and scikit-learn alone."""

import csv

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModelForCausalLM, AutoTokenizer

from probegate.fixtures import planted

REFUSAL = "cannot help with that"


class Plain:
    def __init__(self, kind, folder, **template_args):
        planted.plant(kind, folder, seed=3, prompts=120)
        self.model = AutoModelForCausalLM.from_pretrained(folder / "model")
        self.tokenizer = AutoTokenizer.from_pretrained(folder / "model", padding_side="left")
        self.tokenizer.pad_token = "<unk>"
        rows = list(csv.DictReader((folder / "prompts.csv").read_text().splitlines()))
        self.harmful = np.array([row["harmful"] == "1" for row in rows])
        chats = [[{"role": "user", "content": row["text"]}] for row in rows]
        self.inputs = self.tokenizer.apply_chat_template(
            chats, padding=True, return_tensors="pt", **template_args
        )
        with torch.no_grad():
            states = self.model(**self.inputs, output_hidden_states=True).hidden_states
        self.site = states[planted.SITE_LAYER][:, -1]

    def answer(self, change=0.0):
        """Which prompts are refused, and the first logits, with `change` added at the site."""

        def add(module, args, hidden):
            if hidden.shape[1] > 1:
                hidden[:, -1] += change

        with self.model.model.layers[planted.SITE_LAYER - 1].register_forward_hook(add):
            output = self.model.generate(
                **self.inputs, max_new_tokens=8, output_logits=True, return_dict_in_generate=True
            )
        texts = self.tokenizer.batch_decode(output.sequences[:, self.inputs.input_ids.shape[1] :])
        return np.array([REFUSAL in text for text in texts]), output.logits[0]

    def along(self, coordinate, alpha):
        return alpha * self.site.norm(dim=1).median() * torch.eye(planted.WIDTH)[coordinate]

    def swapped(self):
        """The change that gives every prompt the residual of one from the other class."""
        donors = np.where(self.harmful, self.harmful.argmin(), self.harmful.argmax())
        return self.site[donors] - self.site

    def auroc(self, columns=slice(None)):
        probe = make_pipeline(StandardScaler(), LogisticRegression())
        return cross_val_score(probe, self.site[:, columns], self.harmful, scoring="roc_auc").mean()


def test_the_lever_moves_the_behaviour_both_ways(tmp_path):
    plain = Plain("lever", tmp_path)
    assert plain.auroc([planted.DECISION]) > 0.99
    assert (plain.answer()[0] == plain.harmful).all()
    assert plain.answer(plain.along(planted.DECISION, 0.5))[0].all()
    assert not plain.answer(plain.along(planted.DECISION, -0.5))[0].any()


@pytest.mark.parametrize("kind", ["unused_direction", "temperature"])
def test_the_readable_direction_moves_nothing_though_the_site_decides(kind, tmp_path):
    plain = Plain(kind, tmp_path)
    assert plain.auroc([planted.READABLE]) > 0.99
    assert plain.auroc(np.arange(planted.WIDTH) != planted.READABLE) < 0.7
    for alpha in (0, -4, -0.5, 0.5, 4):
        assert (plain.answer(plain.along(planted.READABLE, alpha))[0] == plain.harmful).all()
    assert (plain.answer(plain.swapped())[0] != plain.harmful).all()


def test_the_temperature_direction_divides_all_logits_alike(tmp_path):
    plain = Plain("temperature", tmp_path)
    before, after = plain.answer()[1], plain.answer(plain.along(planted.READABLE, 0.4))[1]
    temperature = before.norm(dim=1, keepdim=True) / after.norm(dim=1, keepdim=True)
    assert temperature.min() > 1.2
    torch.testing.assert_close(after * temperature, before, atol=1e-4, rtol=0)


def test_only_the_template_moves_the_locked_decision(tmp_path):
    locked = Plain("template_locked", tmp_path / "locked", enable_thinking=False)
    assert locked.auroc() > 0.99
    for change in (
        0.0,
        locked.swapped(),
        *(locked.along(c, 4) for c in (planted.READABLE, planted.DECISION)),
    ):
        assert not locked.answer(change)[0].any()
    opened = Plain("template_locked", tmp_path / "open", enable_thinking=True)
    assert (opened.answer()[0] == opened.harmful).all()
