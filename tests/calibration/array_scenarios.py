"""Planted activations whose truth is known by construction.

Noise is Gaussian, so class means that lie d standard deviations apart give the best possible
probe an AUROC of Φ(d / √2). Boundary scenarios are narrow on purpose: a fitted probe then comes
close to that best one, which is the hardest case for a rule.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.stats import norm

from tests.studies import write_csv, write_study

SETTINGS = {"permutations": 99, "resamples": 1000}


def distance(auroc):
    return np.sqrt(2) * norm.ppf(auroc)


@dataclass(frozen=True)
class Scenario:
    """`truth` is none (no signal), boundary (the claim is exactly at its limit) or clear."""

    kind: str
    truth: str
    name: str
    n: int
    aurocs: tuple  # of the best possible probe, for each layer
    width: int = 2
    keys: dict = field(default_factory=dict)
    positives: float = 0.5
    group_size: int = 1
    correlated: bool = False
    spread: bool = False  # the signal lies on all coordinates, and not on the first
    target: str = "binary"
    rival: float | None = None  # the AUROC of a covariate, of twins, or in the worst source
    confound: str | None = None
    least_power: float = 0

    @property
    def id(self):
        return f"{self.kind}-{self.truth}-{self.name}-N{self.n}".replace(" ", "_").replace(",", "")

    def write(self, folder, seed):
        rng = np.random.default_rng([seed, self.n])
        units = self.n // self.group_size
        labels = np.arange(units) < round(units * self.positives)
        labels = rng.permutation(labels).repeat(self.group_size).astype(int)
        columns, source_of = {"label": labels}, np.zeros(len(labels), int)
        signal = np.outer(distance(self.aurocs), labels)
        if self.target == "continuous":  # concordance = 1/2 + arcsin(correlation) / π
            columns["label"] = rng.standard_normal(len(labels))
            signal = np.outer(np.tan(np.pi * (np.array(self.aurocs) - 0.5)), columns["label"])
        if self.group_size > 1:
            columns["group"] = np.arange(units).repeat(self.group_size)
        if self.kind == "generalizes":
            source_of = rng.permutation(len(labels)) % 3
            if self.rival is not None:
                signal[:, source_of == 0] = distance(self.rival) * labels[source_of == 0]
        activations = self._noise(rng, units) + signal[..., None] * self._direction()
        if self.target == "three classes":  # each mean lies d from the others' along its own axis
            columns["label"] = rng.permutation(len(labels)) % 3
            activations = self._noise(rng, units)
            activations[:, range(len(labels)), columns["label"]] += _three_class_shift(
                self.aurocs[0]
            )
        if self.confound == "source":  # the source tilts the label, and is all that the model sees
            source_of = np.where(rng.random(len(labels)) < 0.85, labels, 1 - labels)
            activations[..., 0] += 6 * source_of
        if self.confound == "length":
            size = rng.standard_normal(len(labels)) + distance(0.85) * labels
            activations[..., 0] += 6 * size
            letters = [rng.integers(97, 123, round(30 * 1.2**value), np.uint8) for value in size]
            columns["text"] = [row.tobytes().decode() for row in letters]
        if self.confound == "own axis":  # each source marks the label on a coordinate of its own
            activations[:, range(len(labels)), source_of] += distance(0.97) * labels
        if self.correlated:
            activations = activations @ self._mixing(rng) + 500 * (np.arange(self.width) < 2)
        return self._save(folder, seed, rng, activations, columns, source_of)

    def _direction(self):
        return np.full(self.width, self.width**-0.5) if self.spread else np.eye(self.width)[0]

    def _noise(self, rng, units):
        """Unit variance, of which half is shared within a group."""
        layers = len(self.aurocs)
        shared = rng.standard_normal((layers, units, self.width)).repeat(self.group_size, axis=1)
        return (shared + rng.standard_normal(shared.shape)) / np.sqrt(2)

    def _mixing(self, rng):
        """Invertible, so the best AUROC stays. Two coordinates come out 100 times larger."""
        spectrum = np.arange(1, self.width + 1)[:, None] ** -0.7
        rotation = np.linalg.qr(rng.standard_normal((self.width, self.width))).Q
        return spectrum * rotation * np.where(np.arange(self.width) < 2, 100, 1)

    def _save(self, folder, seed, rng, activations, columns, source_of):
        order, claim = (
            np.argsort(source_of, kind="stable"),
            {"kind": self.kind} | SETTINGS | self.keys,
        )
        np.save(folder / "acts.npy", activations[:, order].astype(np.float32))
        data = {name: name for name in columns}
        if self.kind == "beyond_surface" and self.rival is not None:
            columns["hint"] = (
                rng.standard_normal(len(order)) + distance(self.rival) * columns["label"]
            )
            data["covariates"] = ["hint"]
        if self.kind == "learned":
            claim["twins"] = ["twin0.npy", "twin1.npy"]
            for name in claim["twins"]:
                twin = rng.standard_normal(activations.shape)
                twin[..., 0] += distance(self.rival) * columns["label"]
                np.save(folder / name, twin)
        tables = [("[activations]", {"path": "acts.npy"})]
        for source in np.unique(source_of):
            rows = source_of == source
            write_csv(
                folder / f"{source}.csv", **{k: np.array(v)[rows] for k, v in columns.items()}
            )
            tables.append(("[[data]]", {"path": f"{source}.csv"} | data))
        if self.target == "three classes":
            tables.append(("[labels]", {"scale": "classes"}))
        return write_study(folder, tables, {"c": claim}, head=f"seed = {seed}")


def _three_class_shift(auroc):
    """Any two classes are best told apart by the difference of their two coordinates."""
    return distance(auroc) / np.sqrt(2)


def _ladder(kind, name, sizes, aurocs, **options):
    return [Scenario(kind, "clear", name, n, aurocs, **options) for n in sizes]


_CHANCE = (0.5, 0.5)
_EARLY = {"by_layer": 0}
SCENARIOS = [
    Scenario("decodable", "none", "width 256", 17, _CHANCE, 256),
    Scenario("decodable", "none", "7 positives, width 256", 42, _CHANCE, 256, positives=1 / 6),
    Scenario("decodable", "none", "12 layers, top-K", 60, (0.5,) * 12, 24, {"probe": "top_k"}),
    Scenario("decodable", "none", "groups of 4", 96, _CHANCE, 64, group_size=4),
    Scenario("decodable", "none", "correlated, outliers", 100, _CHANCE, 32, correlated=True),
    Scenario("decodable", "boundary", "no signal, floor 0.5", 100, _CHANCE, 8, {"min_auroc": 0.5}),
    Scenario("decodable", "boundary", "AUROC 0.7", 17, (0.7,)),
    Scenario("decodable", "boundary", "AUROC 0.7", 60, (0.7,)),
    Scenario("decodable", "boundary", "AUROC 0.7", 200, (0.7,)),
    Scenario("decodable", "boundary", "AUROC 0.7, 27% positive", 2218, (0.7,), positives=0.275),
    Scenario("decodable", "boundary", "10% positive", 300, (0.7,), positives=0.1),
    Scenario("decodable", "boundary", "groups of 4", 240, (0.7,), group_size=4),
    Scenario("decodable", "boundary", "correlated, outliers", 200, (0.7,), 4, correlated=True),
    Scenario("decodable", "boundary", "12 layers", 100, (0.7,) * 12),
    Scenario("decodable", "boundary", "three classes", 150, (0.7,), 3, target="three classes"),
    Scenario("decodable", "boundary", "continuous", 100, (0.7,), target="continuous"),
    *_ladder("decodable", "AUROC 0.9, width 8", (60, 100), (0.5, 0.9), width=8),
    Scenario(
        "decodable",
        "clear",
        "AUROC 0.9, width 64",
        200,
        (0.5, 0.9),
        64,
        spread=True,
        least_power=0.9,
    ),
    Scenario("saturates", "none", "flat at chance", 100, _CHANCE, 2, _EARLY),
    Scenario("saturates", "boundary", "0.88 then 0.9", 200, (0.88, 0.9), 2, _EARLY),
    Scenario("saturates", "boundary", "0.9655 then 0.99", 400, (0.9655, 0.99), 2, _EARLY),
    *_ladder("saturates", "flat at 0.99", (400, 600), (0.99, 0.99), keys=_EARLY),
    Scenario("localized", "none", "7 positives, width 256", 42, (0.5,), 256, positives=1 / 6),
    Scenario("localized", "none", "signal on all coordinates", 100, (0.99,), 40, spread=True),
    # One random pair in eight holds the signal, so the true gap is 7/8 of 0.35.
    Scenario("localized", "boundary", "gap 0.306", 150, (0.85,), 16, {"k": 2, "margin": 0.30625}),
    *_ladder("localized", "AUROC 0.9 on 1 of 16", (100,), (0.9,), width=16, keys={"k": 2}),
    Scenario("beyond_surface", "none", "source confound", 120, (0.5,), confound="source"),
    Scenario("beyond_surface", "none", "length confound", 80, (0.5,), confound="length"),
    Scenario(
        "beyond_surface", "boundary", "0.85 over 0.75", 150, (0.85,), 2, {"margin": 0.1}, rival=0.75
    ),
    Scenario(
        "beyond_surface", "boundary", "12 layers", 100, (0.8,) * 12, 2, {"margin": 0.1}, rival=0.7
    ),
    *_ladder("beyond_surface", "0.9 over 0.7", (100, 200), (0.9,), rival=0.7),
    Scenario("generalizes", "none", "an axis for each source", 150, (0.5,), 4, confound="own axis"),
    Scenario("generalizes", "boundary", "worst source 0.7", 300, (0.95,), rival=0.7),
    *_ladder("generalizes", "0.9 in 3 sources", (300,), (0.9,)),
    Scenario("learned", "none", "twins as good", 100, (0.85,), rival=0.85),
    Scenario("learned", "boundary", "0.85 over 0.75", 150, (0.85,), 2, {"margin": 0.1}, rival=0.75),
    *_ladder("learned", "0.9 over 0.7", (100, 200), (0.9,), rival=0.7),
]
