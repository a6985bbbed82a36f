"""The model under study. Its weights are loaded only when the cache cannot answer."""

from __future__ import annotations

import copy
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from probegate.probes.arrays import Arrays, Batches, Ints
from probegate.probes.data.activations import Activations, ActivationSource
from probegate.probes.data.prompts import Prompt
from probegate.probes.deferred import torch
from probegate.probes.hardware import choose_dtype
from probegate.probes.memory import free_the_cards
from probegate.probes.models import loading
from probegate.probes.models.activation_tables import ActivationTables
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.answering import Answerer
from probegate.probes.models.capture import Captured, Captures, capture
from probegate.probes.models.conformance import AUDITED_TOKENS, Comparison, compare_decoding
from probegate.probes.models.generation import Decoder
from probegate.probes.models.identity import tokenizer_checksum, weights_checksum
from probegate.probes.models.interventions import Trials
from probegate.probes.models.locating import locate_model
from probegate.probes.models.reasoning import ReasoningFormat
from probegate.probes.models.reference import reference_capture
from probegate.probes.models.remembered import RememberedFiles, RememberedTokenizer
from probegate.probes.models.rendering import Encoded, Renderer
from probegate.probes.models.shortcuts import dropped_shortcuts, vetted
from probegate.probes.models.steered_text import padded
from probegate.probes.records import ModelRecord
from probegate.probes.store.keys import digest
from probegate.probes.store.store import Store
from probegate.probes.study.schema import ModelSection
from probegate.probes.study.sites import Component, Position, Reading
from probegate.probes.study.template import Template


class StopRule(Protocol):
    @property
    def is_settled(self) -> Callable[[str], bool]: ...


