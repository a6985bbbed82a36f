from typing import TypedDict

import numpy as np

from probegate.checks.accounting import accounted_for
from probegate.probes.arrays import Ints
from probegate.probes.data.dataset import Dataset
from probegate.probes.data.grouping import Grouping
from probegate.probes.data.sample import Sample
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.verdicts import Finding


class SplitEvidence(TypedDict):
    scheme: str
    rows: int
    groups: int
    largest_group: int
    rows_by_class: dict[str, int]
    units_by_class: dict[str, int]
    pairs_across_splits: int
    rows_seen_before_scoring: int


def test_split_leakage(
    dataset: Dataset, labelled_rows: Ints, grouped: tuple[Sample, Grouping], setup: ProbeSetup
) -> Finding:
    """No group, duplicate or near-duplicate lies on both sides of any split, and no probe is
    scored or chosen on a row that it was trained on. At most a quarter of the rows lack a label."""
    sample, split, links = setup.sample, setup.split, grouped[1].joined
    fold_of_row = np.full(len(dataset.examples), -1)
    fold_of_row[sample.rows] = split.folds
    folds = fold_of_row[np.concatenate(list(links.values()))]
    crossing = int(((folds[:, 0] != folds[:, 1]) & (folds >= 0).all(axis=1)).sum())
    seen = 0
    for index, inner in enumerate(split.inner):
        tested, choosing = split.outer == index, np.flatnonzero(inner >= 0)
        seen += split.trainings[index, tested].sum() + tested[choosing].sum()
        seen += split.trainings[inner[choosing], choosing].sum()
        seen += split.trainings[np.unique(inner[choosing])][:, tested].sum()
    n_groups = int(sample.groups.max()) + 1
    evidence: SplitEvidence = {
        "scheme": split.scheme,
        "rows": len(sample.rows),
        "groups": n_groups,
        "largest_group": np.bincount(sample.groups).max(),
        "rows_by_class": sample.class_counts(),
        "units_by_class": sample.class_units(),
        "pairs_across_splits": crossing,
        "rows_seen_before_scoring": seen,
    }
    if crossing or seen:
        reason = f"{crossing} linked pairs cross a split, and {seen} scored rows were seen before."
        return Finding("invalid", reason, evidence, "This is a fault in the splitting: report it.")
    reason = f"{len(sample.rows)} rows in {n_groups} groups, kept whole under {split.scheme}."
    return accounted_for(Finding("pass", reason, evidence), dataset, labelled_rows, grouped)
