"""The examples in the docs are run."""

import re
from pathlib import Path

import pytest

from probegate.checks.registry import load_study

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "text",
    [text for page in PAGES for text in blocks(page, "toml") if "extensions" not in text],
    ids=lambda text: text.split()[0],
)
def test_study_files_load(text, tmp_path):
    (tmp_path / "x.study.toml").write_text(text, encoding="utf-8")
    assert load_study(tmp_path / "x.study.toml").study.claims


def test_the_python_api_and_checks_of_ones_own(pytester, run):
    exec("\n".join(blocks(ROOT / "docs" / "python.md", "python")), {})
    for code in blocks(ROOT / "docs" / "own-checks.md", "python"):
        (pytester.path / "demo" / code.split()[1]).write_text(code)
    result = run("demo", "-v")
    assert result.ret == 0
    result.stdout.fnmatch_lines(
        [
            "*test_enough_examples*PASSED*",
            "*test_the_classes_differ*PASSED*",
            "*test_precision*PASSED*",
        ]
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_check_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    sources = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("checks/**/*.py"))
    names = re.findall(r"^def test_(\w+)", sources, re.MULTILINE)
    assert len(names) > 15
    assert [name for name in names if f"`{name}`" not in text] == []
