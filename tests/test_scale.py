"""Running out of memory, models that do not fit, and several processes."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import benchmarks.conftest
import probegate
from probegate.cli import main
from probegate.probes.hardware import device_of_worker
from probegate.probes.models import loading
from probegate.probes.models.forward import Batch
from probegate.sharding import prepare_share
from tests import tiny_models as tiny
from tests.studies import QUICK, fixtures_of, model_study, planted_study

CLAIMS = {
    "d": {"kind": "decodable"} | QUICK,
    "s": {"kind": "steers", "target": "I", "prompts": 8, "alphas": 0.2},
    "c": {"kind": "causal", "prompts": 8, "alphas": 0.4},
}
# The processes meet before they fill each table, so that neither does all of a tiny model's work.
SLOW_WORKER = """
import itertools, os, pathlib, sys, time
from probegate import cli
from probegate.probes.store import row_table

share_out, start, calls = row_table.RowTable.share_out, row_table.Progress, itertools.count()

def together(*arguments):
    pathlib.Path(f"{(call := next(calls))}.{os.environ['RANK']}.met").touch()
    while len(list(pathlib.Path().glob(f"{call}.*.met"))) < 2:
        time.sleep(0.005)
    share_out(*arguments)

row_table.RowTable.share_out = together
row_table.Progress = lambda **keys: time.sleep(0.1) or start(**keys)
sys.exit(cli.main())
"""


def reasons(study, **options):
    claims = probegate.run(study, cache=study.parent / "cache", **options).claims
    assert [claim.verdict for claim in claims] == ["pass"] * len(claims)
    return [claim.reason for claim in claims]


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_running_out_of_memory_changes_no_result(error, tmp_path, monkeypatch):
    expected, feed, refused = (
        reasons(planted_study(tmp_path / "a", "lever", CLAIMS)),
        Batch.feed,
        [],
    )

    def cramped(self, tokens, logits=0):
        result = feed(self, tokens, logits)  # so the hooks and the cache have already been at work
        if len(tokens) > 6:
            refused.append(len(tokens))
            raise error
        return result

    monkeypatch.setattr(Batch, "feed", cramped)
    assert reasons(planted_study(tmp_path / "b", "lever", CLAIMS)) == expected
    assert len(refused) > 5


def test_no_memory_for_one_prompt_says_so(monkeypatch):
    def full(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Batch, "feed", full)
    with pytest.raises(probegate.StudyError, match="not enough memory for a single prompt"):
        probegate.extract(tiny.tiny_model(), tiny.tiny_tokenizer(), tiny.PROMPTS)


def test_a_model_that_is_offloaded_gives_the_same_results(tmp_path, device):
    limits = {"cpu": "500KB"} if device == "cpu" else {"0": "500KB", "cpu": "1GB"}
    study = planted_study(tmp_path / "b", "lever", CLAIMS, max_memory=limits)
    model = fixtures_of(study, device=device)["model"]
    assert len(set(model.hf_device_map.values())) > 1
    whole = planted_study(tmp_path / "a", "lever", CLAIMS)
    assert reasons(study, device=device) == reasons(whole, device=device)


def test_two_processes_share_labels_and_steering_as_one_would_do_them(tmp_path, monkeypatch):
    study = planted_study(tmp_path, "lever", CLAIMS)
    (tmp_path / "slow.py").write_text(SLOW_WORKER)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launch, "slow.py", "prepare", study, "--probe-cache", "cache"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True).replace(",", "")
    shares = np.array(re.findall(r"of 2 ran (\d+) prompts and (\d+) steering", output), int)
    alone = re.findall(
        r"(\d+) prompts and (\d+)", prepare_share(study, None, None, None).replace(",", "")
    )
    assert shares.sum(axis=0).tolist() == list(map(int, alone[0]))
    assert (shares > 0.3 * shares.sum(axis=0)).all()
    expected = [claim.reason for claim in probegate.run(study).claims]
    monkeypatch.setattr(loading, "load_model", lambda *args: pytest.fail("loaded the model"))
    assert [c.reason for c in probegate.run(study, cache=tmp_path / "cache").claims] == expected


def test_a_process_stands_in_for_one_that_is_absent(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    study = planted_study(tmp_path, "lever", {"d": {"kind": "decodable"} | QUICK}, prompts=60)
    assert prepare_share(study, None, None, None).startswith("Process 2 of 3 ran 60 prompts")


def test_prepare_names_a_crash_and_exits_red(tmp_path, monkeypatch, capsys):
    study = planted_study(tmp_path, "lever", {"d": {"kind": "decodable"} | QUICK}, prompts=60)
    monkeypatch.setattr("probegate.probes.fitting.logistic.torch", None)
    assert main(["prepare", str(study)]) == 1
    assert "is invalid. Crashed with AttributeError" in capsys.readouterr().err


def test_xdist_workers_compute_each_costly_thing_once(pytester, run, tiny_llama):
    model_study(pytester.path, tiny_llama)
    pytester.makeconftest(
        """
        from probegate.probes.store import entries

        write = entries.write

        def noted(file, content):
            with open("written.txt", "a") as log:
                print(file, file=log)
            write(file, content)

        def pytest_configure(config):
            if hasattr(config, "workerinput"):
                entries.write = noted
        """
    )
    assert run("-n", "2").ret == 0
    written = (pytester.path / "written.txt").read_text().splitlines()
    written = [line for line in written if "tokenizers" not in line]  # each worker loads its own
    assert sum("measurements" in line for line in written) >= 5
    assert len(written) == len(set(written))


@pytest.mark.parametrize(
    ("cards", "requested", "expected"),
    [
        (2, None, "cuda:1"),
        (2, "cuda", "cuda:1"),
        (2, "cuda:0", "cuda:0"),
        (2, "cpu", "cpu"),
        (0, None, None),
    ],
)
def test_workers_spread_over_the_cards(cards, requested, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    assert device_of_worker(requested, worker=3) == expected


def test_benchmarks_run_outside_xdist_and_report_nothing_under_it(pytester, run):
    """pytest-benchmark turns itself off under xdist, as --benchmark-disable does here."""
    assert "pytest benchmarks -n0" in (Path(__file__).parent.parent / "Makefile").read_text()
    pytester.makepyfile("def test_it(versus):\n    versus(list, list, target=1)")
    run("--benchmark-disable", plugins=[benchmarks.conftest]).assert_outcomes(skipped=1)
