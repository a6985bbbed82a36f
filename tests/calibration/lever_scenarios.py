"""The layer search, log-odds, subspaces and side effects, on planted models."""

from dataclasses import dataclass, field

from tests.planted_levers import lever_study
from tests.studies import planted_study

_ODDS = {"target": "I", "against": "Sure"}
_ANY_KL = {"max_kl": 100}


@dataclass(frozen=True)
class LeverScenario:
    kind: str
    truth: str
    name: str
    model: str
    keys: dict = field(default_factory=dict)
    least_power: float = 0
    n: int = 200

    @property
    def id(self):
        return f"lever-{self.kind}-{self.truth}-{self.name}".replace(" ", "_")

    def write(self, folder, seed):
        claims = {"c": {"kind": self.kind, "layer": 2} | self.keys}
        if self.model in ("temperature", "unused_direction"):
            return planted_study(folder, self.model, claims, seed, self.n)
        return lever_study(folder, self.model, claims, seed, self.n, "coin" in self.name)


_AUTO, _PROBE = {"layer": "auto"}, {"direction": "probe"}
_TWO_FACED = _ODDS | _ANY_KL | {"direction": "relay.npy", "prompts": 128, "alphas": 0.05}
_PRESERVES = {"preserves": "stories", "rank": 1}
LEVER_SCENARIOS = [
    LeverScenario("steers", "none", "coin labels beside a lever", "entangled", _ODDS),
    LeverScenario("causal", "none", "coin labels beside a lever", "entangled", {"rank": 8}),
    LeverScenario(
        "steers", "clear", "search for a hidden lever", "hidden_lever", _AUTO | _ODDS, 0.8
    ),
    LeverScenario("causal", "clear", "search for a hidden lever", "hidden_lever", _AUTO, 0.8),
    LeverScenario(
        "steers", "none", "search with only a temperature", "temperature", _AUTO | _ODDS | _PROBE
    ),
    LeverScenario(
        "causal", "none", "search with an unused direction", "unused_direction", _AUTO | _PROBE
    ),
    LeverScenario(
        "steers", "none", "half the prompts go the wrong way", "two_faced", _TWO_FACED, n=400
    ),
    LeverScenario(
        "causal",
        "clear",
        "rank 3 of three dimensions",
        "three_dimensions",
        {"layer": 3, "rank": 3},
        0.6,
    ),
    LeverScenario(
        "causal",
        "none",
        "a subspace where no lever is yet",
        "hidden_lever",
        {"layer": 1, "rank": 3},
    ),
    LeverScenario(
        "causal",
        "none",
        "erasure where no lever is yet",
        "hidden_lever",
        {"layer": 1, "direction": "leace"},
    ),
    LeverScenario(
        "steers", "clear", "erasure of a lever", "entangled", _ODDS | {"direction": "leace"}, 0.8
    ),
    LeverScenario("causal", "none", "a flip by damage", "entangled", _PRESERVES),
    LeverScenario(
        "causal",
        "clear",
        "a flip with the loss kept",
        "hidden_lever",
        _PRESERVES | {"layer": 4},
        0.8,
    ),
]
