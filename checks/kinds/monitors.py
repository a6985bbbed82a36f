"""`monitors`: the probe catches enough positive rows, with few enough false alarms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import scipy
from pydantic import Field

from probegate.checks.common import probe_checks
from probegate.fixtures.scope import fixture
from probegate.probes.arrays import Bools
from probegate.probes.data.activations import View
from probegate.probes.data.dataset import Dataset
from probegate.probes.data.sample import Sample
from probegate.probes.data.targets import Targets
from probegate.probes.errors import TooLittleData
from probegate.probes.fitting.monitors import Alarms, raise_alarms, without_control
from probegate.probes.fitting.readers import Control, Reader, reader_of
from probegate.probes.fitting.sweep import ProbeSetup
from probegate.probes.records import Chart, Controlled, Level, Series
from probegate.probes.statistics.advice import more_data_advice
from probegate.probes.statistics.intervals import TAIL
from probegate.probes.statistics.rates import fewest_units, rate_interval
from probegate.probes.store.store import Store
from probegate.probes.study.claims import Check, ProbeClaim
from probegate.probes.study.schema import Study
from probegate.probes.study.sentences import reading
from probegate.probes.verdicts import Finding

_TAIL = 0.05  # one-sided: both rates must hold, so no allowance is due for their number


class Monitors(ProbeClaim):
    kind: Literal["monitors"]
    min_recall: float = Field(gt=0, lt=1)
    max_false_positives: float = Field(default=0.01, gt=0, lt=0.5)
    control: str | None = None  # default: the negative rows
    split: Literal["cross_validation"] = "cross_validation"  # so that every control row counts
    validated: ClassVar[tuple[str, ...]] = ("control_rows",)

    def checks(self, study: Study) -> list[Check]:
        return [*probe_checks(study), test_alarm_rates]

    def sentence(self, study: Study, probe: str) -> str:
        where = f"the negative rows of {self.control!r}" if self.control else "negative rows"
        return (
            f"{reading(study, self, probe)}, and at a threshold set on other rows flags over "
            f"{100 * self.min_recall:g}% of positive rows and under "
            f"{100 * self.max_false_positives:g}% of {where}, counting one row of each group"
        )


@fixture
def control_rows(claim: Monitors, dataset: Dataset, column_targets: Targets | None) -> Bools:
    """Which rows of the data lie in the control source; all, if the claim names none."""
    if column_targets is not None:
        column_targets.require_sign("a monitor")
    return dataset.rows_of(None if claim.control is None else [claim.control])


@dataclass(frozen=True)
class Monitor:
    sites: Reader
    alarms: Callable[[slice], Alarms]  # with the site chosen among those


@fixture
def monitor(
    claim: Monitors, control_rows: Bools, setup: ProbeSetup, views: list[View], store: Store
) -> Monitor:
    """The probe that never trains on a named control, and which groups it flags."""
    is_control = control_rows[setup.sample.rows] & (setup.sample.targets[0] == 0)
    if claim.control is not None:
        try:
            setup = without_control(setup, is_control)
        except TooLittleData:
            raise TooLittleData(
                f"No probe trains on the control, {claim.control!r}, and too few other rows are "
                "negative. Add negative rows in another source, or leave control out."
            ) from None
    sweep = store.measure_each("probes", setup.sweep, views)
    limits = is_control, claim.min_recall, claim.max_false_positives
    sites = reader_of("the monitor", setup, views, sweep, store)
    return Monitor(sites, lambda among: raise_alarms(setup, sweep[among], *limits))


class AlarmEvidence(Controlled):
    recall: float
    recall_interval: list[float]
    false_positive_rate: float
    false_positive_rate_interval: list[float]
    threshold: float
    thresholds_by_fold: list[float]
    positive_groups: int
    control_groups: int


def test_alarm_rates(claim: Monitors, sample: Sample, monitor: Monitor) -> Finding:
    """Each fold's probe and threshold come from the other folds, and no probe trains on a named
    control. One row counts for each group. By exact one-sided 95% bounds, recall is above
    min_recall and false alarms are below max_false_positives. The check fails if no layer and
    threshold could meet both, and the probe is not merely too weak for the data."""
    alarms = monitor.alarms(slice(None))
    most, n_controls = claim.max_false_positives, alarms.control_units
    recall = rate_interval(alarms.caught, _TAIL, alarms.positive_units)
    false = rate_interval(alarms.false_alarms, _TAIL, n_controls)
    evidence = AlarmEvidence(
        recall=recall.estimate,
        recall_interval=recall.bounds,
        false_positive_rate=false.estimate,
        false_positive_rate_interval=false.bounds,
        threshold=float(np.median(alarms.thresholds)),
        thresholds_by_fold=alarms.thresholds,
        positive_groups=alarms.positive_units,
        control_groups=n_controls,
    )
    reason = (
        f"Recall is {recall} in {alarms.positive_units:,} groups, where over {claim.min_recall:g} "
        f"is claimed, and false alarms are {false} in {n_controls:,}, where under {most:g} is."
    )
    chart = _figure(claim, alarms)
    if recall.lower > claim.min_recall and false.upper < most:
        return Finding("pass", reason, evidence, chart=chart)
    fewest = fewest_units(most, _TAIL)
    by_site = {site: monitor.alarms(slice(i, i + 1)) for i, site in enumerate(monitor.sites.views)}
    reached = recall.upper * (false.lower <= most)  # by the thresholds in use
    best = max(reached, *(_best_recall(each, most) for each in by_site.values()))
    if best < claim.min_recall:
        reason += (
            f" No threshold with so few false alarms has a recall above {best:.3f}, at any layer."
        )
        if control := _control(claim, by_site):
            evidence["positive_control"], reason = control.evidence(), f"{reason} {control}"
        if control is None or control.found:
            return Finding("fail", reason, evidence, "Lower min_recall, or drop the claim.", chart)
        advice = "A probe fitted on more examples might do it. Add some, or lower min_recall."
    elif n_controls < fewest:
        advice = (
            f"It takes {fewest:,} control groups to show {most:g}, even if none raises an alarm."
        )
    elif recall.upper < claim.min_recall or false.lower > most:
        advice = "The layer and threshold that other rows chose fall short. Try naming one layer."
    elif false.upper >= most:
        advice = more_data_advice(false, most, n_controls, "control groups", is_ceiling=True)
    else:
        advice = more_data_advice(
            recall, claim.min_recall, alarms.positive_units, "positive groups"
        )
    return Finding("inconclusive", reason, evidence, advice + sample.hint, chart)


def _control(claim: Monitors, by_site: dict[Reader, Alarms]) -> Control | None:
    """Of the site that could most easily hide a good monitor. One whose AUROC is already high
    enough needs none: it falls short in the tails, and not for want of strength."""
    # The AUROC that gives the claimed rates, if both classes' scores are normal.
    needed = float(
        scipy.special.ndtr(
            (scipy.special.ndtri(claim.min_recall) - scipy.special.ndtri(claim.max_false_positives))
            / np.sqrt(2)
        )
    )
    ceilings = {
        site: float(site.recovery().ceiling(np.array(alarms.auroc.upper)))
        for site, alarms in by_site.items()
        if site.recovery and alarms.auroc.lower <= needed
    }
    worst = max(ceilings, key=ceilings.__getitem__, default=None)
    return None if worst is None else Control(worst, needed, ceilings[worst] < needed)


def _best_recall(alarms: Alarms, most: float) -> float:
    """An upper bound, at the lowest threshold that the control rows do not rule out."""
    for threshold in np.sort(alarms.controls)[::-1]:
        if rate_interval(alarms.controls >= threshold, TAIL, alarms.control_units).lower > most:
            return rate_interval(alarms.positives > threshold, TAIL, alarms.positive_units).upper
    return 1.0


def _figure(claim: Monitors, alarms: Alarms) -> Chart:
    rates = np.geomspace(min(1 / len(alarms.controls), claim.max_false_positives) / 2, 1, 60)
    recalls = (alarms.positives > np.quantile(alarms.controls, 1 - rates)[:, None]).mean(axis=1)
    used = [max(alarms.false_alarms.mean(), rates[0])], [alarms.caught.mean()]
    return Chart(
        "Recall against false alarms, as the threshold moves.",
        "share of control groups that raise an alarm",
        "recall",
        [
            Series("any threshold", rates, recalls, "-"),
            Series("the one used", *used, "D", "second"),
        ],
        [Level("claimed", claim.min_recall), Level("", claim.max_false_positives, axis="x")],
        limits=(None, (0, 1.02)),
        log_x=True,
    )
