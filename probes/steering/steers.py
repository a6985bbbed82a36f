"""The trials of a `steers` claim: the direction and random ones, at each dose."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probegate.probes.arrays import Arrays, Floats
from probegate.probes.data.prompts import Prompt
from probegate.probes.errors import StudyError
from probegate.probes.models.forward import Tokens
from probegate.probes.models.interventions import Trials
from probegate.probes.models.rendering import Renderer
from probegate.probes.records import TextSample
from probegate.probes.statistics.intervals import TAIL, Interval
from probegate.probes.statistics.rates import mean_interval
from probegate.probes.steering.levers import Dose
from probegate.probes.steering.rig import Rig
from probegate.probes.steering.search import Tried
from probegate.probes.steering.side_effects import Harm
from probegate.probes.steering.trials import TrialRunner

_LEAST_CONTROLS = 3  # two would fit any shift and temperature exactly
_CONTRASTED = ("log_probability", "raw", "specific", "spanned")
_SAMPLES, _SAMPLE_TOKENS = 3, 20


@dataclass(frozen=True)
class Outcome:
    """A target's log-probability, or its log-odds against another text."""

    target: Tokens | None  # None where each row's pair of answers gives both
    against: Tokens | None
    controls: list[int] | None
    sign: int  # 1 if the direction should raise it

    def measure(self, rig: Rig, runner: TrialRunner, trials: Trials) -> Arrays:
        """As `measure_shifts`. The other text's own shift and temperature are taken out too."""
        count = len(runner.prompts)
        if self.target is None:
            targets, rivals = rig.questions.answers(rig.data_rows)
        else:
            targets, rivals = [self.target] * count, [self.against] * count if self.against else []
        own = runner.shifts(trials, targets, self.controls, [each[0] for each in rivals])
        if not rivals:
            return own
        other = {name: own[f"rival_{name}"] for name in _CONTRASTED}
        if any(len(each) > 1 for each in rivals):
            other = runner.shifts(trials, rivals, None, [each[0] for each in targets])
        odds = {name: own[name] - other[name] for name in _CONTRASTED}
        return own | odds | {"relative": odds["raw"]}


