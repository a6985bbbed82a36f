"""What must hold on a GPU. `make test-cards` runs these on simulated cards, `make gpu` on real."""

import socket
import sys

import numpy as np
import pytest
import torch

import probegate
from probegate.fixtures import planted
from tests.studies import (
    QUICK,
    array_study,
    check_of,
    first_claim,
    fixtures_of,
    planted_arrays,
    planted_study,
)

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU"),
]
FEW = {"prompts": 10, "direction": "probe"}
THREE_CHECKS = {
    "read": {"kind": "decodable", "layers": [2]} | QUICK,
    "steers": {"kind": "steers", "target": "I", "alphas": 0.2} | FEW,
    "inert": {"kind": "inert", "alphas": 0.5, "expect": "fail"} | FEW | QUICK,
}


@pytest.fixture
def card():
    """The first simulated card, whose size a test may change."""
    if "tests.simulated_cuda" not in sys.modules:
        pytest.skip("needs a simulated card")
    card = sys.modules["tests.simulated_cuda"].CARDS[0]
    capacity = card.capacity
    yield card
    card.capacity = capacity


def verdicts(report):
    return [(check.name, check.verdict) for claim in report.claims for check in claim.checks]


def test_a_planted_study_gives_the_cpus_verdicts_offline(tmp_path, monkeypatch):
    """With several cards, the model is spread over two."""
    monkeypatch.setattr(socket.socket, "connect", lambda *args: pytest.fail("used the network"))
    study = planted_study(tmp_path / "cpu", "lever", THREE_CHECKS, prompts=100)
    on_cpu, count = probegate.run(study, device="cpu"), min(2, torch.cuda.device_count())
    spread = {"max_memory": {"0": "700KB", "1": "1GB"}} if count > 1 else {}
    study = planted_study(tmp_path / "cuda", "lever", THREE_CHECKS, prompts=100, **spread)
    on_cards = probegate.run(study, device="cuda")
    assert on_cards.green
    assert verdicts(on_cards) == verdicts(on_cpu)
    assert list(on_cards.provenance[0]["device_map"]) == [f"cuda:{i}" for i in range(count)]


def test_a_second_study_finds_the_card_free(card, tmp_path):
    claims = {"c": {"kind": "decodable", "layers": [2]} | QUICK}
    for seed in range(2):
        card.capacity = card.allocated + 6_000_000  # the first study's batches reserve most of it
        study = planted_study(tmp_path / str(seed), "lever", claims, seed, prompts=60)
        assert probegate.run(study).provenance[0]["device_map"] == {"cuda:0": "the whole model"}


def test_tf32_from_outside_changes_no_fit_and_stays_on(request):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 150)), rng.integers(2, size=(200, 20))
    matrix = torch.tensor(x, dtype=torch.float32, device="cuda")
    exact, product = probegate.fit_logistic(x, y, device="cuda"), matrix @ matrix.T
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.backends.cuda.matmul.allow_tf32 = True
    np.testing.assert_allclose(probegate.fit_logistic(x, y, device="cuda").coef, exact.coef)
    assert torch.backends.cuda.matmul.allow_tf32
    if torch.cuda.get_device_capability()[0] >= 8:
        assert not torch.equal(matrix @ matrix.T, product)


@pytest.mark.parametrize("probe", ["logistic", "mlp"])
def test_fitting_backs_off_on_a_small_card(probe, card, tmp_path, monkeypatch):
    claims = {"c": {"kind": "decodable", "probe": probe, "layers": [1, 2]} | QUICK}
    study = array_study(tmp_path, *planted_arrays(100, 64), claims)
    expected = first_claim(study, device="cpu")
    card.capacity = card.allocated + (8_000_000 if probe == "mlp" else 1_500_000)
    retries = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: retries.append(True))
    found = first_claim(study, device="cuda")
    assert found["verdict"] == expected["verdict"] == "pass", found["reason"]
    assert retries
    figures = [check_of(claim, "bootstrap")["evidence"]["auroc"] for claim in (found, expected)]
    assert figures[0] == pytest.approx(figures[1], abs=0.005)


def test_a_twin_keeps_to_max_memory_and_is_the_cpus_twin(tmp_path):
    def twin(folder, device, **keys):
        study = planted_study(folder, "lever", {"c": {"kind": "learned"}}, prompts=8, **keys)
        fixtures = fixtures_of(study, device=device)
        model = fixtures["language_model"].untrained_twin(0)
        return model.source(fixtures["encode"], 0).at("last").layer(planted.SITE_LAYER), model

    values, limited = twin(tmp_path / "a", "cuda", max_memory={"0": "700KB", "cpu": "1GB"})
    assert list(limited.device_map) == ["cuda:0", "cpu"]
    np.testing.assert_allclose(values, twin(tmp_path / "b", "cpu")[0], atol=1e-4)
