"""Generation under intervention, for claims about whether the behaviour flips."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from probegate.probes.arrays import Arrays, Batches, Floats, Ints
from probegate.probes.errors import BrokenMeasurement, TooLittleData
from probegate.probes.labels.behaviours import Behaviour
from probegate.probes.models.answering import Answerer
from probegate.probes.models.interventions import Trials
from probegate.probes.models.rendering import Encoded
from probegate.probes.models.steered_text import JUDGED_TOKENS, surprise
from probegate.probes.records import TextSample
from probegate.probes.steering.flips import (
    MAX_SURPRISE,
    FlipCounts,
    Outcomes,
    fewest_tokens,
    first_divergence,
    is_degenerate,
)
from probegate.probes.steering.levers import Dose
from probegate.probes.steering.rig import Rig
from probegate.probes.steering.setup import LEAST_PROMPTS
from probegate.probes.steering.trials import TrialRunner
from probegate.probes.store.keys import digest

_SAMPLES = 3
_NEARLY_ALL, _LONGEST_LEAD = 0.8, 32
_AUDITED_TRIALS = 2


@dataclass(frozen=True)
class Arm:
    """Held-out prompts on one side of the behaviour, and the sign that pushes them across."""

    name: str
    sign: int
    prompts: Ints


@dataclass(frozen=True)
class Opener:
    tokens: tuple[int, ...]
    contrast: float  # its share of the answers with the behaviour, less that of the others


class FlipTrials:
    """Starts from each held-out prompt's completion at α = 0."""

    def __init__(self, runner: TrialRunner, behaviour: Behaviour, max_new_tokens: int) -> None:
        self.runner, self.behaviour, self.max_new_tokens = runner, behaviour, max_new_tokens
        self.baseline = runner.generate(runner.unsteered(), max_new_tokens, behaviour)
        self.shown = behaviour.shows(self.baseline["text"].tolist())
        sides = [np.flatnonzero([shown is side for shown in self.shown]) for side in (False, True)]
        if max(map(len, sides)) < LEAST_PROMPTS:
            raise TooLittleData(
                f"Fewer than {LEAST_PROMPTS} held-out prompts clearly show the behaviour or "
                "clearly lack it, so it has no room to move. Add prompts."
            )
        arms = [Arm("push_up", 1, sides[0]), Arm("push_down", -1, sides[1])]
        self.arms = [arm for arm in arms if len(arm.prompts)]
        heads, self._answers = self._parted(runner.prompts, self.baseline, behaviour)
        self._reasons = heads != runner.prompts
        lengths = np.array(list(map(len, self._answers)))
        # Of a natural answer without the behaviour, and of one with it.
        self._fewest_tokens = [fewest_tokens(lengths[s] if len(s) else lengths) for s in sides]
        self._audited_modes: set[tuple[str, bool]] = set()

    def _parted(
        self, prompts: Sequence[Encoded], record: Arrays, behaviour: Behaviour
    ) -> tuple[list[Encoded], list[list[int]]]:
        """Each prompt with the reasoning that followed it, and then the answer's tokens."""
        heads, marks = list(prompts), behaviour.skipped
        answers = list(map(_unpadded, record["tokens"]))
        for row, (prompt, tokens) in enumerate(zip(prompts, answers, strict=True)):
            if marks and marks.read(record["text"][row]).has_block:
                answerer = Answerer(self.runner.model.renderer.tokenizer, len(tokens), marks)
                site = answerer.site(prompt, [*tokens, 0], "answer")
                start = len(site.ids) if site.is_empty else site.start
                heads[row] = replace(prompt, ids=site.ids[:start])
                answers[row] = list(site.ids[start:])
        return heads, answers

    @cached_property
    def opener(self) -> Opener:
        """Where the sides first part. Before that come any tokens that nearly all answers share."""
        tokens, lead = self.baseline["tokens"], list[int]()
        while True:
            by_arm = [Counter(tokens[arm.prompts, len(lead)].tolist()) for arm in self.arms]
            shares: dict[int, float] = defaultdict(float)
            for arm, counts in zip(self.arms, by_arm, strict=True):
                for token, count in counts.items():
                    shares[token] -= arm.sign * count / len(arm.prompts) * (token >= 0)
            common = sum(by_arm, Counter()).most_common(1)[0][0]
            is_shared = all(each[common] >= _NEARLY_ALL * each.total() for each in by_arm)
            has_room = len(lead) + 1 < min(_LONGEST_LEAD, tokens.shape[1]) and common >= 0
            if not (is_shared and has_room and len(self.arms) == 2):
                token = max(shares, key=lambda token: (round(abs(shares[token]), 6), shares[token]))
                return Opener((*lead, max(token, 0)), shares[token])
            lead.append(common)

    def opening(
        self, runner: TrialRunner, trials: Trials, is_preserved: bool = False
    ) -> tuple[Floats, Floats]:
        """Each trial's move towards the behaviour, in the opener's probability; and its KL.

        An erasure moves both sides by design, so there the KL leaves the opener out. Where the
        model reasons first, the KL is also taken at its answer, and the larger counts.
        """
        found = runner.shifts(trials, [self.opener.tokens] * len(runner.prompts))
        moved = np.exp(found["log_probability"]) - np.exp(found["log_probability"] - found["raw"])
        kl = found[name := "kl_elsewhere" if trials.eraser and not is_preserved else "kl"]
        if self._reasons:
            record = runner.generate(runner.unsteered(), self.max_new_tokens, self.behaviour)
            heads, answers = self._parted(runner.prompts, record, self.behaviour)
            later = runner.shifts(replace(trials, prompts=heads), [a[:1] or [0] for a in answers])
            kl = np.maximum(kl, later[name])
        return np.sign(self.opener.contrast) * moved, kl

    def under_instruction(self, runner: TrialRunner | None) -> dict[str, FlipCounts] | None:
        """For each arm, what the same prompts do with the claim's `prompt_baseline`."""
        if runner is None:
            return None
        unsteered = runner.unsteered()
        return {
            a.name: self.outcomes(unsteered.only(a.prompts.tolist())).summary() for a in self.arms
        }

    def samples(self, rig: Rig, dose: Dose, arm: Arm, outcomes: Outcomes) -> list[TextSample]:
        """The arm's first prompts, whether they flipped or not."""
        texts = zip(arm.prompts[:_SAMPLES], outcomes.record["text"], strict=False)
        return [rig.sample(row, dose, self.baseline["text"][row], text) for row, text in texts]

    def _audit_decoding(self, trials: Trials, tokens: Ints) -> None:
        """The first set of trials in each mode is checked on a few of its longest completions."""
        if (mode := (trials.mode, trials.eraser is None)) not in self._audited_modes:
            rows = np.argsort(-(tokens >= 0).sum(axis=1), kind="stable")[:_AUDITED_TRIALS].tolist()
            few, model = trials.only(rows), self.runner.model
            prompts = [few.prompts[index] for index in few.prompt]
            found = model.store.measure("audit", model.decoding_error, prompts, tokens[rows], few)
            if not found.agrees:
                raise BrokenMeasurement(found.decoding_fault)
            self._audited_modes.add(mode)

    def outcomes(
        self, trials: Trials, behaviour: Behaviour | None = None, audit_size: bool = True
    ) -> Outcomes:
        behaviour = behaviour or self.behaviour
        record = self.runner.generate(trials, self.max_new_tokens, behaviour, audit_size)
        self._audit_decoding(trials, record["tokens"])
        unsteered = self.baseline["tokens"][trials.prompt]
        shown = behaviour.shows(record["text"].tolist())
        crossed = np.array(
            [
                now is (not self.shown[prompt])
                for now, prompt in zip(shown, trials.prompt, strict=True)
            ]
        )
        flipped, rows = crossed.copy(), np.flatnonzero(crossed)
        asked = [trials.prompts[index] for index in trials.prompt[rows]]
        heads, answers = self._parted(asked, {k: v[rows] for k, v in record.items()}, behaviour)
        for trial, answer in zip(rows, answers, strict=True):
            text, before = record["text"][trial], self._answers[trials.prompt[trial]]
            text = behaviour.skipped.read(text).spoken if behaviour.skipped else text
            fewest = self._fewest_tokens[bool(shown[trial])]
            flipped[trial] = not is_degenerate(text, answer, before, fewest)
        if len(left := np.flatnonzero(flipped[rows])):
            texts = [answers[index][:JUDGED_TOKENS] for index in left]
            flipped[rows[left]] = self._surprise([heads[i] for i in left], texts) <= MAX_SURPRISE
        garbled = (crossed & ~flipped) | np.array([now is None for now in shown])
        return Outcomes(flipped, garbled, first_divergence(record["tokens"], unsteered), record)

    def _surprise(self, prompts: list[Encoded], texts: list[list[int]]) -> Floats:
        model = self.runner.model
        keys = [digest(prompt.ids, text) for prompt, text in zip(prompts, texts, strict=True)]
        table = model.store.table("steering", FlipTrials._surprise, model)

        def compute(rows: list[int]) -> Batches:
            return surprise(model.anatomy, [prompts[i] for i in rows], [texts[i] for i in rows])

        with model.store.stopwatch.stage("steering"):
            return table.fill(keys, compute, "fluency", "completion").read(keys)["nats"]


def _unpadded(tokens: Ints) -> list[int]:
    return [token for token in tokens.tolist() if token >= 0]
