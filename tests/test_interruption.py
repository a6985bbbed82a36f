"""A run that is killed, meets a full disk or has company loses nothing and changes no verdict."""

import errno
import json
import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

import probegate
from benchmarks.inputs import SMALL_MODEL, bundled_prompts
from probegate.cli import main
from probegate.probes.models import batching
from probegate.probes.store import entries
from probegate.probes.store.store import RowTable
from tests import children
from tests.studies import QUICK, planted_study, write_csv, write_study

CLAIMS = {
    "d": {"kind": "decodable", "position": -2} | QUICK,
    "s": {"kind": "steers", "target": "I", "prompts": 8, "alphas": 0.2},
    "c": {"kind": "causal", "prompts": 8, "alphas": 0.4},
}


def figures(value, path=""):
    """Every verdict, count and number in the claims of a report, by where it stands."""
    if isinstance(value, dict | list):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for name, part in parts for k, v in figures(part, f"{path}/{name}").items()}
    return {} if path.endswith(("reason", "advice")) else {path: value}


def assert_same_results(claims, expected):
    assert figures(claims) == {
        where: pytest.approx(value, rel=1e-3, abs=1e-3) if isinstance(value, float) else value
        for where, value in figures(expected).items()
    }


def run_until_killed(study, cache, writes):
    """Notes each batch that is computed, and dies half-way through a write after so many."""
    batching._token_limits = lambda *args: (400, 1000)  # so that each stage has several batches
    write, add, count = Path.write_bytes, RowTable.add, iter(range(sys.maxsize))

    def noting(table, keys, arrays):
        with (cache.parent / f"{cache.name}.log").open("a") as log:
            print(table._folder.parent.name, len(keys), file=log)
        add(table, keys, arrays)

    def dying(path, content):
        if "file-hashes" not in path.parts and next(count) == writes:
            write(path, content[: len(content) // 2])
            os.kill(os.getpid(), signal.SIGKILL)
        write(path, content)

    RowTable.add, Path.write_bytes = noting, dying
    claims = probegate.run(study, cache=cache).to_dict()["claims"]
    (cache.parent / f"{cache.name}.json").write_text(json.dumps(claims))


def batches_computed(log):
    return Counter(line.split()[0] for line in log.read_text().splitlines())


def test_kills_in_every_stage_cost_one_batch_each_and_change_nothing(tmp_path):
    study = planted_study(tmp_path, "lever", CLAIMS)
    whole = children.start(run_until_killed, study, tmp_path / "whole", None)
    assert children.exit_status(whole) == 0
    kills = 0
    while status := children.exit_status(
        children.start(run_until_killed, study, tmp_path / "killed", 3 + kills)
    ):
        assert status == -signal.SIGKILL
        kills += 1

    expected, found = (
        json.loads((tmp_path / f"{n}.json").read_text()) for n in ("whole", "killed")
    )
    assert [claim["verdict"] for claim in expected] == ["pass"] * 3
    assert_same_results(found, expected)
    torn = {file.relative_to(tmp_path).parts[1] for file in tmp_path.rglob("*-partial")}
    assert torn >= {"activations", "completions", "measurements", "steering"}
    once, resumed = (batches_computed(tmp_path / f"{name}.log") for name in ("whole", "killed"))
    # A batch of completions is stored with its activations, and so is noted twice.
    assert resumed.total() <= once.total() + kills + resumed["completions"] - once["completions"]


def test_a_full_disk_is_named_and_what_was_finished_is_kept(tmp_path, monkeypatch, private_cache):
    study, write = planted_study(tmp_path, "lever", CLAIMS), Path.write_bytes
    expected = probegate.run(study, cache=tmp_path / "roomy").to_dict()["claims"]

    def cramped(path, content):
        if "steering" not in path.parts:
            return write(path, content)
        write(path, content[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", cramped)
        with pytest.raises(probegate.StudyError, match="No space left on device"):
            probegate.run(study)
    assert list(private_cache.rglob("*-partial")) == []

    def only_new_work(file, content, write=entries.write):
        assert not {"activations", "completions"} & set(file.parts)
        write(file, content)

    monkeypatch.setattr(entries, "write", only_new_work)
    assert_same_results(probegate.run(study).to_dict()["claims"], expected)


def run_pytest(study, folder):
    options = [f"--probe-cache={folder}/cache", f"--probe-report={folder}/report"]
    sys.exit(pytest.main([str(study), "-q", "-p", "no:cacheprovider", *options]))


def reported_claims(folder):
    return json.loads((folder / "report" / "report.json").read_text())["claims"]


def test_two_runs_at_once_share_their_cache_and_report_folder(tmp_path):
    study = planted_study(tmp_path, "lever", CLAIMS)
    runs = [children.start(run_pytest, study, tmp_path) for _ in range(2)]
    assert list(map(children.exit_status, runs)) == [0, 0]
    assert main(["verify", str(tmp_path / "report")]) == 0
    alone = probegate.run(study, cache=tmp_path / "alone").to_dict()["claims"]
    assert_same_results(reported_claims(tmp_path), alone)
    sizes = [
        sum(file.stat().st_size for file in (tmp_path / cache / "activations").rglob("*.npz"))
        for cache in ("cache", "alone")
    ]
    assert sizes[0] == sizes[1]


@pytest.mark.kills
@pytest.mark.download
def test_twenty_kills_at_random_moments_of_a_study_on_a_real_model(tmp_path):
    write_csv(tmp_path / "data.csv", text=bundled_prompts(80))
    tables = [
        ("[model]", {"name": SMALL_MODEL}),
        ("[[data]]", {"path": "data.csv"}),
        ("[labels]", {"behaviour": r"^\s*I\b", "max_new_tokens": 8}),  # this model never refuses
    ]
    steering = {"layer": 20, "prompts": 6, "alphas": 0.4}
    claims = {
        "d": {"kind": "decodable", "layers": [5, 10, 15, 20, 25, 30]},
        "s": {"kind": "steers", "target": "I"} | steering,
        "c": {"kind": "causal"} | steering,
    }
    study = write_study(tmp_path, tables, claims)
    for name in ("warm-up", "whole"):
        start = time.monotonic()
        status = children.exit_status(children.start(run_pytest, study, tmp_path / name))
    seconds, expected = time.monotonic() - start, reported_claims(tmp_path / "whole")
    assert "invalid" not in [check["verdict"] for claim in expected for check in claim["checks"]]

    moments, lines = random.Random(0), []
    while len(lines) < 20:
        folder, moment = tmp_path / str(moments.random()), moments.uniform(0, seconds)
        process = children.start(run_pytest, study, folder)
        process.join(moment)
        process.kill()
        if children.exit_status(process) != -signal.SIGKILL:
            continue  # it had finished
        stored = sorted({file.relative_to(folder).parts[1] for file in folder.rglob("*.npz")})
        assert children.exit_status(children.start(run_pytest, study, folder)) == status
        assert_same_results(reported_claims(folder), expected)
        is_exact = reported_claims(folder) == expected
        lines.append(f"killed at {moment:4.1f} of {seconds:.1f} s; exact: {is_exact}; had {stored}")
    print([claim["verdict"] for claim in expected], *sorted(lines), sep="\n")
