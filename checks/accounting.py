"""Nothing is set aside in silence: the audits say which rows were joined or left out."""

from typing import Any

import numpy as np

from probegate.fixtures.experiment import Experiment
from probegate.probes.verdicts import Finding

_MOST_AMBIGUOUS, _MOST_REPEATED = 0.25, 0.5


def accounted_for(experiment: Experiment, reason: str, evidence: dict[str, Any]) -> Finding:
    """The finding of an audit that met no fault."""
    examples, grouping = experiment.dataset.examples, experiment.grouping
    ambiguous = np.setdiff1d(np.arange(len(examples)), experiment.labelled_rows)
    evidence = evidence | {
        "ambiguous_rows_dropped": len(ambiguous),
        "repeated_rows_dropped": len(grouping.set_aside),
        "linked_pairs": {cause: len(pairs) for cause, pairs in grouping.joined.items()},
    }
    reason += experiment.sample.joined
    if len(ambiguous):
        reason += (
            f" {len(ambiguous):,} of {len(examples):,} rows are left out because their behaviour "
            f"is ambiguous, such as {examples[ambiguous[0]].place}."
        )
    if len(grouping.set_aside) > _MOST_REPEATED * len(examples):
        advice = "Most rows repeat across the declared groups. Group the rows by what they repeat."
        return Finding("inconclusive", reason, evidence, advice)
    if len(ambiguous) <= _MOST_AMBIGUOUS * len(examples):
        return Finding("pass", reason, evidence)
    advice = (
        "The claim would be about the rows that are easy to label, and not about these prompts. "
        "Read the report's sample completions, then raise max_new_tokens or mend the labeller."
    )
    return Finding("inconclusive", reason, evidence, advice)
