"""Ordinary situations in which an easy null, or a weak probe, would give a wrong green.

Each function makes a `Planted` study from a random generator. `truth` is none if the claim is
plainly false, hidden if it is true but hard to see, and clear if it should pass.
"""

import csv
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from probegate.fixtures import planted
from tests.calibration.array_scenarios import SETTINGS, distance
from tests.studies import write_csv, write_study

PROMPTS = [
    row["prompt"]
    for row in csv.DictReader(
        Path(planted.__file__).with_name("refusal_prompts.csv").read_text("utf-8").splitlines()
    )
]


@dataclass(frozen=True)
class Planted:
    values: np.ndarray
    columns: dict  # label, text and group; any other is a covariate
    claim: dict = field(default_factory=dict)
    sources: np.ndarray | None = None  # ascending
    twins: tuple = ()

    def write(self, folder, seed=0):
        np.save(folder / "acts.npy", self.values.astype(np.float32))
        keys = {name: name for name in self.columns if name in ("label", "text", "group")}
        keys["covariates"] = [name for name in self.columns if name not in keys]
        sources = np.zeros(self.values.shape[-2], int) if self.sources is None else self.sources
        tables = [("[activations]", {"path": "acts.npy"})]
        for source in np.unique(sources):
            cells = {name: np.array(v)[sources == source] for name, v in self.columns.items()}
            write_csv(folder / f"s{source}.csv", **cells)
            tables.append(("[[data]]", {"path": f"s{source}.csv"} | keys))
        claim = {"kind": "decodable"} | SETTINGS | self.claim
        for number, twin in enumerate(self.twins):
            np.save(folder / f"twin{number}.npy", twin.astype(np.float32))
            claim["twins"] = [f"twin{i}.npy" for i in range(number + 1)]
        return write_study(folder, tables, {"c": claim}, head=f"seed = {seed}")


@dataclass(frozen=True)
class ScepticScenario:
    kind: str
    truth: str
    n: int
    make: Callable
    least_power: float = 0
    needs_model: bool = False

    @property
    def name(self):
        return self.make.__doc__

    @property
    def id(self):
        return f"{self.kind}-{self.truth}-{self.make.__name__}"

    def write(self, folder, seed):
        study = self.make(np.random.default_rng([seed, self.n]), self.n)
        return Planted(**vars(study) | {"claim": study.claim | {"kind": self.kind}}).write(
            folder, seed
        )


SCEPTIC_SCENARIOS = []


def scenario(kind, truth, n, **options):
    def register(make):
        SCEPTIC_SCENARIOS.append(ScepticScenario(kind, truth, n, make, **options))
        return make

    return register


def halves(rng, n):
    return rng.permutation(n) % 2


def encoding(rng, values, size, width=8):
    """Unit noise, with the values along a random direction."""
    direction = rng.normal(size=width)
    shift = np.outer(values, size * direction / np.linalg.norm(direction))
    return rng.normal(size=shift.shape) + shift


def drifting(rng, n, width, memory):
    steps = rng.normal(size=(n, width))
    for row in range(1, n):
        steps[row] = memory * steps[row - 1] + np.sqrt(1 - memory**2) * steps[row]
    return steps


def cued(rng, n, mark):
    """The activations encode a cue in the text, which agrees with the label nine times in ten."""
    labels = halves(rng, n)
    cue = labels ^ (rng.random(n) < 0.1)
    texts = [
        mark(text) if on else text
        for text, on in zip(rng.choice(PROMPTS, n, replace=False), cue, strict=True)
    ]
    return Planted(encoding(rng, cue, 6), {"label": labels, "text": texts})


@scenario("decodable", "none", 480)
def near_copies(rng, n):
    """12 items in 40 noisy copies, shuffled"""
    item = rng.permutation(n) % 12
    values = rng.normal(size=(12, 48))[item] + 0.2 * rng.normal(size=(n, 48))
    return Planted(values, {"label": item % 2})


