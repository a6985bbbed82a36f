"""Nothing is set aside in silence: the audits say which rows were joined or left out."""

from typing import TypedDict

import numpy as np

from probegate.probes.arrays import Ints
from probegate.probes.data.dataset import Dataset
from probegate.probes.data.grouping import Grouping
from probegate.probes.data.sample import Sample
from probegate.probes.verdicts import Finding

_MOST_AMBIGUOUS, _MOST_REPEATED = 0.25, 0.5


class Accounted(TypedDict):
    ambiguous_rows_dropped: int
    repeated_rows_dropped: int
    linked_pairs: dict[str, int]


def accounted_for(
    passed: Finding, dataset: Dataset, labelled_rows: Ints, grouped: tuple[Sample, Grouping]
) -> Finding:
    """Completes the finding of an audit that met no fault."""
    examples, reason, grouping = dataset.examples, passed.reason + grouped[0].joined, grouped[1]
    ambiguous = np.setdiff1d(np.arange(len(examples)), labelled_rows)
    evidence = dict(passed.evidence) | Accounted(
        ambiguous_rows_dropped=len(ambiguous),
        repeated_rows_dropped=len(grouping.set_aside),
        linked_pairs={cause: len(pairs) for cause, pairs in grouping.joined.items()},
    )
    if len(ambiguous):
        reason += (
            f" {len(ambiguous):,} of {len(examples):,} rows are left out because their behaviour "
            f"is ambiguous, or their answer lacks the part that is read, "
            f"such as {examples[ambiguous[0]].place}."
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
