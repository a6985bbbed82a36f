"""All that it takes to run a steering claim's trials at some layers, on some rows."""

from dataclasses import dataclass, replace

import numpy as np

from probegate.probes.arrays import Floats
from probegate.probes.records import TextSample
from probegate.probes.steering.levers import Dose, Lever
from probegate.probes.steering.questions import Questions
from probegate.probes.steering.side_effects import Gauge
from probegate.probes.steering.trials import TrialRunner
from probegate.probes.verdicts import shortened


@dataclass(frozen=True)
class Rig:
    lever: Lever
    runner: TrialRunner
    gauge: Gauge
    questions: Questions

    @property
    def data_rows(self) -> list[int]:
        """Of the steered prompts."""
        division = self.lever.setup.division
        return list(division.sample.rows[division.rows].tolist())

    def asked(self, questions: Questions) -> TrialRunner:
        """The same prompts, put in another way."""
        return replace(self.runner, prompts=questions(self.data_rows))

    def instructed(self) -> TrialRunner | None:
        instruction = self.lever.claim.prompt_baseline
        return self.asked(replace(self.questions, instruction=instruction)) if instruction else None

    def preserved_kl(self, dose: Dose) -> Floats | None:
        if (runner := self.gauge.elsewhere) is None:
            return None
        each = np.arange(len(runner.prompts))
        return runner.shifts(runner.applying(dose, self.lever.vector[None], each, 0))["kl"]

    def sample(self, prompt: int, dose: Dose, unsteered: str, steered: str) -> TextSample:
        asked = self.questions.prompt_of(self.data_rows[prompt])[-1]["content"]
        asked, before, after = (shortened(str(text)) for text in (asked, unsteered, steered))
        return TextSample(prompt=asked, intervention=dose.name, unsteered=before, steered=after)
