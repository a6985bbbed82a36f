"""Reads a study from a file or a dict, and words what is wrong with it."""

import hashlib
import json
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

import numpy as np
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from probegate.probes.errors import StudyError, nearest
from probegate.probes.files import public_name
from probegate.probes.study.claims import Claim
from probegate.probes.study.extensions import defined_in, load_extensions
from probegate.probes.study.schema import Study, with_kinds

_POSITIONS = (
    'use "last", "end_of_user", "end_of_system", "divergence", a negative offset, { column = '
    '"name" }, { marker = "text", offset = 0 }, { mean = [-5, -1] }, or mean or each with "user", '
    '"answer" or "reasoning", as in { each = "answer" }'
)
_UNION_HINTS = {
    "position": _POSITIONS,
    "layers": 'use "all" or a list of layer numbers, such as [12, 14]',
    "layer": 'use a layer number, a list of them, or "auto"',
    "direction": 'use "probe", "mean_difference", "top_k", "leace", the path of a .npy, '
    '.safetensors or .pt file or of a folder with its closing /, or { path = "sae.pt", key = '
    '"W_dec", row = 7 }',
    "twins": "use a number from 2 to 20, or a list of two or more activation files",
    "positive": "use one label or a list of labels",
    "pair": 'use the two columns of a pair, the positive one first, such as ["chosen", "rejected"]',
    "label": "use a column name, or true or false for every row",
}


@dataclass(frozen=True)
class LoadedStudy:
    path: Path | None  # None for a study that was given as a dict
    folder: Path  # that its paths are relative to
    sha256: str
    study: Study
    written: dict[str, Any]  # the keys that the study itself sets
    extensions: Sequence[ModuleType]
    in_memory: dict[str, Any]  # arrays, tables and a model, by the names that stand for them
    variant: str | None = None

    @property
    def title(self) -> str:
        return self.path.name if self.path else "study"

    @property
    def name(self) -> str:
        return study_name(Path(self.title))

    def claims(self) -> dict[str, Claim]:
        """Those that run under this variant."""
        claims = self.study.claims.items()
        return {n: c for n, c in claims if self.variant is None or c.runs_under(self.variant)}

    def settings(self) -> dict[str, Any]:
        """Every key with its default filled in, and no credential in any address."""
        settings = self.study.model_dump(mode="json")
        for source in settings["data"]:
            source["path"] = public_name(source["path"])
        return settings


def variants_of(file: LoadedStudy) -> dict[str | None, LoadedStudy]:
    """The study as each variant changes it. One without variants stands under None."""
    found: dict[str | None, LoadedStudy] = {}
    for name, variant in file.study.variants.items():
        changes = variant.model_dump(exclude_unset=True, exclude_none=True)
        if (model := file.written.get("model")) is not None:
            pinned = {"revision"} if "name" in variant.model else set()  # it is the other model's
            changes["model"] = {k: v for k, v in model.items() if k not in pinned} | variant.model
        written, schema = file.written | changes, type(file.study)
        try:
            study = schema.model_validate(written)
        except ValidationError as error:
            problem = _explain_all(error.errors(), schema)
            raise StudyError(f"{file.title}: variants.{name}: {problem}") from error
        found[name] = replace(file, study=study, written=written, variant=name)
    return found or {None: file}


def study_name(path: Path) -> str:
    return path.name.removesuffix(".toml").removesuffix(".study")


def read_study(source: str | Path | Mapping[str, Any], kinds: Sequence[ModuleType]) -> LoadedStudy:
    """`kinds` are the modules of the built-in kinds of claim."""
    path = None if isinstance(source, Mapping) else Path(source).absolute()
    objects: dict[str, Any] = {}
    folder, title = (path.parent, path.name) if path else (Path.cwd(), "study")
    try:
        if isinstance(source, Mapping):
            source, objects = _without_objects(source)
            written = json.loads(content := json.dumps(source, default=_plain).encode())
        else:
            written = tomllib.loads((content := Path(source).read_bytes()).decode("utf-8-sig"))
        extensions = load_extensions(written.get("extensions", []), folder)
        named = defined_in(
            [*kinds, *extensions], Claim, lambda table: next(iter(_kinds_of(table)), None)
        )
        schema = with_kinds(*named.values())
        study = schema.model_validate(written)
    except OSError as error:
        raise StudyError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StudyError(f"{title}: not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise StudyError(f"{title}: not valid TOML: {error}") from error
    except ValidationError as error:
        raise StudyError(f"{title}: {_explain_all(error.errors(), schema)}") from error
    except (ValueError, TypeError) as error:
        raise StudyError(f"{title}: {error}") from error
    sha256 = hashlib.sha256(content).hexdigest()
    return LoadedStudy(path, folder, sha256, study, written, extensions, objects)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | range):
        return np.asarray(value).tolist()
    if isinstance(value, date):
        return value.isoformat()
    if not isinstance(value, os.PathLike):
        raise StudyError(
            f"a study's keys hold numbers, text, lists and dicts, not {repr(value)[:60]}"
        )
    return os.fspath(value)


