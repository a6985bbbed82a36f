"""The model under study. Its weights are loaded only when the cache cannot answer."""

import copy
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from probegate.probes.arrays import Arrays, Batches, Floats, Ints
from probegate.probes.data.activations import Activations, ActivationSource
from probegate.probes.data.prompts import Prompt
from probegate.probes.hardware import choose_dtype
from probegate.probes.memory import free_the_cards
from probegate.probes.models import loading
from probegate.probes.models.anatomy import Anatomy, Shape
from probegate.probes.models.capture import capture
from probegate.probes.models.conformance import AUDITED_TOKENS, Comparison, compare_decoding
from probegate.probes.models.generation import Decoder
from probegate.probes.models.identity import tokenizer_checksum, weights_checksum
from probegate.probes.models.interventions import Trials
from probegate.probes.models.locating import locate_model
from probegate.probes.models.reference import reference_capture
from probegate.probes.models.rendering import Encoded, Renderer
from probegate.probes.models.steered_text import padded
from probegate.probes.records import ModelRecord
from probegate.probes.store.keys import digest
from probegate.probes.store.store import Store
from probegate.probes.study.schema import ModelSection
from probegate.probes.study.sites import Position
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
        self.config = loading.load_config(self.files)
        self.shape = Shape.of(self.config)
        self.tokenizer = loading.load_tokenizer(self.files)
        self.renderer = Renderer(self.tokenizer, section, self.shape.context_length)
        self.weights_id = str(digest(commit, self.file_hashes) if self.file_hashes else commit)
        self.fingerprint = [self.weights_id, self.dtype, device.type]
        self._placement = partial(loading.placement, section, device)
        self._load: Callable[[dict[str, Any]], Any] = partial(
            loading.load_model, self.files, self.dtype
        )
        self.device_map: dict[str, str] | None = None  # while the cache has answered everything

    def load(self) -> Any:
        with self.store.stopwatch.stage("load model"):
            return self._load(self._placement(self.store.scratch / uuid.uuid4().hex))

    @cached_property
    def anatomy(self) -> Anatomy:
        model = self.load()
        self.device_map = loading.placed_on(model)
        return Anatomy(model)

    def release(self) -> None:
        """Frees the weights. They are loaded again if needed."""
        if vars(self).pop("anatomy", None):
            free_the_cards()

    def untrained_twin(self, seed: int) -> "LanguageModel":
        """The same architecture and tokenizer, freshly initialised. It takes the model's memory."""
        self.release()
        twin = copy.copy(self)
        twin._load = partial(
            loading.untrained_model, self.config, self.files, self.dtype, seed=seed
        )
        twin.fingerprint = [*self.fingerprint, f"untrained {seed}"]
        return twin

    def source(self, encode: Callable[[Position], list[Encoded]]) -> ActivationSource:
        at = cache(lambda position: self.activations(encode(position)))
        return ActivationSource(list(range(self.shape.n_layers)), self.shape.width, at)

    def activations(self, prompts: Sequence[Encoded]) -> Activations:
        table, keys = self.store.table("activations", self), _site_keys(prompts)

        def compute(missing: list[int]) -> Batches:
            for rows, values in capture(self.anatomy, [prompts[row] for row in missing]):
                yield rows, _by_layer(values)

        def read(layer: int) -> Floats:
            return table.read(keys, [str(layer)])[str(layer)]

        with self.store.stopwatch.stage("capture"):
            table.fill(keys, compute, "activations", "prompt")
        return Activations(
            readers={layer: partial(read, layer) for layer in range(self.shape.n_layers)},
            fingerprint=table.fingerprint(keys),
            origin=f"model {self.files.name!r}",
        )

    def completions(self, prompts: Sequence[Encoded], rule: StopRule, limit: int) -> Arrays:
        """`text`, and the first `tokens`. The prefill's activations are stored on the way."""
        table = self.store.table("completions", self, rule, limit)
        activations = self.store.table("activations", self)
        keys, site_keys = [digest(prompt.ids) for prompt in prompts], _site_keys(prompts)

        def compute(missing: list[int]) -> Batches:
            decoder = Decoder(self.anatomy, self.tokenizer, limit, rule.is_settled)
            for rows, tokens, values in decoder.complete([prompts[row] for row in missing]):
                activations.add([site_keys[missing[i]] for i in rows], _by_layer(values))
                texts = np.array(list(map(decoder.text, tokens)))
                yield rows, {"text": texts, "tokens": padded(tokens, AUDITED_TOKENS)}

        with activations.locked(), self.store.stopwatch.stage("labels"):
            return table.fill(keys, compute, "labels", "prompt").read(keys)

    def decoding_error(
        self, prompts: Sequence[Encoded], tokens: Ints, trials: Trials | None = None
    ) -> Comparison:
        return compare_decoding(self.anatomy, prompts, tokens, trials)

    def reference(self, prompts: Sequence[Encoded]) -> Arrays:
        return reference_capture(self.anatomy, prompts)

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

    def __call__(
        self, position: Position = "last", template: Template | None = None
    ) -> list[Encoded]:
        changed = self.renderer.template.changed_by(template or Template())
        if (key := (position, changed.model_dump_json())) not in self._encoded:
            renderer = replace(self.renderer, template=changed)
            self._encoded[key] = renderer.encode(self.prompts, position, self.places, self.columns)
        return self._encoded[key]

    def ending(self, template: Template | None = None) -> str:
        return str(self.renderer.tokenizer.decode(self(template=template)[0].ids[-8:]))


def _site_keys(prompts: Sequence[Encoded]) -> list[str]:
    return [digest(prompt.ids[: prompt.stop], prompt.start) for prompt in prompts]


def _by_layer(values: Floats) -> Arrays:
    return {str(layer): by_row for layer, by_row in enumerate(values)}
