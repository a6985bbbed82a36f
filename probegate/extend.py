"""What a file of your own needs in order to add a kind of claim or a probe."""

from probegate.checks.common import probe_checks
from probegate.fixtures.scope import fixture
from probegate.probes.fitting.linear import LinearFit
from probegate.probes.fitting.probes import LinearProbe, Probe
from probegate.probes.records import Chart, Level, Series
from probegate.probes.study.claims import ProbeClaim

__all__ = ["Chart", "Level", "LinearFit", "LinearProbe", "Probe", "ProbeClaim", "Series"]
__all__ += ["fixture", "probe_checks"]
