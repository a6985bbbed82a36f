"""probegate gates interpretability claims on layer probes and sanity checks.

Names are imported on first use: pytest loads this package in every project that has it
installed, and must not pay for torch there.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from probegate.probes.startup import importing_for_good

if TYPE_CHECKING:
    from probegate.checks.registry import check
    from probegate.detector import load_probe
    from probegate.probes.errors import StudyError
    from probegate.probes.fitting.logistic import fit_logistic
    from probegate.probes.labels.refusal import label_refusals
    from probegate.probes.models.extraction import extract
    from probegate.probes.verdicts import Finding, Report, Verdict
    from probegate.runner import run

__all__ = [
    "Finding",
    "Report",
    "StudyError",
    "Verdict",
    "check",
    "extract",
    "fit_logistic",
    "label_refusals",
    "load_probe",
    "run",
]

_MODULES = {
    "Finding": "probes.verdicts",
    "Report": "probes.verdicts",
    "StudyError": "probes.errors",
    "Verdict": "probes.verdicts",
    "check": "checks.registry",
    "extract": "probes.models.extraction",
    "fit_logistic": "probes.fitting.logistic",
    "label_refusals": "probes.labels.refusal",
    "load_probe": "detector",
    "run": "runner",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'probegate' has no attribute {name!r}")
    with importing_for_good("torch"):
        return getattr(import_module(f"probegate.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
