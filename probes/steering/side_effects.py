"""What an intervention does beside its purpose: first-token KL, and the loss on preserved text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NotRequired

import numpy as np
from typing_extensions import TypedDict

from probegate.probes.arrays import Floats
from probegate.probes.data.dataset import Example
from probegate.probes.errors import TooLittleData
from probegate.probes.models.rendering import Encoded, Renderer
from probegate.probes.statistics.intervals import Interval
from probegate.probes.statistics.rates import mean_interval
from probegate.probes.steering.levers import Dose
from probegate.probes.steering.questions import Questions
from probegate.probes.steering.setup import LEAST_PROMPTS
from probegate.probes.steering.trials import TrialRunner
from probegate.probes.study.sites import MeanOver

_TAIL = 0.05  # one-sided: only a side effect that is too large matters
_SCORED_TOKENS = 128


@dataclass(frozen=True)
class Preserved:
    """Rows that an intervention is to leave as they are."""

    prompts: list[Encoded]
    texts: list[Encoded]  # each is scored on the tokens after its site's first

    @classmethod
    def of(cls, renderer: Renderer, examples: Sequence[Example]) -> "Preserved":
        """The text is the row's answer if it has one, and otherwise what the user says."""
        if len(examples) < LEAST_PROMPTS:
            raise TooLittleData(
                f"Only {len(examples)} independent rows of the preserved source are held out. Add "
                "some; 64 are useful."
            )
        texts = []
        for example in examples:
            prompt = example.prompt or []
            span = MeanOver(mean="answer" if prompt[-1]["role"] == "assistant" else "user")
            (found,) = renderer.encode([prompt], span, [example.place])
            start = max(0, found.start - 1)
            ids = found.ids[: min(found.stop, start + 1 + _SCORED_TOKENS)]
            texts += [Encoded(ids, start, len(ids))] * (len(ids) > start + 1)
        return cls(Questions(renderer, examples, "last")(range(len(examples))), texts)


class HarmEvidence(TypedDict):
    kl_interval: list[float]
    loss_rise: NotRequired[float]
    loss_rise_interval: NotRequired[list[float]]


@dataclass(frozen=True)
class Harm:
    kl: Interval
    loss: Interval | None  # the rise, in nats a token
    excess: str  # what is not shown to be within its limit, if anything
    is_clearly_excessive: bool

    @property
    def is_gentle(self) -> bool:
        return not self.excess

    def evidence(self) -> HarmEvidence:
        found = HarmEvidence(kl_interval=self.kl.bounds)
        if self.loss is not None:
            found |= {"loss_rise": self.loss.estimate, "loss_rise_interval": self.loss.bounds}
        return found

    def advice(self, dose: Dose) -> str:
        remedy = "Smaller alphas would settle it."
        if not self.is_clearly_excessive:
            remedy = "More prompts, or a larger source under preserves, may settle it."
        elif dose.alpha is None:
            remedy = f'An {dose.name} has no strength to lower: try layer = "auto".'
        return f"{self.excess}, so the effect may be damage. {remedy}"


@dataclass(frozen=True)
class Gauge:
    runner: TrialRunner
    preserved: Preserved | None
    max_kl: float
    max_loss: float

    @property
    def elsewhere(self) -> TrialRunner | None:
        """The runner of the preserved prompts."""
        return replace(self.runner, prompts=self.preserved.prompts) if self.preserved else None

    def harm(self, vector: Floats, dose: Dose, kl_by_prompt: Floats) -> Harm:
        """Upper bounds decide. The loss is costly, and is skipped if the KL rules the dose out."""
        kl = mean_interval(kl_by_prompt, _TAIL)
        kl = Interval(*(max(0.0, value) for value in (kl.estimate, *kl.bounds)))
        measured = [("its KL", kl, self.max_kl)]
        loss = self._loss(vector, dose) if kl.lower <= self.max_kl else None
        measured += [("the rise in loss", loss, self.max_loss)] if loss else []
        excess = [
            f"{name} is {found}, where at most {limit:g} is allowed"
            for name, found, limit in measured
            if not found.upper <= limit
        ]
        is_clear = any(found.estimate > limit for _, found, limit in measured)
        return Harm(kl, loss, ", and ".join(excess), is_clear)

    def keeps_loss(self, vector: Floats, dose: Dose) -> bool:
        loss = self._loss(vector, dose)
        return loss is None or loss.upper <= self.max_loss

    def _loss(self, vector: Floats, dose: Dose) -> Interval | None:
        """An addition is made at every token, since one at the text's end could not change it."""
        if self.preserved is None:
            return None
        runner = replace(self.runner, prompts=self.preserved.texts)
        each = np.arange(len(runner.prompts))
        after = runner.losses(runner.applying(dose, vector[None], each, 0))
        rises = after - runner.losses(runner.unsteered())
        counts = np.array([text.length - 1 for text in runner.prompts])
        mean = rises.sum() / counts.sum()
        return mean_interval(mean + (rises - mean * counts) / counts.mean(), _TAIL)  # of a ratio
