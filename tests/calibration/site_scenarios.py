"""A mark at one site of a prompt or its answer tells the label, more or less reliably."""

import string
from dataclasses import dataclass
from functools import cache
from tempfile import TemporaryDirectory

import numpy as np

from probegate.fixtures import planted
from tests.calibration.array_scenarios import SETTINGS
from tests.studies import planted_study, write_csv, write_study
from tests.tiny_models import save_tiny_model

# How often the mark agrees with the label, which is also the AUROC of a perfect reader.
_AGREEMENT = {"none": 0.5, "boundary": 0.7, "clear": 0.95}
_EACH = {"position": {"each": "answer"}}
SITES = {
    "each token, mean": _EACH,
    "each token, max": _EACH | {"pool": "max"},
    "each token, attention": _EACH | {"pool": "attention"},
    "mean of the answer": {"position": {"mean": "answer"}},
    "mean of the reasoning": {"position": {"mean": "reasoning"}},
    "own answer": _EACH,
    "column": {"position": {"column": "mark"}},
    "end of system": {"position": "end_of_system"},
    "divergence": {},
    "attention output": {"position": {"column": "mark"}, "component": "attention"},
    "mlp output": {"position": {"column": "mark"}, "component": "mlp"},
}


@cache
def _model():
    folder = TemporaryDirectory()
    return folder, save_tiny_model(folder.name, num_hidden_layers=1)


def marked_rows(rng, n, agreement, length=16, repeats=1):
    """Each answer has letters of its own, so its tokens are far from independent."""

    def letters(count, among=string.ascii_lowercase):
        return "".join(rng.choice(list(among), count))

    labels = rng.permutation(n) % 2
    marks = np.where((rng.random(n) < agreement) == labels, "!", "?").tolist()
    answers = []
    for mark in marks:
        text, place = letters(length, letters(4)), rng.integers(length)
        answers.append(text[:place] + mark * repeats + text[place:])
    return {"text": [letters(8) for _ in marks], "answer": answers, "mark": marks, "y": labels}


@dataclass(frozen=True)
class SiteScenario:
    truth: str
    name: str
    n: int = 120
    least_power: float = 0
    kind: str = "decodable"

    @property
    def id(self):
        return f"site-{self.truth}-{self.name}".replace(", ", "-").replace(" ", "_")

    def write(self, folder, seed):
        rng, agreement = np.random.default_rng([seed, self.n]), _AGREEMENT[self.truth]
        claim = {"kind": self.kind, "layers": [1]} | SETTINGS | SITES[self.name]
        data = {"path": "prompts.csv", "label": "y"}
        if self.name == "own answer":  # the model refuses just the harmful prompts
            planted_study(folder, "lever", {}, seed)
            texts, harmful = zip(*planted.planted_prompts(self.n, rng), strict=True)
            labels = (rng.random(self.n) < agreement) == harmful
            write_csv(folder / "prompts.csv", text=texts, y=labels)
            tables = [("[model]", {"name": "model", "dtype": "float32"}), ("[[data]]", data)]
            return write_study(folder, tables, {"c": claim}, head=f"seed = {seed}")
        rows = marked_rows(rng, self.n, agreement, repeats=8 if "mean" in self.name else 1)
        ends = [text + mark for text, mark in zip(rows["text"], rows["mark"], strict=True)]
        if self.name == "divergence":
            firsts = np.where(rng.random(self.n) < agreement, "!", "?")
            rows |= {"a": firsts, "b": np.where(firsts == "!", "?", "!")}
            data = {"path": "prompts.csv", "text": "text", "pair": ["a", "b"]}
        elif self.name == "end of system":
            turns = [[("system", end), ("user", "Hi")] for end in ends]
            rows["text"] = [[{"role": r, "content": c} for r, c in each] for each in turns]
        elif self.name == "mean of the reasoning":
            rows["answer"] = [f"<think>{each}</think>Yes" for each in rows["answer"]]
        elif "column" in claim["position"]:
            rows["text"] = [end + " x" for end in ends]
        data |= {"answer": "answer"} if "each" in self.name or "mean" in self.name else {}
        write_csv(folder / "prompts.csv", **rows)
        tables = [("[model]", {"name": _model()[1], "dtype": "float32"}), ("[[data]]", data)]
        return write_study(folder, tables, {"c": claim}, head=f"seed = {seed}")


SITE_SCENARIOS = [
    *(SiteScenario("boundary", name) for name in SITES),
    *(SiteScenario("none", name) for name in SITES if "each" in name),
    *(SiteScenario("clear", name, 200, 0.5) for name in SITES if "each" in name),
    SiteScenario("clear", "own answer", 200, 0.8),
]
