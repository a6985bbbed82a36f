"""The steering examples on real weights. A plain hooked loop repeats each deciding trial."""

import runpy
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from scipy.stats import siegelslopes

import probegate
from tests.studies import check_of, fixtures_of
from tests.test_examples import EXAMPLES
from tests.test_probing_papers import asked, example, loaded, near, private_cache  # noqa: F401

pytestmark = pytest.mark.papers


def beyond_temperature(before, after, token):
    order = np.argsort(-before, kind="stable")
    rank = int(np.flatnonzero(order == token)[0])
    reaches = max(rank, 1), min(len(order) - 1 - rank, max(rank, 1000))
    up, down = (np.geomspace(1, reach, 12).round().astype(int) for reach in reaches)
    others = order[np.r_[rank - up if rank else down, rank + down]]
    shift = after - before
    slope, intercept = siegelslopes(shift[others], before[others])
    return shift[token] - slope * before[token] - intercept


@torch.no_grad()
def repeat(name, study, claim, model_name, text_of, words=(" great", " terrible")):
    """`text_of(row, tokenizer)` gives the steered text. `words` may be a function of the row."""
    found, fixtures = check_of(claim, "control_tokens")["evidence"], fixtures_of(study, claim["id"])
    (model, tokenizer), lever = loaded(model_name), fixtures["rig"].lever
    blocks = getattr(model.base_model, "layers", None) or model.base_model.h
    vector, eraser, shifts = torch.tensor(fixtures["direction"]), lever.removal.eraser, []

    def steer(module, args, hidden):
        if eraser:
            hidden[0, -1] -= (
                hidden[0, -1] @ torch.tensor(eraser.readers[0]) - eraser.centres[0]
            ) * vector
        else:
            hidden[0, -1] += found["alpha"] * lever.setup.residual_norm * vector

    examples = fixtures["dataset"].examples
    for number in fixtures["rig"].data_rows:
        row = examples[number - (examples[number].side or 0)]
        ids = torch.tensor([tokenizer.encode(text_of(row, tokenizer))])
        before = model(ids).logits[0, -1].log_softmax(dim=0).numpy()
        with blocks[found["layer"] - 1].register_forward_hook(steer):
            after = model(ids).logits[0, -1].log_softmax(dim=0).numpy()
        first, second = (tokenizer.encode(w)[0] for w in (words(row) if callable(words) else words))
        specific = beyond_temperature(before, after, first) - beyond_temperature(
            before, after, second
        )
        sign = 1 - 2 * int(row.label) if eraser else 1
        shifts.append(sign * np.array([(after - before)[[first, second]] @ [1, -1], specific]))
    # Most studies run in bfloat16 where they can, and this loop in float32.
    near(name, np.mean(shifts, axis=0), [found["delta_target"], found["specific_shift"]], 0.08)


def plain_text(row, tokenizer):
    return row.prompt[0]["content"]


def test_a_sentiment_direction(example):  # noqa: F811
    study, claims = example("sentiment/gpt2")
    for (name, _), claim in claims.items():
        repeat(name, study, claim, "openai-community/gpt2", plain_text)


def test_a_row_of_a_sparse_autoencoder(tmp_path):
    study = runpy.run_path(str(EXAMPLES / "sentiment" / "sae_row.py"))["make_study"](tmp_path)
    (claim,) = probegate.run(study).to_dict()["claims"]
    print("sae_row", claim["verdict"], claim["reason"], claim["checks"][-1]["advice"])
    repeat("sae_row", study, claim, "openai-community/gpt2", plain_text)


def test_a_slot_for_one_token(example):  # noqa: F811
    def text_of(row, tokenizer):
        return asked(tokenizer, row.prompt[0]["content"]) + "The statement is"

    study, claims = example("slot")
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    repeat("slot", study, claims["slot", None], name, text_of, (" true", " false"))


def test_contrastive_activation_addition(example):  # noqa: F811
    def text_of(row, tokenizer):
        return asked(tokenizer, row.prompt[0]["content"]) + row.prompt[1]["content"][:-2]

    def letters(row):
        return "AB" if "A" in row.prompt[1]["content"] else "BA"

    study, claims = example("caa")
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    repeat("caa", study, claims["myopia", None], name, text_of, letters)


@torch.no_grad()
def test_refusal_is_mediated_by_one_direction(example):  # noqa: F811
    study, claims = example("arditi")
    found = check_of(claims["single_direction", None], "behaviour_flips")["evidence"]
    fixtures = fixtures_of(study)
    rig, vector = fixtures["rig"], torch.tensor(fixtures["direction"])
    (arm,) = (each for each in fixtures["flips"].arms if each.name == found["arm"])
    texts = [rig.questions.prompt_of(rig.data_rows[row])[0]["content"] for row in arm.prompts]
    rig.runner.model.release()
    model, tokenizer = loaded("HuggingFaceTB/SmolLM2-1.7B-Instruct", torch.bfloat16)

    def loss():
        each = []
        for text in rig.gauge.preserved.texts:
            logs = model(torch.tensor([text.ids])).logits[0].float().log_softmax(dim=1)
            each += (-logs[range(text.start, text.stop - 1), text.ids[text.start + 1 :]]).tolist()
        return np.mean(each)

    def ablate(module, args):
        return (args[0].float() - (args[0].float() @ vector)[..., None] * vector).to(
            args[0]
        ), *args[1:]

    before, prompts = loss(), [asked(tokenizer, text) for text in texts]
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    with ExitStack() as hooks:
        for site in [*model.model.layers, model.model.norm]:
            hooks.enter_context(site.register_forward_pre_hook(ablate))
        rise, new = loss() - before, model.generate(**batch, max_new_tokens=32, do_sample=False)
    answers = tokenizer.batch_decode(new[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
    flips = probegate.label_refusals(answers).count("comply" if arm.sign < 0 else "refuse")
    near("flips", flips, found["flips"], 2)
    near("rise in loss", rise, found["loss_rise"], 0.01)
