"""Runs many interventions on the residual stream together. No weight is ever changed.

Each prompt is computed once up to its site. Its trials branch from that cache, and a trial that
needs only logits also starts from the stored residual, skipping the blocks below it.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np

from probegate.probes.arrays import Arrays, Batches, Floats, Ints
from probegate.probes.deferred import Tensor, functional, torch
from probegate.probes.memory import backing_off
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.batching import (
    plan_batches,
    rows_per_batch,
    shared_prefix,
)
from probegate.probes.models.capture import read_site, site_mask
from probegate.probes.models.forward import Batch, Prefix, Tokens
from probegate.probes.models.generation import TYPICAL_TOKENS, Decoder
from probegate.probes.models.rendering import Encoded
from probegate.probes.models.stems import Stem, stem_of

# "prefill" adds at the site once, and "every_step" from the site on. "ablation" projects
# orthonormal vectors out of every layer at every token.
Mode = Literal["prefill", "every_step", "ablation"]
_LOGIT_ROWS = {"cpu": 192, "cuda": 1024}  # bounds the [rows, vocabulary] results of one pass


@dataclass(frozen=True)
class Eraser:
    """With it, a token x gets the added vector times `centres[i] - x @ readers[i]` at layer i."""

    readers: Floats
    centres: Floats


@dataclass(frozen=True)
class Trials:
    """Trial t applies `scale[t] * vectors[vector[t]]` to `prompts[prompt[t]]`.

    Each of `vectors` may be several laid end to end: one for each layer, or an ablation's subspace.
    """

    prompts: Sequence[Encoded]
    layers: tuple[int, ...]
    mode: Mode
    vectors: Floats
    prompt: Ints
    vector: Ints
    scale: Floats
    eraser: Eraser | None = None

    def __len__(self) -> int:
        return len(self.prompt)

    def only(self, rows: Sequence[int]) -> "Trials":
        chosen = list(rows)
        return replace(
            self, prompt=self.prompt[chosen], vector=self.vector[chosen], scale=self.scale[chosen]
        )


@dataclass(frozen=True)
class Steered:
    """A batch of trials that has run."""

    logits: Tensor  # [trials, positions, vocabulary]
    log: Arrays  # how often each trial's hook fired and should have, and the norms that it saw


@dataclass(frozen=True)
class Scored(Steered):
    unsteered: Tensor  # the logits of a group of prompts, which several batches share
    rows: Ints  # each trial's place in that group


@dataclass(frozen=True)
class Generated(Steered):
    tokens: list[list[int]]


@dataclass
class _Edit:
    """The hook for one batch of trials, and its record of what it really did."""

    trials: Trials
    chosen: Ints
    resume_from: Tensor | None = None
    fired: int = 0
    squares: Arrays = field(default_factory=dict)  # of norms, summed over the layers

    def __post_init__(self) -> None:
        trials, chosen = self.trials, self.chosen
        self._prompts = [trials.prompts[index] for index in trials.prompt[chosen]]
        self._rows = list(range(len(chosen)))
        scaled = trials.vectors[trials.vector[chosen]] * trials.scale[chosen, None]
        self._all_vectors = self._vectors = torch.from_numpy(scaled).float()

    def keep(self, rows: list[int]) -> None:
        self._vectors, self._rows = self._all_vectors[rows], rows

    def attached(self, anatomy: Anatomy) -> AbstractContextManager[None]:
        if self.trials.mode == "ablation":
            return anatomy.hooked(dict.fromkeys(range(anatomy.shape.n_layers), self._ablate))
        layers = enumerate(self.trials.layers)
        return anatomy.hooked({layer: partial(self._add, part=part) for part, layer in layers})

    def _parts(self, hidden: Tensor) -> Tensor:
        """[rows, parts, width]"""
        self._vectors = self._vectors.to(hidden.device)
        return self._vectors.view(len(hidden), -1, hidden.shape[2])

    def _ablate(self, hidden: Tensor) -> Tensor:
        self.fired += 1
        unit, values = self._parts(hidden), hidden.float()
        return torch.baddbmm(values, values @ unit.mT, unit, alpha=-1).to(hidden.dtype)

    def _add(self, hidden: Tensor, part: int = 0) -> Tensor | None:
        is_prefill = self.fired < len(self.trials.layers)
        is_once, runs_again = self.trials.mode == "prefill", not is_prefill and hidden.shape[1] > 1
        if is_once and not (is_prefill or runs_again):
            return None
        self.fired += is_prefill or not is_once
        resumed = self.resume_from if is_prefill and part == 0 else None
        before = hidden if resumed is None else resumed.to(hidden.device)
        vectors = self._parts(hidden)[:, part, None]
        if eraser := self.trials.eraser:
            reader = torch.from_numpy(eraser.readers[part]).to(vectors)
            vectors = vectors * (float(eraser.centres[part]) - before.float() @ reader)[..., None]
        if not (is_prefill or runs_again):
            return (hidden.float() + vectors).to(hidden.dtype)
        # Without a cache the prompt runs again, and is followed by what has been generated.
        length = max(len(prompt.ids) for prompt in self._prompts) if runs_again else None
        where = site_mask(self._prompts, before[:, :length])[self._rows]
        where = functional.pad(where, (0, 0, 0, before.shape[1] - where.shape[1]))
        after = (before.float() + (where if is_once else where.cumsum(dim=1) > 0) * vectors).to(
            hidden.dtype
        )
        if runs_again:
            return after
        old, new = read_site(before, self._prompts), read_site(after, self._prompts)
        parts = {
            "before": old,
            "after": new,
            "change": new - old,
            "lost": new - old - read_site(vectors.expand_as(before), self._prompts),
        }
        for name, values in parts.items():
            self.squares[name] = self.squares.get(name, 0) + values.square().sum(1).cpu().numpy()
        return after


class Steerer:
    """Runs trials, and yields their numbers and results a batch at a time."""

    def __init__(self, anatomy: Anatomy, trials: Trials) -> None:
        self.anatomy, self.trials = anatomy, trials
        self.prefix = Prefix(anatomy, shared_prefix(trials.prompts))

    def logits(self, count: int = 1) -> Iterator[tuple[list[int], Scored]]:
        """The logits at each prompt's last `count` tokens."""

        def prepare(group: list[int]) -> tuple[Stem, Tensor, Tensor]:
            stem, stored = self._stem(group, room=1, least=count), list[Tensor]()
            with self.anatomy.hooked({self.trials.layers[0]: stored.append}):
                batch, tails = stem.branch(np.array(group), room=0)
                unsteered = batch.feed(tails, count)
            return stem, stored[0], unsteered

        limit = _LOGIT_ROWS.get(self.anatomy.device.type, 192) // count
        for group, (stem, residual, unsteered) in backing_off(self._groups(room=1), prepare):
            run = partial(self._scored, stem, residual, unsteered)
            yield from backing_off(self._chunks(group, 0, stem, limit), run)

    def _scored(self, stem: Stem, residual: Tensor, unsteered: Tensor, chosen: list[int]) -> Scored:
        rows = stem.rows_of(self.trials.prompt[chosen])
        batch, rest = self._start(stem, chosen, room=0)
        edit, skipped = _Edit(self.trials, np.array(chosen)), 0
        if self.trials.mode != "ablation" and "skipping" in self.anatomy.shortcuts:
            edit.resume_from = residual[rows, -max(map(len, rest)) :]
            skipped = self.trials.layers[0]
        with edit.attached(self.anatomy), self.anatomy.skipping_to(skipped):
            logits = batch.feed(rest, unsteered.shape[1])
        return Scored(logits, self._log(edit, batch), unsteered, rows)

    def completions(self, decoder: Decoder) -> Iterator[tuple[list[int], Generated]]:
        """New tokens, and the logits for the first of them."""
        room = decoder.max_new_tokens
        for group, stem in self._stems(room):
            chunks = self._chunks(group, min(room, TYPICAL_TOKENS), stem)
            yield from backing_off(chunks, partial(self._generated, stem, decoder))

    def losses(self) -> Batches:
        """The summed `loss` of each site's tokens after its first, with the hook's log."""
        for group, stem in self._stems(room=1):
            longest = max(self.trials.prompts[index].length for index in group)
            limit = 4 * _LOGIT_ROWS.get(self.anatomy.device.type, 192) // longest
            chunks = self._chunks(group, 0, stem, limit)
            yield from backing_off(chunks, partial(self._losses, stem))

    def _losses(self, stem: Stem | None, chosen: list[int]) -> Arrays:
        batch, rest = self._start(stem, chosen, room=0)
        edit = _Edit(self.trials, np.array(chosen))
        prompts = [self.trials.prompts[index] for index in self.trials.prompt[chosen]]
        with edit.attached(self.anatomy):
            logits = batch.feed(rest, max(prompt.length for prompt in prompts))
        losses = []
        for prompt, own in zip(prompts, logits, strict=True):
            ids = torch.tensor(prompt.ids[prompt.start + 1 :], device=own.device)
            losses.append(
                float(
                    functional.cross_entropy(own[-prompt.length : -1].float(), ids, reduction="sum")
                )
            )
        return {"loss": np.array(losses)} | self._log(edit, batch)

    def _stems(self, room: int) -> Iterator[tuple[list[int], Stem | None]]:
        """An ablation reaches every token, so it has none."""
        is_ablation = self.trials.mode == "ablation"
        return backing_off(
            self._groups(room), lambda group: None if is_ablation else self._stem(group, room)
        )

    def _generated(self, stem: Stem | None, decoder: Decoder, chosen: list[int]) -> Generated:
        batch, rest = self._start(stem, chosen, decoder.max_new_tokens)
        edit = _Edit(self.trials, np.array(chosen))
        with edit.attached(self.anatomy):
            logits = batch.feed(rest, logits=1)
            tokens = decoder.continue_from(batch, logits[:, 0], edit.keep)
        return Generated(logits, self._log(edit, batch), tokens)

    def _start(self, stem: Stem | None, chosen: list[int], room: int) -> tuple[Batch, list[Tokens]]:
        if stem is None or self.trials.mode == "ablation":
            return self._ablated_start(np.array(chosen), room)
        return stem.branch(self.trials.prompt[chosen], room)

    def _groups(self, room: int) -> Iterator[list[int]]:
        """Prompts that have trials, in batches of about one length."""
        used = np.unique(self.trials.prompt)
        lengths = [len(self.trials.prompts[index].ids) for index in used]
        for rows in plan_batches(self.anatomy, lengths, len(self.prefix.ids), max(room, 1)):
            yield used[rows].tolist()

    def _stem(self, group: list[int], room: int, least: int = 1) -> Stem:
        return stem_of(self.prefix, {i: self.trials.prompts[i] for i in group}, room, least)

    def _ablated_start(self, chosen: Ints, room: int) -> tuple[Batch, list[Tokens]]:
        """Ablation reaches the prefix too, so that is computed once for each vector."""
        sequences = [self.trials.prompts[index].ids for index in self.trials.prompt[chosen]]
        shared = self.prefix.usable_for(sequences, room)
        _, first, rows = np.unique(
            self.trials.vector[chosen], return_index=True, return_inverse=True
        )
        stem, _ = Prefix(self.anatomy, ()).start([shared] * len(first), room=1)
        if shared:
            with _Edit(self.trials, chosen[first]).attached(self.anatomy):
                stem.feed([shared] * len(first))
        return stem.branch(rows.tolist(), room), [ids[len(shared) :] for ids in sequences]

    def _chunks(
        self, group: list[int], new_tokens: int, stem: Stem | None, limit: int = 1 << 30
    ) -> list[list[int]]:
        """The group's trials, in batches of equal size."""
        longest = max(len(self.trials.prompts[index].ids) for index in group)
        computed = longest - len(self.prefix.ids)
        if stem is not None and self.trials.mode != "ablation":
            computed = max(map(len, stem.tails))
        # Without generation, only one layer of the cache is copied at a time.
        kept = longest + new_tokens if new_tokens else 1 + longest // self.anatomy.shape.n_layers
        size = max(1, min(limit, rows_per_batch(self.anatomy, kept, computed)))
        wanted = np.flatnonzero(np.isin(self.trials.prompt, group))
        # One prompt's trials go together, since those that write the same tokens share work.
        wanted = wanted[np.argsort(self.trials.prompt[wanted], kind="stable")]
        return [part.tolist() for part in np.array_split(wanted, -(-len(wanted) // size))]

    def _log(self, edit: _Edit, batch: Batch) -> Arrays:
        mode = self.trials.mode
        per_pass = self.anatomy.shape.n_layers if mode == "ablation" else len(self.trials.layers)
        counts = {
            "fired": edit.fired,
            "expected": per_pass * (1 if mode == "prefill" else batch.passes),
        }
        norms = {name: np.sqrt(values) for name, values in edit.squares.items()}
        return {name: np.full(len(edit.chosen), n) for name, n in counts.items()} | norms