def _without_objects(source: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys as a file would have them, and the objects that their new names stand for."""
    keys, objects = dict(source), {}

    def named(name: str, value: Any) -> str:
        objects[name] = value
        return name

    def with_array_named(table: Any, name: str) -> Any:
        array = table.get("activations", {}) if isinstance(table, Mapping) else {}
        if isinstance(array, Mapping | str | os.PathLike):
            return table
        array = array.detach().cpu().float() if hasattr(array, "detach") else array
        # A copy, which cannot change during the run.
        return {**table, "activations": {"path": named(name, np.asarray(array).copy())}}

    keys = with_array_named(keys, "an array in memory")
    if isinstance(variants := keys.get("variants"), Mapping):
        keys["variants"] = {
            n: with_array_named(v, f"the array of {n}") for n, v in variants.items()
        }
    if "model" in keys:
        table = keys["model"] if isinstance(keys["model"], Mapping) else {"name": keys["model"]}
        match table.get("name"):
            case (model, _) as pair if hasattr(model, "config"):
                if others := {"dtype", "revision", "max_memory"} & set(table):
                    raise StudyError(f"model.{min(others)} cannot apply to a model in memory")
                table = {**table, "name": named(f"a {type(model).__name__} in memory", pair)}
            case other if not isinstance(other, str | os.PathLike | None):
                raise StudyError("model is a name, a table of keys, or a pair (model, tokenizer)")
        keys["model"] = table
    for number, table in enumerate(data := list(keys.get("data", ()))):
        if isinstance(table, Mapping) and "rows" in table:
            if others := {"path", "records"} & set(table):
                raise StudyError(f"data[{number + 1}]: give either rows or {min(others)}")
            data[number] = table = dict(table)
            table["path"] = named(f"table {number + 1}", table.pop("rows"))
            keys["data"] = data
    return keys, objects


def _explain_all(problems: list[ErrorDetails], schema: type[Study]) -> str:
    # A list whose only entry is wrong is also reported as too short, which misleads.
    inner = {p["loc"][:depth] for p in problems for depth in range(len(p["loc"]))}
    real = [p for p in problems if p["type"] != "too_short" or p["loc"] not in inner]
    return "\n".join(dict.fromkeys(_explain(problem, schema) for problem in real))


def _explain(problem: ErrorDetails, schema: type[Study]) -> str:
    location = [part for part in problem["loc"] if part != "[key]"]
    kind = location.pop(2) if location[:1] == ["claims"] and len(location) > 2 else None
    for depth, part in enumerate(location):
        is_unknown_key = problem["type"] == "extra_forbidden" and depth == len(location) - 1
        is_claim_name = location[0] == "claims" and depth == 1
        if part in _UNION_HINTS and depth and not is_unknown_key and not is_claim_name:
            return f"{_dotted(location[: depth + 1])}: {_UNION_HINTS[str(part)]}"
    where = _dotted(location)
    match problem["type"]:
        case "extra_forbidden":
            known = _keys_beside(location, kind, schema)
            return f"unknown key {where}. {nearest(str(location[-1]), known)}"
        case "too_short" if problem["ctx"]["min_length"] > 1:
            return f"{where}: give at least {problem['ctx']['min_length']} items"
        case "missing":
            return f"{where} is missing"
        case "union_tag_not_found":
            return f"{where}.kind is missing"
        case "union_tag_invalid":
            kinds = problem["ctx"]["expected_tags"].replace("'", "").split(", ")
            tag = problem["ctx"]["tag"]
            return f"{where}: unknown kind {tag!r}. {nearest(tag, kinds)}"
        case "tuple_type" if location == ["data"]:
            return "write [[data]] with two brackets, once for each source"
        case "string_pattern_mismatch":
            return f"{where}: use only letters, digits and underscores in {problem['input']!r}"
    message = problem["msg"].removeprefix("Value error, ").replace("Tuple", "List")
    return f"{where}: {message}" if where else message


def _dotted(location: list[int | str]) -> str:
    parts = (f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location)
    return "".join(parts).lstrip(".")


def _keys_beside(location: list[int | str], kind: object, table: type[BaseModel]) -> list[str]:
    for part in location[:-1]:
        if isinstance(part, str) and part in table.model_fields:
            options = list(_tables_in(table.model_fields[part].annotation))
            table = next((t for t in options if kind in _kinds_of(t)), next(iter(options), table))
    return list(table.model_fields)


def _kinds_of(table: type[BaseModel]) -> tuple[Any, ...]:
    field = table.model_fields.get("kind")
    return get_args(field.annotation) if field else ()


def _tables_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _tables_in(argument)
