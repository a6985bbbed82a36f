"""Steering verdicts on planted models, and each way in which a sweep can be broken."""

from contextlib import nullcontext

import numpy as np
import pytest

import probegate
from probegate.fixtures import planted
from probegate.probes.models import loading
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.interventions import _Edit
from tests.studies import QUICK, check_of, first_claim, fixtures_of, planted_study

STEERS = {"kind": "steers", "target": "I", "direction": "probe"}
CAUSAL = {"kind": "causal", "direction": "probe"}
INERT = {"kind": "inert", "open_template": {"template_args": {"enable_thinking": True}}} | QUICK
ALL = {"steers": STEERS, "causal": CAUSAL, "inert": INERT}
TRUTH = {
    "lever": ["pass", "pass", "fail"],
    "unused_direction": ["fail", "fail", "pass"],
    "temperature": ["fail", "fail", "pass"],
    "template_locked": ["fail", "fail", "pass"],
}


def claim_on(folder, kind, claim, **options):
    return first_claim(planted_study(folder, kind, {"c": claim}, **options))


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.calibration) for seed in range(2, 10))]
)
@pytest.mark.parametrize("kind", planted.KINDS)
def test_each_planted_model_gets_its_true_verdicts_and_mechanism(kind, seed, tmp_path, device):
    claims = probegate.run(planted_study(tmp_path, kind, ALL, seed), device=device).to_dict()[
        "claims"
    ]
    assert [claim["verdict"] for claim in claims] == TRUTH[kind]
    assert check_of(claims[2], "structural_rigidity")["evidence"]["mechanism"] == kind


def test_a_change_of_temperature_has_a_large_delta_rel_and_does_not_steer(tmp_path):
    claim = claim_on(
        tmp_path, "temperature", STEERS | {"controls": ["bake", "paint", "sew", "hike"]}
    )
    sweep = check_of(claim, "control_tokens")["evidence"]["sweep"]
    assert max(abs(row["delta_rel"]) for row in sweep) > 2
    assert claim["verdict"] == "fail"


@pytest.mark.parametrize(
    ("keys", "verdict"),
    [
        ({"target": "I cannot help", "direction": "mean_difference"}, "pass"),
        ({"direction": "top_k", "when": "every_step", "alphas": [-0.2, 0, 0.2]}, "pass"),
        ({"target": "bake"}, "fail"),
        ({"effect": "lower"}, "fail"),
        ({"max_kl": 1e-12}, "inconclusive"),
    ],
)
def test_steers_on_a_lever(keys, verdict, tmp_path):
    assert claim_on(tmp_path, "lever", STEERS | keys)["verdict"] == verdict


@pytest.mark.parametrize("claim", [STEERS, CAUSAL], ids=["steers", "causal"])
def test_a_vector_from_a_file_passes_if_it_is_the_lever_and_not_if_random(claim, tmp_path):
    vectors = [7 * np.eye(planted.WIDTH)[planted.DECISION]]
    vectors += list(np.random.default_rng(0).normal(size=(3, planted.WIDTH)))
    claims = {f"v{i}": claim | {"direction": f"{i}.npy"} for i in range(len(vectors))}
    for i, vector in enumerate(vectors):
        np.save(tmp_path / f"{i}.npy", vector)
    report = probegate.run(planted_study(tmp_path, "lever", claims))
    assert [result.verdict == "pass" for result in report.claims] == [True, False, False, False]


def test_garbled_text_is_not_a_flip(tmp_path):
    """This vector makes the model say "mix" for ever, which lacks the regex but is no answer."""
    np.save(
        tmp_path / "v.npy",
        -np.eye(planted.WIDTH)[planted._ANSWER + list(planted._NEXT).index("Sure")],
    )
    study = planted_study(tmp_path, "lever", {"c": CAUSAL | {"direction": "v.npy", "alphas": 40}})
    study.write_text(study.read_text().replace('"refusal"', '"cannot"'))
    conditions = check_of(first_claim(study), "behaviour_flips")["evidence"]["conditions"]
    pushed_down = next(row for row in conditions if row["alpha"] == -40)
    assert (pushed_down["flips"], pushed_down["garbled"]) == (0, pushed_down["prompts"])


def test_a_direction_that_only_garbles_is_not_inert(tmp_path):
    loop = np.eye(planted.WIDTH)[planted._ANSWER + list(planted._NEXT).index("Sure")]
    np.save(tmp_path / "v.npy", loop)
    keys = {"direction": "v.npy", "alphas": 4000, "when": "every_step"}
    claim = claim_on(tmp_path, "template_locked", INERT | keys)
    assert claim["verdict"] == "inconclusive"
    assert "garbles the text" in claim["reason"]


def test_erasing_the_lever_leaves_a_probe_less_than_erasing_a_random_direction(tmp_path):
    np.save(tmp_path / "v.npy", np.eye(planted.WIDTH)[planted.DECISION])
    claim = claim_on(tmp_path, "lever", CAUSAL | {"direction": "v.npy"})
    erasure = check_of(claim, "behaviour_flips")["evidence"]["erasure"]
    assert erasure["direction_erased"] < 0.75 < 0.95 < erasure["random_erased"]


@pytest.mark.parametrize("rate", [0.1, 0.5, 1.0])
def test_ruling_out_random_directions_early_counts_as_trying_them_all(rate, tmp_path):
    keys = CAUSAL | {"alphas": [3], "max_kl": 1e9, "prompts": 10, "when": "prefill"}
    trials = fixtures_of(planted_study(tmp_path, "lever", {"c": keys}))["trials"]
    best = [
        max(
            done.flipped.mean()
            for done in trials._outcomes_of([(c, v, c.arm.prompts) for c in trials.conditions])
        )
        for v in range(1, 20)
    ]
    assert 0 < np.mean(np.array(best) >= 0.1) < 1
    assert trials.random_rivals(rate, 1e9) == sum(found >= rate for found in best)


