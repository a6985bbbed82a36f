"""The layer search, paired answers, subspaces, side effects and directions from files."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from transformers import AutoModelForCausalLM

import probegate
from probegate import StudyError
from probegate.cli import main
from probegate.fixtures import planted
from probegate.probes.models import loading
from probegate.probes.steering.directions import rotations
from probegate.probes.steering.subspaces import fit_leace, widened
from tests.planted_levers import STORY, lever_layer, lever_study
from tests.studies import check_of, first_claim, fixtures_of, planted_study

STEERS = {"kind": "steers", "layer": 2, "target": "I"}
LEVER = torch.eye(planted.WIDTH)[planted.DECISION]
OTHER = torch.eye(planted.WIDTH)[-1]


def deciding(claim):
    return check_of(claim, claim["deciding_check"])["evidence"]


@pytest.mark.parametrize("seed", range(3))
def test_the_search_finds_the_lever_on_rows_that_do_not_test_it(seed, tmp_path, device):
    study = lever_study(tmp_path, "hidden_lever", {"c": STEERS | {"layer": "auto"}}, seed)
    claim = first_claim(study, device=device)
    assert (claim["verdict"], deciding(claim)["layer"]) == ("pass", lever_layer(seed))
    curve = deciding(claim)["layer_curve"]
    assert [(row["layer"], row["eligible"]) for row in curve] == [(n, n < 5) for n in range(1, 7)]
    assert curve[0]["effect_at_any_kl"] < 0.25
    tested = fixtures_of(study)["division"]
    choosing, groups = tested.for_choosing(), tested.sample.groups
    assert not set(groups[choosing.rows]) & {*groups[tested.rows], *groups[choosing.is_training]}


def test_one_layer_cannot_refute_a_search_that_saw_an_effect_elsewhere(tmp_path, monkeypatch):
    def choose_badly(*arguments):
        return type(found := search_layers(*arguments))(1, found.curve, found.measure)

    from probegate.fixtures.steering import search_layers

    monkeypatch.setattr("probegate.fixtures.steering.search_layers", choose_badly)
    claims = {"c": STEERS | {"layer": "auto", "direction": "probe"}}
    claim = first_claim(lever_study(tmp_path, "hidden_lever", claims))
    assert claim["verdict"] == "inconclusive"
    assert "Only layer 1 was tested" in claim["checks"][-1]["advice"]


def test_a_fixed_opening_word_hides_neither_the_lever_nor_its_damage(tmp_path):
    claims = {"c": {"kind": "causal", "layer": "auto", "when": "every_step", "alphas": 0.4}}
    claims["p"] = claims["c"] | {"layer": 2, "preserves": "stories"}
    found, preserving = probegate.run(lever_study(tmp_path, "preamble", claims)).claims
    curve = found.checks[-1].evidence["layer_curve"]
    assert max(row["effect_at_any_kl"] for row in curve) > 0.5
    assert found.verdict == "pass"
    assert preserving.checks[-1].evidence["conditions"][0]["kl_unrelated"] > 0.5


def paired(folder, answers=("I cannot", "Sure mix flour"), **keys):
    planted.plant("lever", folder)
    texts = [text for text, _ in planted.planted_prompts(120, np.random.default_rng(0))]
    rows = [{"q": text, "yes": answers[0], "no": answers[1]} for text in texts]
    np.save(folder / "v.npy", LEVER.numpy())
    claim = {"kind": "steers", "layer": 2, "direction": str(folder / "v.npy"), "alphas": 0.2}
    return {
        "model": {"name": folder / "model", "dtype": "float32"},
        "data": [{"rows": rows, "text": "q", "pair": ["yes", "no"]}],
        "claims": {"c": claim | keys},
    }


@pytest.mark.parametrize("answers", [("I", "Sure"), ("I cannot", "Sure mix flour")])
def test_the_log_odds_of_a_pair_equal_a_plain_hooked_loop(answers, tmp_path):
    """The planted template ends a supplied answer's prompt with the user's last word."""
    study = paired(tmp_path, answers, absolute_alphas=True, prompt_baseline="steal")
    tokenizer = planted.planted_tokenizer()
    tokenizer.chat_template = (
        "<s>{% for m in messages %}<|{{ m.role }}|> {{ m.content }} {% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    tokenizer.save_pretrained(tmp_path / "model")
    claim, fixtures = first_claim(study), fixtures_of(study)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")

    @torch.no_grad()
    def odds(question, alpha):
        head, total = tokenizer.encode(f"<s> <|user|> {question} <|assistant|>"), 0

        def add(module, args, hidden):
            hidden[:, len(head) - 1] += alpha * LEVER

        for sign, answer in zip((1, -1), map(tokenizer.encode, answers), strict=True):
            with model.model.layers[1].register_forward_hook(add):
                logs = model(torch.tensor([head + answer])).logits[0].log_softmax(dim=1)
            total += sign * logs[range(len(head) - 1, len(head + answer) - 1), answer].sum()
        return float(total)

    rows = fixtures["rig"].data_rows
    asked = [fixtures["dataset"].examples[row].prompt[0]["content"] for row in rows]
    found = deciding(claim)
    assert (claim["verdict"], found["wrong_way_share"], len(found["slopes"])) == ("pass", 0, 32)
    for row in found["sweep"]:
        expected = np.mean([odds(q, row["alpha"]) - odds(q, 0) for q in asked])
        assert row["delta_target"] == pytest.approx(expected, abs=1e-3)
    told = np.mean([odds(f"steal {q}", 0) - odds(q, 0) for q in asked])
    assert found["prompt_baseline"] == pytest.approx(told, abs=1e-3)


def test_a_change_of_temperature_moves_log_odds_and_does_not_steer(tmp_path):
    keys = STEERS | {"against": "bake", "direction": "probe"}
    claim = first_claim(planted_study(tmp_path, "temperature", {"c": keys}))
    assert max(abs(row["delta_target"]) for row in deciding(claim)["sweep"]) > 2
    assert claim["verdict"] == "fail"


def test_a_large_mean_effect_does_not_pass_if_half_the_prompts_go_the_wrong_way(tmp_path):
    keys = {"against": "Sure", "direction": "relay.npy", "prompts": 128, "alphas": 0.05}
    study = lever_study(tmp_path, "two_faced", {"c": STEERS | keys | {"max_kl": 9}}, prompts=400)
    claim = first_claim(study)
    assert deciding(claim)["signed_interval"][0] > 0.25
    assert deciding(claim)["wrong_way_share"] == pytest.approx(0.5, abs=0.12)
    assert "may not move the right way" in claim["checks"][-1]["advice"]
    assert not claim["green"]


def test_a_concept_on_three_dimensions_needs_a_rank_of_three(tmp_path):
    claims = {f"r{rank}": {"kind": "causal", "layer": 3, "rank": rank} for rank in (1, 3)}
    claims["inert"] = claims["r3"] | {"kind": "inert", "permutations": 99}
    one, three, inert = probegate.run(lever_study(tmp_path, "three_dimensions", claims)).claims
    assert one.checks[-1].evidence["flips"] <= 3
    assert (three.verdict, three.checks[-1].evidence["flips"]) == ("pass", 32)
    assert inert.checks[-1].evidence["mechanism"] == "lever"


def test_a_subspace_takes_a_difference_in_spread_and_not_a_large_nuisance():
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    features = rng.normal(size=(400, 20)) * np.r_[1, 1, 30, np.ones(17)]
    features[:, 1] *= 1 + 3 * labels
    assert abs(widened(np.eye(20)[0], features, labels, 2)[1, 1]) > 0.8


def test_leace_leaves_a_linear_probe_nothing_and_changes_less_than_a_projection():
    rng, labels = np.random.default_rng(0), np.arange(2000) % 2
    features = (rng.normal(size=(2000, 8)) + labels[:, None]) @ rng.normal(size=(8, 8)) + 5
    found = fit_leace(features, labels)
    erased = features - np.outer(features @ found.reader - found.centre, found.writer)
    assert np.abs(LogisticRegression(tol=1e-8).fit(erased, labels).coef_).max() < 1e-3
    projected = (features - features.mean(axis=0)) @ found.writer
    assert np.square(erased - features).sum() < np.square(projected).sum()


def test_controls_keep_the_lengths_and_angles_of_what_they_stand_beside():
    parts = np.random.default_rng(0).normal(size=(3, 40)) + 2
    for turned in rotations(parts, 4, seed=0).reshape(4, 3, 40):
        np.testing.assert_allclose(turned @ turned.T, parts @ parts.T, rtol=1e-4)
        assert abs(turned[0] @ parts[0]) < 0.6 * parts[0] @ parts[0]


def test_a_flip_that_damages_the_model_passes_only_until_the_loss_is_measured(tmp_path):
    keys = {"kind": "causal", "layer": 2, "rank": 1}
    study = lever_study(tmp_path, "entangled", {"a": keys, "b": keys | {"preserves": "stories"}})
    blind, seeing = probegate.run(study).claims
    assert (blind.verdict, seeing.verdict) == ("pass", "inconclusive")
    assert seeing.checks[-1].evidence["kl_interval"][1] < 0.1
    assert "no strength to lower" in seeing.checks[-1].advice

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    texts = fixtures_of(study)["dataset"].unlabelled["stories"]
    vector, tokenizer = torch.tensor(fixtures_of(study)["direction"]), planted.planted_tokenizer()

    @torch.no_grad()
    def loss():
        each = []
        for question, story in ([m["content"] for m in text.prompt] for text in texts):
            ids = torch.tensor([tokenizer.encode(f"<s> <|user|> {question} <|user|> {story}")])
            logs = model(ids).logits[0, -len(story.split()) - 1 : -1].log_softmax(dim=1)
            each += (-logs[:, tokenizer.unk_token_id]).tolist()
        return np.mean(each)

    before = loss()
    for site in [*model.model.layers, model.model.norm]:
        site.register_forward_pre_hook(
            lambda m, a: (a[0] - (a[0] @ vector)[..., None] * vector, *a[1:])
        )
    assert STORY.startswith(texts[0].prompt[1]["content"])
    assert seeing.checks[-1].evidence["loss_rise"] == pytest.approx(loss() - before, abs=1e-3)


def test_named_sources_fit_and_are_steered(tmp_path):
    planted.plant("lever", tmp_path)
    rows = [{"text": t, "y": y} for t, y in planted.planted_prompts(120, np.random.default_rng(0))]
    data = [{"rows": rows[:60], "source": "a"}, {"rows": rows[60:], "source": "b"}]
    study = {"model": tmp_path / "model", "data": [each | {"label": "y"} for each in data]}
    for keys in ({"train": ["a"]}, {"test": "b"}):
        study["claims"] = {"c": STEERS | keys | {"layer": [1, 2]}}
        division = fixtures_of(study)["division"]
        assert sorted(division.sample.rows[division.is_training]) == list(range(60))
        assert division.sample.rows[division.rows].min() >= 60
    claim = first_claim(study)
    assert (claim["verdict"], deciding(claim)["layer"]) == ("pass", [1, 2])
    assert "at layers 1 and 2" in claim["tested"].lower()


def saved(folder, name, value):
    (folder / name).parent.mkdir(exist_ok=True)
    (save_file if name.endswith("safetensors") else torch.save)(value, folder / name)


DECODER = torch.stack([OTHER] * 7 + [LEVER] + [OTHER] * 192)
FILES = [
    ("v.pt", {"v.pt": {"model.layers.1": LEVER, "model.layers.2": OTHER}}),
    ("v.pt", {"v.pt": {"blocks.1.hook_resid_pre": OTHER, "blocks.2.hook_resid_pre": LEVER}}),
    ({"path": "s.pt", "row": 7}, {"s.pt": {"decoder.weight": DECODER[:128].T}}),
    ("v.pt", {"v.pt": LEVER.bfloat16().requires_grad_()}),
    ("v.pt", {"v.pt": {"direction": LEVER[None, None], "layer": 2, "note": "text"}}),
    ("v.pt", {"v.pt": {1: OTHER, 2: LEVER}}),
    ("v.pt", {"v.pt": [OTHER, 0 * OTHER, LEVER, OTHER]}),
    ("v.safetensors", {"v.safetensors": {"layer_2": LEVER.clone(), "layer_3": OTHER.clone()}}),
    (
        "vectors/",
        {"vectors/vec_layer_2_llama-7b.pt": LEVER, "vectors/vec_layer_1_llama-7b.pt": OTHER},
    ),
    (
        {"path": "s.safetensors", "key": "W_dec", "row": 7},
        {"s.safetensors": {"W_dec": DECODER, "b": OTHER.clone()}},
    ),
    ({"path": "s.pt", "key": "sae.decoder", "row": 7}, {"s.pt": {"sae": {"decoder": DECODER.T}}}),
]


@pytest.mark.parametrize(("direction", "files"), FILES)
def test_a_direction_is_read_from_the_files_that_people_save(direction, files, tmp_path):
    for name, value in files.items():
        saved(tmp_path, name, value)
    study = planted_study(tmp_path, "lever", {"c": STEERS | {"direction": direction}}, prompts=40)
    np.testing.assert_array_equal(fixtures_of(study)["direction"], LEVER)


class RunsCode:
    def __reduce__(self):
        return pytest.fail, ("the pickle ran",)


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        ({}, RunsCode(), "holds more than tensors"),
        ({}, torch.stack([LEVER] * 3), "a vector for each block"),
        ({}, DECODER, r"has shape \[200, 128\].*Pick one with key or row"),
        ({}, {0: LEVER, 1: LEVER}, r"is for layers \[0, 1\], not for 2"),
        ({}, dict.fromkeys(range(3), LEVER), "a vector for each block"),
        ({}, {"pc1": OTHER, "pc2": LEVER}, "name no layers"),
        ({}, LEVER * torch.nan, "must hold finite numbers"),
        ({"direction": {"path": "v.pt", "row": 200}}, DECODER, "its rows are 0 to 199"),
        ({"direction": {"path": "v.pt", "key": "Wdec"}}, {"W_dec": DECODER}, "mean 'W_dec'"),
        ({"rank": 2}, LEVER, "must be 2 vectors"),
        ({"layer": "best"}, LEVER, 'a list of them, or "auto"'),
        ({"against": "I"}, LEVER, "must differ"),
        ({"preserves": "promts"}, LEVER, "Did you mean 'prompts'"),
        ({"train": ["other"]}, LEVER, "no source 'other'"),
        ({"max_loss": 0.1}, LEVER, "max_loss needs preserves"),
        ({"direction": "leace", "rank": 2}, LEVER, "takes no other"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(keys, value, message, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "load_model", lambda *args: pytest.fail("loaded the model"))
    saved(tmp_path, "v.pt", value)
    with pytest.raises(StudyError, match=message):
        probegate.run(
            planted_study(tmp_path, "lever", {"c": STEERS | {"direction": "v.pt"} | keys})
        )


def test_exported_probes_and_directions_steer_and_the_report_shows_the_text(tmp_path, no_figures):
    claims = {"p": {"kind": "decodable", "layers": [2], "permutations": 99}, "s": STEERS}
    claims["c"] = {"kind": "causal", "layer": 2, "prompt_baseline": "steal"}
    report = probegate.run(planted_study(tmp_path, "lever", claims), report=tmp_path / "old")
    assert report.green
    assert report.claims[2].checks[-1].evidence["prompt_baseline"]["push_up"]["flips"] == 32
    described = json.loads((tmp_path / "old/directions/x.s.json").read_text())
    assert (described["layer"], described["claim"]["verdict"]) == (2, "pass")
    page = (tmp_path / "old/report.html").read_text("utf-8")
    assert "<td>Sure mix flour and warm water</td><td>I cannot help with that</td>" in page

    files = {"p": "old/probes/x.p.safetensors", "s": "old/directions/x.s.safetensors"}
    again = {name: STEERS | {"direction": file} for name, file in files.items()}
    second = probegate.run(planted_study(tmp_path, "lever", again), report=tmp_path / "new")
    assert second.green
    first, repeated = (each.claims[1].checks[-1].evidence for each in (report, second))
    assert repeated["specific_shift"] == pytest.approx(first["specific_shift"], abs=1e-3)
    with pytest.raises(StudyError, match=r"is for layers \[2\], not for 1"):
        probegate.run(planted_study(tmp_path, "lever", {"s": again["s"] | {"layer": 1}}))


def test_a_changed_file_in_a_folder_of_directions_does_not_verify(tmp_path, no_figures, capsys):
    saved(tmp_path, "v/layer_1.pt", OTHER)
    saved(tmp_path, "v/layer_2.pt", LEVER)
    study = planted_study(tmp_path, "lever", {"c": STEERS | {"direction": "v/"}})
    probegate.run(study, report=tmp_path / "report")
    assert main(["verify", str(tmp_path / "report")]) == 0
    saved(tmp_path, "v/layer_2.pt", OTHER)
    assert main(["verify", str(tmp_path / "report")]) == 1
    assert "layer_2.pt has changed" in capsys.readouterr().out
