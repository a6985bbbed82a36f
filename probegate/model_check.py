"""`probegate check-model`: does this model give the same results by the fast paths as plainly?"""

from contextlib import closing
from pathlib import Path

from probegate.checks.registry import load_study
from probegate.gate import STUDY_SUFFIX
from probegate.probes.errors import StudyError
from probegate.probes.hardware import choose_device, exact_arithmetic
from probegate.probes.models.conformance import compare_with_plain_passes
from probegate.probes.models.language_model import LanguageModel
from probegate.probes.store.store import Store
from probegate.probes.study.schema import ModelSection
from probegate.reports.wording import printable


@exact_arithmetic()
def check_model(name: str, dtype: str | None, device: str | None, cache: Path | None) -> bool:
    """`name` is a hub name, a folder, or a study whose [model] table is to be used."""
    section, folder = _section(name)
    section = section.model_copy(update={"dtype": dtype or section.dtype})
    with closing(Store(cache)) as store:
        loaded = LanguageModel(section, folder, choose_device(device), store)
        model = loaded.anatomy.model
        print(printable(f"{section.name}: {type(model).__name__}, {loaded.dtype}, {loaded.device}"))
        print(dropped := loaded.dropped_shortcuts(), end="\n" * bool(dropped))
        print(f"{'against plain passes':40}{'error':>9}{'allowed':>9}")
        agrees = True
        try:
            for found in compare_with_plain_passes(loaded.anatomy, loaded.renderer):
                verdict = "ok" if found.agrees else "DIFFERS"
                print(f"{found.name:40}{found.error:9.1e}{found.allowed:9.1e}  {verdict}")
                agrees &= found.agrees
        except Exception as error:  # an unknown architecture may raise anything
            print(printable(f"Stopped by {error!r}"))
            agrees = False
    advice = "" if loaded.dtype == "float32" else " Try --dtype float32."
    print("This model is supported." if agrees else f"Do not trust results on this model.{advice}")
    return agrees


def _section(name: str) -> tuple[ModelSection, Path]:
    if not name.endswith(STUDY_SUFFIX):
        return ModelSection(name=name), Path.cwd()
    file = load_study(name)
    if file.study.model is None:
        raise StudyError(f"{name} has no [model] table")
    return file.study.model, file.folder