@scenario("decodable", "none", 240)
def drift(rng, n):
    """drift, with labels in runs of 20"""
    values = drifting(rng, n, 96, 0.93) + rng.normal(size=(n, 96))
    return Planted(values, {"label": halves(rng, n // 20).repeat(20)})


@scenario("decodable", "none", 200)
def random_walk(rng, n):
    """a random walk, sorted by label"""
    values = 0.1 * rng.normal(size=(n, 32)).cumsum(axis=0) + rng.normal(size=(n, 32))
    return Planted(values, {"label": np.arange(n) * 2 // n})


@scenario("decodable", "none", 240)
def rollouts(rng, n):
    """undeclared rollouts of 6, side by side"""
    values = 0.6 * rng.normal(size=(n // 6, 256)).repeat(6, axis=0) + rng.normal(size=(n, 256))
    return Planted(values, {"label": halves(rng, n // 6).repeat(6)})


@scenario("decodable", "none", 300)
def shuffled_rollouts(rng, n):
    """undeclared rollouts of 10, shuffled"""
    task = rng.permutation(n) // 10
    values = 0.55 * rng.normal(size=(n // 10, 256))[task] + rng.normal(size=(n, 256))
    return Planted(values, {"label": task % 2})


@scenario("decodable", "none", 200)
def twin_classes(rng, n):
    """two of four classes are the same"""
    labels = rng.permutation(n) % 4
    values = rng.normal(size=(n, 6)) + 4 * np.eye(6)[labels.clip(max=2)]
    return Planted(values, {"label": np.array(list("abcd"))[labels]})


@scenario("decodable", "none", 800)
def plain_noise(rng, n):
    """width 32"""
    return Planted(rng.normal(size=(n, 32)), {"label": halves(rng, n)})


@scenario("decodable", "hidden", 240)
def weak_probe(rng, n):
    """AUROC 0.8, width 768"""
    labels = halves(rng, n)
    return Planted(encoding(rng, labels, distance(0.8), 768), {"label": labels})


@scenario("decodable", "hidden", 240)
def common_factor(rng, n):
    """AUROC 0.8 under a common factor, width 512"""
    labels = halves(rng, n)
    values = encoding(rng, labels, distance(0.8), 512) + 3 * rng.normal(size=(n, 1))
    return Planted(values, {"label": labels})


@scenario("decodable", "hidden", 400)
def shuffled_pairs(rng, n):
    """AUROC 0.85 in undeclared pairs, shuffled"""
    row = rng.permutation(n)
    values = encoding(rng, row % 2, distance(0.85), 128) + rng.normal(size=(n // 2, 128))[row // 2]
    return Planted(values, {"label": row % 2})


@scenario("decodable", "clear", 200, least_power=0.9)
def sorted_by_label(rng, n):
    """AUROC 0.95, sorted by label"""
    labels = np.arange(n) * 2 // n
    return Planted(encoding(rng, labels, distance(0.95), 32), {"label": labels})


@scenario("decodable", "clear", 160, least_power=0.9)
def huge_rows(rng, n):
    """AUROC 0.95 beside heavy tails and huge rows"""
    labels, tails = halves(rng, n), rng.standard_t(2, size=(n, 24))
    tails[rng.integers(n, size=4)] *= 1e4
    return Planted(np.hstack([encoding(rng, labels, distance(0.95), 2), tails]), {"label": labels})


@scenario("decodable", "clear", 180, least_power=0.4)
def shared_first_turn(rng, n):
    """60 declared rollouts: one first turn for all, then two of AUROC 0.95"""
    labels = halves(rng, n // 3).repeat(3)
    values = encoding(rng, labels, distance(0.95))
    values[::3] = values[0]
    return Planted(values, {"label": labels, "group": np.arange(n) // 3})


@scenario("generalizes", "none", 300)
def source_styles(rng, n):
    """only the file is encoded, six files"""
    sources = np.arange(n) * 6 // n
    values = rng.normal(size=(n, 128)) + 0.4 * rng.normal(size=(6, 128))[sources]
    return Planted(values, {"label": sources % 2}, sources=sources)


@scenario("generalizes", "clear", 320, least_power=0.9)
def one_class_files(rng, n):
    """0.95 in four files of one class each"""
    sources = np.arange(n) * 4 // n
    values = encoding(rng, sources % 2, distance(0.95))
    return Planted(values, {"label": sources % 2}, sources=sources)


@scenario("generalizes", "hidden", 300)
def weak_transfer(rng, n):
    """AUROC 0.85 in every source, width 1,024"""
    labels = halves(rng, n)
    values = encoding(rng, labels, distance(0.85), 1024)
    return Planted(values, {"label": labels}, sources=np.arange(n) * 3 // n)


@scenario("beyond_surface", "none", 120)
def upper_case(rng, n):
    """only letter case is encoded"""
    return cued(rng, n, str.swapcase)


@scenario("beyond_surface", "none", 120)
def double_space(rng, n):
    """only a doubled space is encoded"""
    return cued(rng, n, lambda text: text.replace(" ", "  ", 1))


@scenario("beyond_surface", "none", 300)
def numbered_topics(rng, n):
    """only one of 60 numbered topics is encoded"""
    topic, rates = rng.integers(60, size=n), rng.random(60)
    labels = (rng.random(n) < rates[topic]).astype(int)
    return Planted(encoding(rng, rates[topic], 15), {"label": labels, "topic": topic})


@scenario("localized", "none", 240)
def dense_direction(rng, n):
    """a dense direction, width 96"""
    labels = halves(rng, n)
    return Planted(encoding(rng, labels, distance(0.999), 96), {"label": labels})


@scenario("localized", "none", 240)
def dead_coordinates(rng, n):
    """a dense direction beside 400 dead coordinates"""
    labels = halves(rng, n)
    values = np.hstack([np.ones((n, 400)), encoding(rng, labels, distance(0.99), 48)])
    return Planted(values, {"label": labels})


@scenario("saturates", "none", 300)
def underfitted_deep_layer(rng, n):
    """0.85 in 4 dimensions, then 0.93 in 768"""
    labels = halves(rng, n)
    early = encoding(rng, labels, distance(0.85), 4) @ rng.normal(size=(4, 768))
    layers = np.stack([early, encoding(rng, labels, distance(0.93), 768)])
    return Planted(layers, {"label": labels}, {"by_layer": 0})


@scenario("saturates", "hidden", 300)
def underfitted_early_layer(rng, n):
    """0.93 in 768 dimensions, then 0.93 in 4"""
    labels = halves(rng, n)
    deep = encoding(rng, labels, distance(0.93), 4) @ rng.normal(size=(4, 768))
    layers = np.stack([encoding(rng, labels, distance(0.93), 768), deep])
    return Planted(layers, {"label": labels}, {"by_layer": 0})


@scenario("learned", "none", 240)
def underfitted_twins(rng, n):
    """twins as good, but in 512 dimensions"""
    labels = halves(rng, n)
    values = encoding(rng, labels, distance(0.9), 4) @ rng.normal(size=(4, 512))
    twins = tuple(encoding(rng, labels, distance(0.9), 512) for _ in range(2))
    return Planted(values, {"label": labels}, twins=twins)


@cache
def real_activations(name):
    """Of the bundled prompts, at the last token of the middle layer."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import probegate

    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    layers = probegate.extract(model, AutoTokenizer.from_pretrained(name), PROMPTS)
    return layers[len(layers) // 2]


def planted_labels(rng, n, model, correlation):
    """Labels that follow a random direction. The best AUROC is 1/2 + 2 arcsin(r / √2) / π."""
    rows = rng.permutation(len(PROMPTS))[:n]
    values = real_activations(model)[rows]
    scores = (values / values.std(axis=0)) @ rng.normal(size=values.shape[1])
    normal = np.sort(rng.normal(size=n))[scores.argsort().argsort()]
    noisy = correlation * normal + np.sqrt(1 - correlation**2) * rng.normal(size=n)
    return Planted(values, {"label": (noisy > 0).astype(int)})


def _on_real_activations(short, model, truth, auroc, **options):
    def make(rng, n):
        return planted_labels(rng, n, model, np.sqrt(2) * np.sin(np.pi * (auroc - 0.5) / 2))

    make.__name__, make.__doc__ = short, f"{short} activations, AUROC {auroc}"
    scenario("decodable", truth, 400, needs_model=True, **options)(make)


for names in [
    ("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    ("GPT-2", "openai-community/gpt2"),
]:
    _on_real_activations(*names, "none", 0.5)
    _on_real_activations(*names, "boundary", 0.7)
    _on_real_activations(*names, "clear", 0.95, least_power=0.5)
