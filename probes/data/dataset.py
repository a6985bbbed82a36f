"""The rows of a study, gathered from all its sources in the order of the files."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from probegate.probes import limits
from probegate.probes.data.prompts import Prompt, as_prompt, prompt_text
from probegate.probes.data.rows import Row, is_blank, require_few_enough
from probegate.probes.data.tables import read_table
from probegate.probes.data.targets import constant_label, require_labels, require_plain_numbers
from probegate.probes.errors import StudyError
from probegate.probes.files import fetch
from probegate.probes.records import DataRecord
from probegate.probes.study.schema import DataSection, Study


@dataclass(frozen=True)
class Example:
    place: str
    row_in_files: int  # counts rows beyond a limit too, as activations saved elsewhere would
    source: str
    prompt: Prompt | None
    label: Any
    group: str | None
    covariates: dict[str, Any]


@dataclass
class Dataset:
    examples: list[Example] = field(default_factory=list)
    files: list[DataRecord] = field(default_factory=list)

    @property
    def rows_in_files(self) -> int:
        return sum(file["rows"] for file in self.files)

    def texts(self) -> list[str] | None:
        """None unless every source has prompts."""
        texts = [prompt_text(example.prompt) for example in self.examples if example.prompt]
        return texts if len(texts) == len(self.examples) else None

    def has_surface(self) -> bool:
        """Whether anything but activations could predict the label."""
        sources = {example.source for example in self.examples}
        return bool(self.texts() or self.examples[0].covariates or len(sources) > 1)


def load_dataset(study: Study, folder: Path, download: Callable[[str], bytes]) -> Dataset:
    dataset = Dataset()
    for source in study.data:
        file = fetch(source.path, folder, download)
        text = source.text
        if text is None and study.model is not None:
            text = "text"
        label = source.label if isinstance(source.label, str) else None
        columns = [name for name in (text, label, source.group, *source.covariates) if name]
        table = read_table(file, columns, source.limit)
        used = table.rows
        require_few_enough(file.name, len(dataset.examples) + len(used))
        name = source.source or PurePosixPath(file.name).name.partition(".")[0]
        dataset.examples += [
            _example(row, number, name, source, text, study.labels.positive)
            for number, row in enumerate(used, start=dataset.rows_in_files)
        ]
        dataset.files.append(
            {
                "path": file.name,
                "sha256": file.sha256,
                "rows": table.rows_in_file,
                "rows_used": len(used),
            }
        )
        _require_short_enough(dataset.examples)
    places = [example.place for example in dataset.examples]
    for column in study.data[0].covariates:
        cells = [example.covariates[column] for example in dataset.examples]
        require_plain_numbers(cells, places, f"column {column!r}")
    labels = [example.label for example in dataset.examples]
    require_plain_numbers(labels, places, "the label")
    require_labels(labels, places)
    return dataset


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


def _example(
    row: Row, number: int, name: str, source: DataSection, text: str | None, positive: str | None
) -> Example:
    def filled(column: str) -> Any:
        if is_blank(row.cells[column]):
            raise StudyError(f"{row.place}: column {column!r} is empty")
        return row.cells[column]

    label = (
        filled(source.label)
        if isinstance(source.label, str)
        else constant_label(source.label, positive)
    )
    return Example(
        place=row.place,
        row_in_files=number,
        source=name,
        prompt=as_prompt(filled(text), row.place, source.transcript) if text else None,
        label=label,
        group=_group_name(filled(source.group)) if source.group else None,
        covariates={column: filled(column) for column in source.covariates},
    )


def _group_name(cell: Any) -> str:
    """A group that two files spell as 7 and 7.0, or as Maths and maths, is still one group."""
    return str(cell).strip().casefold().removesuffix(".0")