class SteersTrials:
    """`shifts` holds each measure as [directions, doses, prompts, ...]. The claim's comes first."""

    def __init__(self, rig: Rig, outcome: Outcome, n_random: int) -> None:
        self.rig, self.outcome, lever, runner = rig, outcome, rig.lever, rig.runner
        signed = [*(-alpha for alpha in lever.claim.alphas[::-1]), *lever.claim.alphas]
        self.doses = lever.additions(signed) or [lever.removal]
        # An addition's two signs make each random direction count twice. A removal has one.
        vectors = lever.with_random(n_random * (1 + lever.claim.only_removes))
        scales = np.array([dose.scale for dose in self.doses])
        # Prompts vary slowest, so that a batch needs few rows of the cache.
        axes = np.arange(len(runner.prompts)), np.arange(len(vectors)), scales
        prompt, vector, scale = np.meshgrid(*axes, indexing="ij", sparse=True)
        found = outcome.measure(
            rig, runner, runner.applying(self.doses[0], vectors, prompt, vector, scale)
        )
        shape = tuple(map(len, axes))
        self.shifts = {
            k: np.moveaxis(v.reshape(*shape, *v.shape[1:]), 0, 2) for k, v in found.items()
        }
        self.count = runner.count

    @property
    def signs(self) -> Floats:
        """[doses, prompts]: the way that each should move. A removal closes the classes' gap."""
        division, uses_pairs = self.rig.lever.setup.division, self.outcome.target is None
        back = np.where(uses_pairs | (division.sample.class_of_row[division.rows] == 1), -1.0, 1.0)
        ways = [
            back if d.alpha is None else np.full(len(back), np.sign(d.alpha)) for d in self.doses
        ]
        return np.asarray(self.outcome.sign * np.array(ways))

    @property
    def effects(self) -> Floats:
        return np.asarray(self.shifts["specific"] * self.signs)

    def null(self) -> Floats:
        """The largest mean effect of each random direction, and of its opposite."""
        means = self.effects[1:].mean(axis=2)
        both = means if self.doses[0].alpha is None else np.vstack([means, -means])
        return np.asarray(both.max(axis=1))

    def slopes(self, among: Sequence[int]) -> Floats:
        """Each prompt's effect for a unit of α, over these doses; or its effect of the removal."""
        sizes = np.abs([self.doses[index].alpha or 1 for index in among])
        return np.asarray(sizes @ self.effects[0, list(among)] / (sizes @ sizes))

    def kl_by_prompt(self, index: int) -> Floats:
        elsewhere = self.rig.preserved_kl(self.doses[index])
        return self.shifts["kl_elsewhere"][0, index] if elsewhere is None else elsewhere

    def harm(self, index: int) -> Harm:
        return self.rig.gauge.harm(
            self.rig.lever.vector, self.doses[index], self.kl_by_prompt(index)
        )

    def without_chance(self, index: int) -> float | None:
        """The mean effect of this dose of `Lever.without_chance`."""
        if (clear := self.rig.lever.without_chance) is None:
            return None
        runner = self.rig.runner
        trials = runner.applying(self.doses[index], clear[None], np.arange(len(runner.prompts)), 0)
        shifts = self.outcome.measure(self.rig, runner, trials)["specific"]
        return float((shifts * self.signs[index]).mean())

    def screened(self) -> list[Tried]:
        means = self.effects[0].mean(axis=1).tolist()
        return [Tried(d, means[i], self.kl_by_prompt(i)) for i, d in enumerate(self.doses)]

    def under_instruction(self) -> Interval | None:
        """The raw change of the outcome under the claim's `prompt_baseline`."""
        if (runner := self.rig.instructed()) is None:
            return None
        after = self.outcome.measure(self.rig, runner, runner.unsteered())["log_probability"]
        before = (self.shifts["log_probability"] - self.shifts["raw"])[0, 0]
        return mean_interval(after - before, TAIL)

    def samples(self, dose: Dose) -> list[TextSample]:
        runner, vector = self.rig.runner, self.rig.lever.vector[None]
        few = np.linspace(0, len(runner.prompts) - 1, _SAMPLES).round().astype(int)
        trials = runner.applying(dose, vector, few, 0, [[0.0], [dose.scale]])
        before, after = runner.generate(trials, _SAMPLE_TOKENS)["text"].reshape(2, -1)
        return [
            self.rig.sample(p, dose, *texts) for p, *texts in zip(few, before, after, strict=True)
        ]


def answer_tokens(renderer: Renderer, prompt: Prompt, text: str) -> list[int]:
    """The tokens of `text` as the start of an answer; alone, some tokenizers prepend a space."""
    tokenizer, before = renderer.tokenizer, renderer.render(prompt)
    head, whole, alone = tokenizer([before, before + text, text], add_special_tokens=False)[
        "input_ids"
    ]
    tokens: list[int] = whole[len(head) :] if whole[: len(head)] == head else alone
    if not tokens:
        raise StudyError(f"{text!r} is empty once tokenized")
    if tokenizer.unk_token_id in tokens and tokenizer.unk_token not in text:
        raise StudyError(f"{text!r} is not in the model's vocabulary")
    return tokens


def control_tokens(
    renderer: Renderer, prompt: Prompt, controls: Sequence[str], target: Sequence[int]
) -> list[int]:
    """Each control's first token."""
    tokens = list(dict.fromkeys(answer_tokens(renderer, prompt, text)[0] for text in controls))
    if len(tokens) < _LEAST_CONTROLS or set(tokens) & set(target):
        raise StudyError(
            f"controls must begin with at least {_LEAST_CONTROLS} different tokens, none of "
            "which is in the target"
        )
    return tokens
