"""Every output, from a study whose text is hostile to each of them."""

import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

import probegate
from probegate.probes.records import Chart, Series
from probegate.reports import figures
from tests.studies import QUICK, array_study, planted_arrays, planted_study

HOSTILE = (
    r'=1+1 <script>document.title="owned"</script><img src=x> **b** [a](http://x.example) `c` | '
    r"\input{/dev/null} 50% $x^2$ & #1 ~_ @user é α 你好"
)
CLAIMS = {
    "read_it": {"kind": "decodable", "statement": HOSTILE} | QUICK,
    "early": {"kind": "saturates", "by_layer": 0, "expect": "fail"} | QUICK,
    "words": {"kind": "beyond_surface"} | QUICK,
    "steers": {"kind": "steers", "target": "I"},
    "causal": {"kind": "causal", "prompts": 12},
    "inert": {"kind": "inert", "prompts": 12, "alphas": [0.5, 1], "expect": "fail"} | QUICK,
}
# One worker builds the report for all of these tests.
pytestmark = pytest.mark.xdist_group("reports")


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    study = planted_study(root, "lever", CLAIMS, prompts=120)
    prompts = root / "prompts.csv"
    header, *rows = prompts.read_text().splitlines()
    prompts.write_text("\n".join([header, *(f"<b>bold</b> {row}" for row in rows)]))
    probegate.run(study, report=root / "out", cache=root / "cache")
    return root / "out"


def test_every_figure_is_saved_as_png_and_pdf(folder):
    names = {path.name for path in (folder / "figures").iterdir()}
    drawn = ["read_it.layer_sweep", "read_it.random_features", "read_it.permutation"]
    drawn += ["steers.control_tokens", "causal.behaviour_flips", "inert.structural_rigidity"]
    assert {f"x.{name}.{suffix}" for name in drawn for suffix in ("png", "pdf")} <= names
    assert b"/Type3" not in (folder / "figures" / "x.read_it.layer_sweep.pdf").read_bytes()


def test_the_page_is_self_contained_and_leads_with_the_verdicts(folder):
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert re.findall(r'<[^>]*\b(?:src|href)="(?!data:|#)', page) == []
    summary = page[: page.index("<h2")]
    assert re.findall(r'class="badge">(.*?)<', summary)[:2] == ["PASS", "REFUTED, as expected"]
    assert "Red: 1 of 6" in summary
    assert HOSTILE in html.unescape(summary)
    assert "<b>" not in page
    assert "&lt;b&gt;bold" in page


@pytest.mark.parametrize("width", [360, 1200])
def test_the_page_in_a_browser(width, folder, tmp_path):
    """The page forbids scripts, so a parent page measures it in a frame of the wanted width."""
    (tmp_path / "frame.html").write_text(
        f"""<iframe style="width: {width}px" src="{(folder / "report.html").as_uri()}"
        onload="const page = this.contentDocument, root = page.documentElement;
        page.querySelectorAll('details').forEach(part => part.open = true);
        document.body.textContent = JSON.stringify({{
            overflow: root.scrollWidth - root.clientWidth, title: page.title,
            statement: page.querySelector('.statement').textContent,
            images: [...page.images].map(image => image.naturalWidth)}})"></iframe>"""
    )
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
    flags += ["--disable-quic", "--disable-component-update", "--disable-sync"]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [program("chromium"), *flags, "--dump-dom", (tmp_path / "frame.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom)[1]))
    assert seen["overflow"] == 0
    assert seen["title"].startswith("probegate")
    assert seen["statement"] == f"“{HOSTILE}”"
    assert len(seen["images"]) >= 6
    assert set(seen["images"]) == {1650}


def test_markdown_renders_users_text_as_text(folder):
    source = (folder / "report.md").read_text(encoding="utf-8")
    cells = re.findall(r"<td>(.*?)</td>", MarkdownIt("commonmark").enable("table").render(source))
    assert cells[:2] == ["x / read_it", "PASS"]
    assert "<" not in cells[2]
    assert html.unescape(cells[2]).replace("\u2060", "") == HOSTILE
    assert "| =" not in source


def compile_paper(folder, where, body):
    shutil.copy(folder / "claims.tex", where)
    preamble = r"\documentclass{article}\input{claims}\begin{document}"
    (where / "paper.tex").write_text(preamble + body + r"\end{document}")
    command = [program("pdflatex"), "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    result = subprocess.run(command, cwd=where, capture_output=True, timeout=120)
    return result.returncode, result.stdout.decode(errors="replace").replace("\n", "")


def test_a_paper_builds_with_the_reports_own_numbers(folder, tmp_path):
    body = (
        r"\typeout{GOT \claimvalue{x/read_it}{lower} \claimvalue{read_it}{layer_sweep.auroc.0} "
        r"\refutedvalue{early}{early_auroc}}\claimvalue{read_it}{statement}\par"
        r"\claimstable\par\reproducibilitytable"
    )
    status, log = compile_paper(folder, tmp_path, body)
    claim = json.loads((folder / "report.json").read_text())["claims"][0]
    assert status == 0, log
    assert f"GOT {claim['checks'][-1]['evidence']['interval'][0]:.3f} 0.500 0.500" in log
    assert "/dev/null" not in log


@pytest.mark.parametrize(
    ("claim", "figure"), [("words", "auroc"), ("early", "early_auroc"), ("absent", "auroc")]
)
def test_a_claim_that_is_not_supported_stops_the_build(claim, figure, folder, tmp_path):
    status, log = compile_paper(
        folder, tmp_path, rf"Text\newpage\claimvalue{{{claim}}}{{{figure}}}"
    )
    assert status != 0
    assert f"Claim {claim} gives no supported figure" in log
    assert not (tmp_path / "paper.pdf").exists()


def test_only_passing_probes_are_exported(folder):
    assert sorted(path.name for path in (folder / "probes").iterdir()) == [
        "x.read_it.json",
        "x.read_it.safetensors",
    ]


def test_a_red_run_removes_the_green_files_and_none_of_the_users(tmp_path):
    out, own = tmp_path / "out", tmp_path / "out" / "figures" / "mine.png"
    probegate.run(array_study(tmp_path, *planted_arrays()), report=out)
    own.write_text("mine")
    assert (out / "probes" / "x.d.json").exists()
    with pytest.raises(probegate.StudyError):
        probegate.run(array_study(tmp_path, *planted_arrays(), head="sed = 1"), report=out)
    assert [path for path in out.rglob("*") if path.is_file() and "lock" not in path.name] == [own]


@pytest.mark.parametrize("workers", ["0", "2"])
def test_junit_carries_the_evidence(workers, pytester, run):
    array_study(pytester.path, *planted_arrays())
    run("--junitxml=out.xml", "-n", workers)
    tree = ElementTree.parse(pytester.path / "out.xml")
    case = tree.find(".//testcase[@name='test_bootstrap[d]']")
    found = {item.get("name"): item.get("value") for item in case.iter("property")}
    assert found["verdict"] == "pass"
    assert json.loads(found["interval"])[0] > 0.7
    written = {path.name for path in (pytester.path / "probe-report").rglob("*")}
    assert {"report.html", "report.md", "claims.tex", "x.d.safetensors"} <= written


@pytest.mark.parametrize("x", [[5, 10, 200], np.geomspace(0.002, 1, 60)])
def test_a_log_axis_spans_its_points(x):
    axes = Figure().add_subplot()
    figures._draw(axes, Chart("", "", "", [Series("", x, x)], log_x=True))
    low, high = axes.get_xlim()
    assert min(x) / 2 < low < min(x) < max(x) < high < 2 * max(x)
