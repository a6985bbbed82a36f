"""The labelled rows that probes are fitted on, with their independent units."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from probegate.probes.arrays import Bools, Floats, Ints, random_stream
from probegate.probes.data import splits
from probegate.probes.data.targets import Targets
from probegate.probes.errors import TooLittleData

_HOLDOUT_MIN_ROWS = 1500
_HOLDOUT_MIN_UNITS = 200  # leaves 30 of the rarer class in the test rows
_CONTINUOUS_STRATA = 4


@dataclass(frozen=True)
class Sample:
    """Rows stand in an order set by their content, so no verdict depends on the file's order."""

    rows: Ints  # indices into the data
    targets: Floats  # [outputs, rows]
    groups: Ints  # numbered in order of first appearance
    classes: tuple[str, ...]
    regions: Ints | None = None  # of alike groups, which are held out and resampled together
    joined: str = ""  # why there are fewer groups than rows, for messages
    hint: str = ""  # how the user might get more groups from the same rows

    @property
    def is_continuous(self) -> bool:
        return not self.classes

    @property
    def wholes(self) -> Ints:
        """What no split parts."""
        return self.groups if self.regions is None else self.regions

    @property
    def metric(self) -> str:
        return "concordance" if self.is_continuous else "AUROC"

    @cached_property
    def class_of_row(self) -> Ints:
        if self.is_continuous:
            cuts = np.quantile(self.targets[0], np.linspace(0, 1, _CONTINUOUS_STRATA + 1)[1:-1])
            return np.asarray(np.searchsorted(cuts, self.targets[0]))
        return np.asarray(Targets(self.targets, self.classes).by_row(), np.int64)

    def class_counts(self) -> dict[str, int]:
        return {name: int((self.class_of_row == i).sum()) for i, name in enumerate(self.classes)}

    def class_units(self) -> dict[str, int]:
        """How many groups hold each class."""
        return {
            name: len(np.unique(self.groups[self.class_of_row == i]))
            for i, name in enumerate(self.classes)
        }

    @cached_property
    def rarer_units(self) -> int:
        return min(self.class_units().values(), default=(int(self.groups.max()) + 1) // 2)

    def deal(self, shares: list[float], seed: int) -> Ints:
        strata = by_first_appearance(self.class_of_row)
        return splits.assign_folds(strata, self.wholes, shares, random_stream(seed, "folds"))

    def training_rows(self, share: float, seed: int) -> Bools:
        return np.asarray(self.deal([share, 1 - share], seed) == 0)

    def one_of_each_group(self, among: Bools, rng: np.random.Generator) -> Ints:
        """Independent rows, in a random order."""
        rows = rng.permutation(np.flatnonzero(among))
        return np.asarray(rows[np.sort(np.unique(self.groups[rows], return_index=True)[1])])

    def subset(self, rows: Ints) -> "Sample":
        groups = by_first_appearance(self.groups[rows])
        targets = np.ascontiguousarray(self.targets[:, rows])
        return replace(self, rows=self.rows[rows], targets=targets, groups=groups, regions=None)

    def require_units(self, least: int = splits.MIN_FOLDS) -> None:
        if self.rarer_units < least:
            raise TooLittleData(
                f"The rarer class has {self.rarer_units} independent units (by class: "
                f"{self.class_units()}), and nothing can be measured on fewer than "
                f"{least}. Add examples that are not copies of each other; 30 or more "
                f"of each class are useful.{self.joined}"
            )

    def split(self, scheme: str, seed: int) -> splits.Split:
        self.require_units()
        is_large = len(self.rows) >= _HOLDOUT_MIN_ROWS and self.rarer_units >= _HOLDOUT_MIN_UNITS
        if scheme == "holdout" or (scheme == "auto" and is_large and self.regions is None):
            return splits.holdout(self.deal([0.7, 0.15, 0.15], seed))
        n_folds = min(splits.MAX_FOLDS, self.rarer_units)
        return splits.nested_cross_validation(self.deal([1 / n_folds] * n_folds, seed))


def by_first_appearance(values: Ints) -> Ints:
    """Renumbers values so that nothing depends on what they were called."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]