class LanguageModel:
    def __init__(
        self, section: ModelSection, folder: Path, device: torch.device, store: Store
    ) -> None:
        self.device, self.store, self.files = device, store, locate_model(section, folder)
        self.file_hashes, commit = self.files.hashes(store.file_hash), self.files.commit
        loading.memory_limits(section, device)  # so that a wrong one is named before any work
        self.dtype = choose_dtype(device) if section.dtype == "auto" else section.dtype
        self._read = read = RememberedFiles(self.files, store)
        self.shape, self.quantisation = read.shape, read.quantisation
        self.renderer = Renderer(RememberedTokenizer(read), section, self.shape.context_length)
        self.weights_id = digest(commit, self.file_hashes)
        self.fingerprint: list[Any] = [self.weights_id, self.dtype, device.type, self.quantisation]
        self._placement = partial(loading.placement, section, device)
        self._load: Callable[[dict[str, Any]], Any] = partial(
            loading.load_model, self.files, self.dtype
        )
        self.device_map: dict[str, str] | None = None  # while the cache has answered everything

    @cached_property
    def config(self) -> Any:
        return self._read.config

    @cached_property
    def tokenizer(self) -> Any:
        """The real one. The renderer's answers from the cache where it can."""
        return self._read.tokenizer

    def load(self) -> Any:
        with self.store.stopwatch.stage("load model"):
            return self._load(self._placement(self.store.scratch / uuid.uuid4().hex))

    @cached_property
    def anatomy(self) -> Anatomy:
        model = self.load()
        self.device_map = loading.placed_on(model)
        return vetted(model)

    def release(self) -> None:
        """Frees the weights. They are loaded again if needed."""
        if "anatomy" in vars(self):
            vars(self).pop("anatomy").stems.clear()  # they refer back to it
            free_the_cards()

    def untrained_twin(self, seed: int) -> LanguageModel:
        """The same architecture and tokenizer, freshly initialised. It takes the model's memory."""
        self.release()
        twin = copy.copy(self)
        twin._load = partial(
            loading.untrained_model, self.config, self.files, self.dtype, seed=seed
        )
        twin.fingerprint = [*self.fingerprint, f"untrained {seed}"]
        return twin

    def source(self, locate: Callable[[Position], list[Encoded]], deepest: int) -> ActivationSource:
        """A pass ends after the `deepest` layer that the study reads, unless more is asked for."""
        layers = list(range(self.shape.n_layers))
        at = cache(lambda reading: self.activations(locate(reading.position), reading))

        def read(reading: Reading) -> Activations:
            is_early = reading.deepest is not None and reading.deepest <= deepest < layers[-1]
            return at(replace(reading, deepest=deepest if is_early else None))

        return ActivationSource(layers, self.shape.width, read)

    def activations(self, prompts: Sequence[Encoded], reading: Reading) -> Activations:
        unread = tuple(row for row, prompt in enumerate(prompts) if prompt.is_empty)
        prompts = [Encoded(p.ids, p.stop - 1, p.stop) if p.is_empty else p for p in prompts]
        whole = replace(reading, deepest=None)
        if ActivationTables(self.store, self, whole).has_means_of(prompts):
            reading = whole

        def compute(missing: list[Encoded]) -> Captures:
            self._require_room(sum(prompt.length for prompt in missing), reading.token_layers)
            return capture(self.anatomy, missing, reading)

        with self.store.stopwatch.stage("capture"):
            (tables := ActivationTables(self.store, self, reading)).fill(prompts, compute)
        count = len(reading.layers(self.shape.n_layers))
        found = tables.activations(prompts, count, f"model {self.files.name!r}")
        return replace(found, unread=unread)

    def _require_room(self, tokens: int, layers: Sequence[int]) -> None:
        if layers:
            size = tokens * len(layers) * self.shape.width * (2 if self.dtype == "bfloat16" else 4)
            self.store.require_room(size, f"{tokens:,} tokens at {len(layers)} layers")

    def completions(self, prompts: Sequence[Encoded], rule: StopRule, limit: int) -> Arrays:
        """`text`, and the first `tokens`. The prefill's activations are stored on the way."""
        table = self.store.table("completions", self, rule, limit)
        at_prompt = ActivationTables(self.store, self, Reading())
        keys = [digest(prompt.ids) for prompt in prompts]

        def compute(missing: list[int]) -> Batches:
            decoder = Decoder(self.anatomy, self.tokenizer, limit, rule.is_settled)
            for rows, tokens, values in decoder.complete([prompts[row] for row in missing]):
                at_prompt.add([prompts[missing[row]] for row in rows], Captured(values, {}))
                texts = np.array(list(map(decoder.text, tokens)))
                yield rows, {"text": texts, "tokens": padded(tokens, AUDITED_TOKENS)}

        with self.store.stopwatch.stage("labels"):
            return table.fill(keys, compute, "labels", "prompt").read(keys)

    def answers(
        self, prompts: Sequence[Encoded], answerer: Answerer, readings: Sequence[Reading]
    ) -> Arrays:
        """Whole answers, as `text` and `tokens`. The readings are stored as they are written."""
        limit, keys = answerer.max_new_tokens, [digest(prompt.ids) for prompt in prompts]
        table = self.store.table("completions", self, Answerer.read, limit)

        def keep(reading: Reading, sites: Sequence[Encoded], captured: Captured) -> None:
            ActivationTables(self.store, self, reading).add(sites, captured)

        def compute(missing: list[int]) -> Batches:
            layers = {(each.component, n) for each in readings for n in each.token_layers}
            self._require_room(len(missing) * limit, [layer for _, layer in layers])
            asked = [prompts[row] for row in missing]
            for done in replace(answerer, tokenizer=self.tokenizer).read(
                self.anatomy, asked, readings
            ):
                keep(Reading(), [asked[row] for row in done.rows], Captured(done.at_prompt, {}))
                for reading, found in done.found.items():
                    keep(reading, *found)
                tokens = padded(done.generated, limit + 1)
                yield done.rows, {"text": np.array(done.texts), "tokens": tokens}

        with self.store.stopwatch.stage("answers"):
            return table.fill(keys, compute, "answers", "prompt").read(keys)

    def decoding_error(
        self, prompts: Sequence[Encoded], tokens: Ints, trials: Trials | None = None
    ) -> Comparison:
        return compare_decoding(self.anatomy, prompts, tokens, trials)

    def reference(self, prompts: Sequence[Encoded], component: Component = "residual") -> Arrays:
        return reference_capture(self.anatomy, prompts, component)

    def dropped_shortcuts(self) -> str:
        return dropped_shortcuts(self.anatomy)

    def checksums(self) -> dict[str, str]:
        """By which an exported probe knows this model once it is loaded."""
        weights = weights_checksum(self.anatomy.model)
        return {"weights": weights, "tokenizer": tokenizer_checksum(self.tokenizer)}

    def describe(self) -> ModelRecord:
        base = self.files.base
        return ModelRecord(
            name=self.files.name,
            revision=self.files.commit,
            base={"name": base.name, "revision": base.commit} if base else None,
            weights_id=self.weights_id,
            files=self.file_hashes,
            dtype=self.dtype,
            quantisation=self.quantisation,
            layers=self.shape.n_layers,
            width=self.shape.width,
            chat_template_applied=self.renderer.uses_chat,
        )


@dataclass(frozen=True)
class Encoder:
    """The data's prompts, under the model's template with any changes that `template` sets."""

    renderer: Renderer
    prompts: Sequence[Prompt]
    places: Sequence[str]
    columns: dict[str, list[str]]
    _encoded: dict[tuple[Position, str], list[Encoded]] = field(default_factory=dict)
    _formats: dict[str, ReasoningFormat] = field(default_factory=dict)

    def __call__(
        self, position: Position = "last", template: Template | None = None
    ) -> list[Encoded]:
        changed = self.renderer.template.changed_by(template or Template())
        if (key := (position, changed.model_dump_json())) not in self._encoded:
            renderer = replace(self.renderer, template=changed)
            self._encoded[key] = renderer.encode(self.prompts, position, self.places, self.columns)
        return self._encoded[key]

    def reasoning(self, template: Template | None = None) -> ReasoningFormat:
        changed = self.renderer.template.changed_by(template or Template())
        if (key := changed.model_dump_json()) not in self._formats:
            renderer = replace(self.renderer, template=changed)
            self(template=template)  # names any row that the template rejects
            self._formats[key] = renderer.reasoning_after(self.prompts, self.places)
        return self._formats[key]
