import gc
import os
import sys

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # before torch or numpy loads: one core for each worker
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"


def pytest_pycollect_makemodule():
    """Only now, since a run of the default study loads this file too and needs no hypothesis."""
    from hypothesis import Phase, settings

    # No shrinking: where each example is a whole study, it would take minutes.
    keys = {"max_examples": 25, "deadline": None, "database": None, "phases": [Phase.generate]}
    settings.register_profile("seeded", derandomize=True, **keys)
    settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def imports_are_no_garbage():
    """Each inner run of pytest would walk the million objects of torch and transformers again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """No test reads or fills the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("probegate.probes.store.entries.user_cache_path", lambda name: folder)
    return folder


@pytest.fixture(autouse=True)
def no_checks_of_earlier_tests(monkeypatch):
    monkeypatch.setattr("probegate.checks.own_checks.registered", [])


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(
        "probegate.reports.pictures.draw_all", lambda _, charts, how: ([{}] * len(charts), {})
    )


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.tiny_models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")
    return request.param


@pytest.fixture
def run(pytester, private_cache, monkeypatch):
    def unload_own_files(snapshot):
        """pytester would unload all that the inner run imported, which torch does not survive."""
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(pytester.path)):
                del sys.modules[name]

    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", unload_own_files)
    return lambda *args, **options: pytester.runpytest(
        f"--probe-cache={private_cache}", *args, **options
    )


def pytest_terminal_summary(terminalreporter):
    reports = [*terminalreporter.getreports("passed"), *terminalreporter.getreports("failed")]
    rows = [value for r in reports for name, value in r.user_properties if name == "table_row"]
    if rows:
        terminalreporter.section("calibration")
        header = "claim | truth | scenario | N | runs | pass | fail | write-up's rule passes"
        for row in [header, *sorted(rows)]:
            terminalreporter.write_line(f"| {row} |")
