"""The wheel, installed away from the checkout, runs a study in an empty folder."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.studies import model_study

ROOT = Path(__file__).parent.parent
SOURCES = ["probegate", "checks", "fixtures", "probes", "reports"]


def links(folder, names):
    """The wheel must not depend on those that editors follow."""
    return [name for name in names if Path(folder, name).is_symlink()]


@pytest.mark.download
def test_the_wheel_runs_a_study(tmp_path, tiny_llama):
    source = tmp_path / "source"
    for name in SOURCES:
        shutil.copytree(ROOT / name, source / name, ignore=links)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, source], check=True)
    shutil.rmtree(source)

    environment = tmp_path / "environment"
    venv.create(environment)
    python = environment / "bin" / "python"
    subprocess.run(
        [*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")], check=True
    )
    # Dependencies are borrowed as a plain path, which does not activate the editable install.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert [path.name for path in packages.glob("*/") if "dist-info" not in path.name] == [
        "probegate"
    ]

    folder = model_study(tmp_path / "empty", tiny_llama).parent
    subprocess.run([python, "-m", "pytest", "--probe-cache=cache"], cwd=folder, check=True)
    assert (folder / "probe-report" / "report.json").exists()
    subprocess.run([environment / "bin" / "probegate", "--version"], check=True)
