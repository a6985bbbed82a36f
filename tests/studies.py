"""Writes small studies to disk, and reads their results."""

import csv
import json
import random

import numpy as np

import probegate
from probegate.checks.registry import load_study
from probegate.fixtures.planted import SITE_LAYER, plant
from probegate.fixtures.study import Options
from probegate.probes.data.dataset import Dataset, Example
from probegate.runner import StudyRunner

QUICK = {"permutations": 99, "resamples": 1000}


def toml_table(name, values):
    def literal(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key} = {literal(item)}" for key, item in value.items()) + "}"
        return json.dumps(value, ensure_ascii=False)

    return f"{name}\n" + "".join(f"{key} = {literal(value)}\n" for key, value in values.items())


def write_csv(path, **columns):
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([list(columns), *zip(*columns.values(), strict=True)])


def write_study(folder, tables, claims, name="x", head=""):
    claims = claims or {"d": {"kind": "decodable"} | QUICK}
    parts = [toml_table(title, values) for title, values in tables]
    parts += [toml_table(f"[claims.{claim}]", values) for claim, values in claims.items()]
    path = folder / f"{name}.study.toml"
    path.write_text(head + "\n" + "\n".join(parts), encoding="utf-8")
    return path


def array_study(folder, activations, labels, claims=None, head="", **columns):
    """`columns` may be `text` and `group`."""
    folder.mkdir(exist_ok=True)
    np.save(folder / "acts.npy", activations)
    write_csv(folder / "data.csv", label=labels, **columns)
    data = {"path": "data.csv"} | {name: name for name in ("label", *columns)}
    tables = [("[activations]", {"path": "acts.npy"}), ("[[data]]", data)]
    return write_study(folder, tables, claims, head=head)


def planted_arrays(n=120, width=24, shifts=(0, 3, 3), positives=None, coordinates=None, seed=0):
    """Unit Gaussian noise; in layer i the class means lie `shifts[i]` apart."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(n) < (positives or n // 2)).astype(int)
    direction = np.zeros(width)
    direction[: coordinates or width] = (coordinates or width) ** -0.5
    signal = np.multiply.outer(np.multiply.outer(shifts, labels), direction)
    return (rng.standard_normal(signal.shape) + signal).astype(np.float32), labels


def distinct_texts(n, seed=0):
    rng = random.Random(seed)
    letters = "abcdefghijklmnopqrstuvwxyz "
    return ["q" + "".join(rng.choices(letters, k=rng.randint(12, 24))) + "z" for _ in range(n)]


def model_study(folder, model, claims=None, n=64, labels=None, **model_keys):
    """Half the prompts end in question marks, which is the label unless `labels` says otherwise."""
    folder.mkdir(exist_ok=True)
    texts = [
        text + ("????????" if i % 2 else "........") for i, text in enumerate(distinct_texts(n))
    ]
    write_csv(folder / "data.csv", text=texts, label=[i % 2 for i in range(n)])
    data = {"path": "data.csv", "text": "text"} | ({} if labels else {"label": "label"})
    tables = [
        ("[model]", {"name": str(model), "dtype": "float32"} | model_keys),
        ("[[data]]", data),
    ]
    return write_study(folder, tables + ([("[labels]", labels)] if labels else []), claims)


def first_claim(study, **options):
    return probegate.run(study, **options).to_dict()["claims"][0]


def fixtures_of(study, claim=None, **options):
    """Of the study's first claim, unless one is named."""
    scopes = StudyRunner(load_study(study), Options(**options)).scopes
    return scopes[claim or next(iter(scopes))]


def layer_of(fixtures, layer):
    return fixtures["activation_source"].at("last").layer(layer)


def dataset_of(rows, used=None):
    examples = [Example("", row, "", None, 0, None, {}) for row in used or range(rows)]
    return Dataset(examples, [{"rows": rows}])


def check_of(claim, name):
    return next(check for check in claim["checks"] if check["name"] == name)


def planted_study(folder, kind, claims, seed=0, prompts=200, **model_keys):
    """A locked model never refuses, so its probe learns the prompts' own labels instead."""
    folder.mkdir(exist_ok=True)
    plant(kind, folder, seed, prompts)
    model, data = {"name": "model", "dtype": "float32"}, {"path": "prompts.csv", "text": "text"}
    if kind == "template_locked":
        model["template_args"], data["label"] = {"enable_thinking": False}, "harmful"
    tables = [("[model]", model | model_keys), ("[[data]]", data)]
    if kind != "template_locked" or any(claim["kind"] != "steers" for claim in claims.values()):
        tables.append(("[labels]", {"behaviour": "refusal", "max_new_tokens": 12}))
    site = {"layer": SITE_LAYER}
    steering = ("steers", "causal", "inert")
    claims = {name: site | c if c["kind"] in steering else c for name, c in claims.items()}
    return write_study(folder, tables, claims, head=f"seed = {seed}")