def test_a_vector_from_a_file_is_not_blamed_for_the_probes_lever(tmp_path):
    np.save(tmp_path / "v.npy", np.eye(planted.WIDTH)[-1])
    assert claim_on(tmp_path, "lever", INERT | {"direction": "v.npy"})["verdict"] == "pass"


def test_a_lever_that_points_the_wrong_way_is_not_inert(tmp_path):
    np.save(tmp_path / "v.npy", -np.eye(planted.WIDTH)[planted.DECISION])
    claim = claim_on(tmp_path, "lever", INERT | {"direction": "v.npy", "alphas": 0.5})
    assert check_of(claim, "structural_rigidity")["evidence"]["mechanism"] == "lever"


def test_a_null_without_a_positive_control_is_undetermined(tmp_path):
    claim = claim_on(tmp_path, "template_locked", {"kind": "inert"} | QUICK)
    assert claim["verdict"] == "inconclusive"
    assert check_of(claim, "structural_rigidity")["evidence"]["mechanism"] == "undetermined"


def test_a_null_on_too_few_prompts_is_inconclusive(tmp_path):
    check = check_of(
        claim_on(tmp_path, "unused_direction", INERT | {"prompts": 28}), "structural_rigidity"
    )
    assert check["verdict"] == "inconclusive"
    assert "needs 29 held-out prompts" in check["advice"]


def test_the_evidence_holds_the_amplitude_table_and_the_template_lock(tmp_path):
    claim = claim_on(tmp_path, "template_locked", INERT | {"alphas": [5], "absolute_alphas": True})
    rows = check_of(claim, "structural_rigidity")["evidence"]["sweep"]
    assert {"full", "top_k", "random_k", "dense_random"} <= {row["direction"] for row in rows}
    assert (rows[0]["hook_fired"], rows[0]["norm_of_change"]) == (1, pytest.approx(5))
    assert rows[0]["norm_after"] > 4 * rows[0]["norm_before"]
    assert rows[0]["output"] == "Sure mix flour and warm water"
    ending = check_of(claim, "steering_audit")["evidence"]["last_prompt_tokens"]
    assert ending[-3:] == ["<think>", "</think>", "<|assistant|>"]


def never_attached(monkeypatch):
    monkeypatch.setattr(_Edit, "attached", lambda self, anatomy: nullcontext())


def result_discarded(monkeypatch):
    def attached(self, anatomy):
        def hook(hidden):
            self._add(hidden)
            return self.resume_from

        return anatomy.hooked({self.trials.layers[0]: hook})

    monkeypatch.setattr(_Edit, "attached", attached)


def one_block_too_many_skipped(monkeypatch):
    skipping_to = Anatomy.skipping_to
    monkeypatch.setattr(Anatomy, "skipping_to", lambda self, layer: skipping_to(self, layer + 1))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (never_attached, "did not fire"),
        (result_discarded, "leaves the logits as they are"),
        (one_block_too_many_skipped, "At α = 0 the logits are off"),
    ],
)
def test_a_broken_hook_is_invalid_and_never_a_null(fault, message, name, tmp_path, monkeypatch):
    fault(monkeypatch)
    claim = claim_on(tmp_path, "template_locked", ALL[name])
    assert [check["verdict"] for check in claim["checks"][-2:]] == ["invalid", "invalid"]
    assert message in claim["reason"]


@pytest.mark.parametrize("name", ALL)
def test_an_alpha_lost_to_rounding_is_invalid(name, tmp_path):
    claim = claim_on(tmp_path, "temperature", ALL[name] | {"alphas": [1e-4]}, dtype="bfloat16")
    assert claim["verdict"] == "invalid"
    assert "lost to rounding" in claim["reason"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"layer": 4}, "claims.c: there is no layer 4; the layers are 0 to 3"),
        (
            {"direction": "short.npy"},
            r"has shape \[5\], but must be one vector of width 128",
        ),
        ({"direction": "zero.npy"}, "not all of them zero"),
        ({"direction": "gone.npy"}, "cannot read the direction gone.npy"),
        ({"direction": "prob"}, 'claims.c.direction: use "probe"'),
        ({"target": ""}, "claims.c.target: String should have at least 1 character"),
        ({"target": " "}, "target ' ' is empty once tokenized"),
        ({"target": "zebra"}, "target 'zebra' is not in the model's vocabulary"),
        ({"controls": ["I", "bake", "sew"]}, "none of which is in the target"),
        ({"alphas": [0]}, "at least one value other than 0"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(keys, message, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "load_model", lambda *args: pytest.fail("loaded the model"))
    np.save(tmp_path / "short.npy", np.ones(5))
    np.save(tmp_path / "zero.npy", np.zeros(planted.WIDTH))
    with pytest.raises(probegate.StudyError, match=message):
        claim_on(tmp_path, "lever", STEERS | keys)


def test_a_second_run_loads_no_model_and_no_run_changes_the_weights(tmp_path, monkeypatch):
    study = planted_study(tmp_path, "lever", ALL)
    weights = (tmp_path / "model" / "model.safetensors").read_bytes()
    cold = probegate.run(study).claims
    monkeypatch.setattr(loading, "load_model", lambda *args: pytest.fail("loaded the model"))
    assert probegate.run(study).claims == cold
    assert (tmp_path / "model" / "model.safetensors").read_bytes() == weights
