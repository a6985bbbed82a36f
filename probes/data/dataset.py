"""The rows of a study, gathered from all its sources in the order of the files."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from probegate.probes import limits
from probegate.probes.arrays import Bools, random_stream
from probegate.probes.data.prompts import (
    Prompt,
    answered,
    as_prompt,
    instructed,
    prompt_text,
    with_tools,
)
from probegate.probes.data.records import read_objects
from probegate.probes.data.rows import Kept, Row, Table, is_blank, require_few_enough
from probegate.probes.data.tables import read_table
from probegate.probes.data.targets import constant_label, require_labels, require_plain_numbers
from probegate.probes.errors import StudyError, nearest
from probegate.probes.files import DataFile, fetch
from probegate.probes.records import DataRecord
from probegate.probes.study.schema import DataSection, Study
from probegate.probes.study.sites import InColumn


@dataclass(frozen=True)
class Example:
    place: str
    row_in_files: int  # counts rows beyond a limit too, as activations saved elsewhere would
    source: str
    prompt: Prompt | None
    label: Any
    group: str | None
    covariates: dict[str, Any]
    cues: dict[str, str] = field(default_factory=dict)  # of the columns that name a position
    is_answered: bool = False  # by the key answer or pair
    side: int | None = None  # of its pair; 0 is the positive one


@dataclass
class Dataset:
    examples: list[Example] = field(default_factory=list)
    files: list[DataRecord] = field(default_factory=list)
    is_sampled: bool = False
    unlabelled: dict[str, list[Example]] = field(default_factory=dict)  # by source, to be preserved

    @property
    def rows_in_files(self) -> int:
        return sum(file["rows"] for file in self.files)

    def texts(self) -> list[str] | None:
        """None unless every source has prompts."""
        texts = [prompt_text(example.prompt) for example in self.examples if example.prompt]
        return texts if len(texts) == len(self.examples) else None

    def rows_of(self, sources: Sequence[str] | None) -> Bools:
        """Which rows lie in these sources; all, if none is named."""
        own = [example.source for example in self.examples]
        for name in sorted(set(sources or ()) - set(own)):
            raise StudyError(f"there is no source {name!r}. {nearest(name, dict.fromkeys(own))}")
        return np.isin(own, sources or own[:1]) | (not sources)

    def has_surface(self) -> bool:
        """Whether anything but activations could predict the label."""
        sources = {example.source for example in self.examples}
        return bool(self.texts() or self.examples[0].covariates or len(sources) > 1)


def load_dataset(
    study: Study,
    folder: Path,
    download: Callable[[str], bytes],
    in_memory: Mapping[str, Any] | None = None,
) -> Dataset:
    dataset = Dataset(is_sampled=any(source.sample for source in study.data))
    positions = [position for claim in study.claims.values() for position in claim.positions()]
    cues = [position.column for position in positions if isinstance(position, InColumn)]
    answered_rows: list[int] = []
    for source in study.data:
        start, objects = len(dataset.examples), (in_memory or {}).get(source.path)
        file = fetch(source.path, folder, download, source.records) if objects is None else None
        _add_source(dataset, study, source, cues * (source in study.probed_data), file, objects)
        _require_short_enough(dataset.examples)
        if source not in study.probed_data:
            _set_apart(dataset, start, study)
        answered_rows += range(start, len(dataset.examples)) if source.answer else []
    _group_by_question(dataset.examples, answered_rows)
    places = [example.place for example in dataset.examples]
    for column in study.probed_data[0].covariates:
        cells = [example.covariates[column] for example in dataset.examples]
        require_plain_numbers(cells, places, f"column {column!r}")
    labels = [example.label for example in dataset.examples]
    require_plain_numbers(labels, places, "the label")
    require_labels(labels, places)
    return dataset


def _set_apart(dataset: Dataset, start: int, study: Study) -> None:
    name = dataset.examples[start].source
    if name not in [getattr(claim, "preserves", None) for claim in study.claims.values()]:
        raise StudyError(f"source {name!r} has no label, and no claim preserves it")
    distinct = {prompt_text(row.prompt or []): row for row in dataset.examples[start:]}
    dataset.unlabelled.setdefault(name, []).extend(distinct.values())
    del dataset.examples[start:]


def _add_source(
    dataset: Dataset,
    study: Study,
    source: DataSection,
    cues: list[str],
    file: DataFile | None,
    objects: Any,
) -> None:
    is_whole = source.instruction and source.answer  # the instruction is then the whole prompt
    if source.text is None and study.model and not (source.pair or is_whole):
        source = source.model_copy(update={"text": "text"})
    named = [source.text, source.answer, *(source.pair or ()), source.label, source.group]
    columns = [c for c in (*named, source.tools, *source.covariates, *cues) if isinstance(c, str)]
    name = file.name if file else source.path
    read = (
        partial(read_table, file, columns)
        if file
        else partial(read_objects, name, objects, columns)
    )
    kept = _kept(source, read, study.seed)
    table, first, sides = read(kept), dataset.rows_in_files, 2 if source.pair else 1
    require_few_enough(name, len(dataset.examples) + sides * len(table.rows))
    own = source.source or PurePosixPath(name).name.partition(".")[0]
    for number, row in zip(
        sorted(kept) if isinstance(kept, set) else count(), table.rows, strict=False
    ):
        dataset.examples += _examples(row, first + sides * number, own, source, study, cues)
    sha256 = file.sha256 if file else hashlib.sha256(ascii(table.rows).encode()).hexdigest()
    rows, used = sides * table.rows_in_file, sides * len(table.rows)
    dataset.files.append(DataRecord(path=name, sha256=sha256, rows=rows, rows_used=used))


def _require_short_enough(examples: list[Example]) -> None:
    total = 0
    for example in examples:
        length = sum(len(message["content"]) for message in example.prompt or [])
        total += length
        if length > limits.PROMPT_CHARACTERS:
            raise StudyError(
                f"{example.place}: the prompt has {length:,} characters, and the limit is "
                f"{limits.PROMPT_CHARACTERS:,}"
            )
        if total > limits.STUDY_CHARACTERS:
            raise StudyError(
                f"{example.place}: by here the prompts pass a study's limit of "
                f"{limits.STUDY_CHARACTERS:,} characters; set limit"
            )


def _kept(source: DataSection, read: Callable[[Kept], Table], seed: int) -> Kept:
    """Files of one length get the same sample, so that rows which belong together stay so."""
    if source.sample is None:
        return None if source.limit is None else range(source.limit)
    total = min(read(range(1)).rows_in_file, source.limit or limits.FILE_ROWS)
    return set(random_stream(seed, "sample").permutation(total)[: source.sample].tolist())


def _examples(
    row: Row, number: int, name: str, source: DataSection, study: Study, cues: list[str]
) -> list[Example]:
    def filled(column: str) -> Any:
        if is_blank(row.cells[column]):
            raise StudyError(f"{row.place}: column {column!r} is empty")
        return row.cells[column]

    def prompt_of(question: str | None, answer: str | None) -> Prompt | None:
        prompt = as_prompt(filled(question), row.place, source.transcript) if question else []
        if not (prompt := instructed(prompt, source.instruction)):
            return None
        prompt = answered(prompt, filled(answer), row.place) if answer else prompt
        if source.tools is None or is_blank(row.cells[source.tools]):
            return prompt
        return with_tools(prompt, row.cells[source.tools], row.place)

    positives, label = study.labels.positives, source.label
    example = Example(
        place=row.place,
        row_in_files=number,
        source=name,
        prompt=prompt_of(source.text, source.answer),
        label=filled(label) if isinstance(label, str) else constant_label(label, positives),
        group=_group_name(filled(source.group)) if source.group else None,
        covariates={column: filled(column) for column in source.covariates},
        cues={column: str(filled(column)).strip() for column in cues},
        is_answered=bool(source.answer or (source.pair and source.text)),
    )
    if source.pair is None:
        return [example]
    return [
        replace(
            example,
            row_in_files=number + side,
            side=side,
            prompt=prompt_of(source.text, column) if source.text else prompt_of(column, None),
            label=constant_label(side == 0, positives),
            group=example.group or f"Pair {number}",  # no column's group has a capital
        )
        for side, column in enumerate(source.pair)
    ]


def _group_by_question(examples: list[Example], rows: list[int]) -> None:
    """Answers to one prompt are not independent, unless it is the only prompt that there is."""
    questions = {row: prompt_text((examples[row].prompt or [])[:-1]) for row in rows}
    counts = Counter(questions.values())
    for row, question in questions.items():
        if examples[row].group is None and 1 < counts[question] < len(rows):
            examples[row] = replace(examples[row], group=f"Question {question}")


def _group_name(cell: Any) -> str:
    """A group that two files spell as 7 and 7.0, or as Maths and maths, is still one group."""
    return str(cell).strip().casefold().removesuffix(".0")
