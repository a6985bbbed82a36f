import hashlib
import os
import re
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import probegate
from probegate.cli import main
from probegate.probes.models import language_model, loading
from probegate.probes.store import entries, store
from tests.studies import (
    QUICK,
    array_study,
    check_of,
    first_claim,
    fixtures_of,
    layer_of,
    model_study,
    planted_arrays,
    planted_study,
)
from tests.tiny_models import save_tiny_model, tiny_model

LABELS = {"behaviour": "mine:label", "max_new_tokens": 4}
LABELLER = "def label(text):\n    return {}\n"


def curve(claim):
    return check_of(claim, "layer_sweep")["evidence"]["auroc"]


@pytest.fixture
def captured(monkeypatch):
    """How many prompts each capture was asked for."""
    counts, capture = [], language_model.capture
    monkeypatch.setattr(
        language_model,
        "capture",
        lambda a, rows, r: counts.append(len(rows)) or capture(a, rows, r),
    )
    return counts


def test_labelling_captures_on_the_way_and_a_second_run_loads_no_model(
    tiny_llama, tmp_path, monkeypatch, captured
):
    (tmp_path / "mine.py").write_text(LABELLER.format("sum(map(ord, text)) % 2"))
    study = model_study(tmp_path, tiny_llama, labels=LABELS)
    cold = first_claim(study)
    assert cold["verdict"] != "invalid"
    assert captured == []
    monkeypatch.setattr(loading, "load_model", lambda *args: pytest.fail("loaded the model"))
    assert first_claim(study) == cold


def test_a_released_model_is_freed_at_once_though_it_was_steered(tmp_path):
    claim = {"kind": "steers", "target": "I", "prompts": 8, "alphas": 0.2}
    fixtures = fixtures_of(planted_study(tmp_path, "lever", {"s": claim}, prompts=60))
    model = fixtures["trials"].rig.runner.model
    anatomy = weakref.ref(model.anatomy)
    assert anatomy().stems
    model.release()
    assert anatomy() is None


def test_an_edited_label_function_takes_effect_and_ambiguous_rows_are_counted(tiny_llama, tmp_path):
    study = model_study(tmp_path, tiny_llama, labels=LABELS)
    counts = []
    for rule in ("sum(map(ord, text)) % 2", "[True, False, None][sum(map(ord, text)) % 3]"):
        (tmp_path / "mine.py").write_text(LABELLER.format(rule))
        report = probegate.run(study).to_dict()
        counts.append(report["provenance"][0]["labels"]["counts"]["ambiguous"])
    assert counts[0] == 0 < counts[1]
    assert check_of(report["claims"][0], "split_leakage")["evidence"]["rows"] == 64 - counts[1]


def test_only_new_prompts_are_captured(tiny_llama, tmp_path, captured):
    probegate.run(model_study(tmp_path, tiny_llama, n=30))
    probegate.run(model_study(tmp_path, tiny_llama, n=36))
    assert captured == [30, 6]


def test_changed_weights_dtype_or_template_never_meet_old_results(tmp_path, captured):
    save_tiny_model(tmp_path / "model")
    for keys in ({}, {"dtype": "bfloat16"}, {"system_prompt": "Be rude."}, {}):
        probegate.run(model_study(tmp_path, "model", n=20, **keys))
    assert captured == [20, 20, 20]
    save_tiny_model(tmp_path / "model", seed=1)
    probegate.run(model_study(tmp_path, "model", n=20))
    assert captured == [20, 20, 20, 20]


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:200] + b"????" + b[204:]]
)
def test_damaged_entries_are_computed_again(damage, tiny_llama, tmp_path, private_cache, captured):
    study = model_study(tmp_path, tiny_llama, n=30)
    before = first_claim(study)
    for file in private_cache.rglob("*.npz"):
        file.write_bytes(damage(file.read_bytes()))
    assert curve(first_claim(study)) == curve(before)
    assert captured == [30, 30]


def test_damage_to_any_byte_of_an_entry_is_noticed(tmp_path):
    content, file = entries.packed({"values": np.arange(3)}), tmp_path / "entry"
    flipped = [
        content[:i] + bytes([content[i] ^ 8]) + content[i + 1 :] for i in range(len(content))
    ]
    for damaged in [*flipped, b"", bytes(4), bytes(len(content))]:
        file.write_bytes(damaged)
        assert not entries.is_intact(file)
    file.write_bytes(content)
    assert entries.is_intact(file)


def test_weights_that_change_under_their_old_size_and_date_are_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_CLOCK_STEP", 0)
    file = tmp_path / "weights"
    file.write_bytes(b"old")
    before, status = store.Store().file_hash(file), file.stat()
    while file.stat().st_ctime_ns == status.st_ctime_ns:
        file.write_bytes(b"new")
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert store.Store().file_hash(file) == hashlib.sha256(b"new").hexdigest() != before


def test_files_that_were_not_just_written_are_hashed_once(tmp_path, monkeypatch, private_cache):
    monkeypatch.setattr(store, "_CLOCK_STEP", 0)
    assert probegate.run(array_study(tmp_path, *planted_arrays())).green
    assert len(list(private_cache.glob("file-hashes/*.npz"))) == 1


def test_a_new_layer_or_alpha_computes_only_that(tmp_path, monkeypatch):
    def claims(layers, alphas):
        return {
            "d": {"kind": "decodable", "layers": layers} | QUICK,
            "s": {"kind": "steers", "target": "I", "prompts": 8, "alphas": alphas},
        }

    probegate.run(planted_study(tmp_path, "lever", claims([1, 2], [0.1])))
    added, add = Counter(), store.RowTable.add

    def counting(table, keys, arrays):
        added[table._folder.parent.name] += len(keys)
        add(table, keys, arrays)

    monkeypatch.setattr(store.RowTable, "add", counting)
    assert probegate.run(planted_study(tmp_path, "lever", claims([1, 2, 3], [0.1, 0.2]))).green
    # Real, shuffled, Gaussian and permuted; and 8 prompts by 51 directions by 2 signs, with
    # the steered text of 3 prompts for the report.
    assert added == {"measurements": 4, "steering": 8 * 51 * 2 + 3}


def test_pruning_removes_what_is_idle_and_nothing_else(
    tiny_llama, tmp_path, private_cache, capsys, captured
):
    kept, idle = (model_study(tmp_path / d, tiny_llama, dtype=d) for d in ("float32", "bfloat16"))
    for study in (kept, idle):
        probegate.run(study)
    (private_cache / "activations" / "mine.npz").write_text("the user's")
    (private_cache / "audits" / f".{'0' * 32}.probegate-partial").write_text("from a killed run")
    for path in private_cache.rglob("*"):
        os.utime(path, (0, time.time() - 40 * 24 * 3600))
    probegate.run(kept)

    assert main(["cache"]) == 0
    assert re.search(
        r"activations .* MB in 2 entries, unused for up to 40 days", capsys.readouterr().out
    )
    assert main(["cache", "--prune"]) == 0
    assert re.search(
        r"activations .* MB in 1 entry, unused for up to 0 days", capsys.readouterr().out
    )
    for study in (kept, idle):
        probegate.run(study)
    assert captured == [64, 64, 64]
    assert main(["cache", "--prune", "0"]) == 0
    left = [f.name for f in private_cache.rglob("*") if f.is_file() and f.stem != "running"]
    assert left == ["mine.npz"]


def test_a_cache_in_use_is_not_pruned(capsys):
    running = store.Store()
    running.arrays("audits", [], lambda: {"values": np.arange(3)})
    assert main(["cache", "--prune", "0"]) == 1
    assert "a run is using" in capsys.readouterr().err
    running.close()
    assert main(["cache", "--prune", "0"]) == 0
    assert "Removed 0.0 MB in 1 entry" in capsys.readouterr().out


def test_activations_beyond_the_range_of_float16_are_kept(tmp_path):
    model = tiny_model("gemma3")
    model.get_input_embeddings().weight.data *= 1e6
    model.save_pretrained(save_tiny_model(tmp_path / "model", "gemma3"))
    fixtures = fixtures_of(model_study(tmp_path, "model", n=4))
    assert layer_of(fixtures, 4).max() > np.finfo(np.float16).max


def test_a_worker_waits_for_what_another_is_computing():
    computed, both_at_work = [], threading.Barrier(2)

    def compute():
        computed.append(True)
        with suppress(threading.BrokenBarrierError):
            both_at_work.wait(timeout=0.5)
        return {"values": np.arange(3)}

    with ThreadPoolExecutor(2) as workers:
        list(workers.map(lambda _: store.Store().arrays("audits", [], compute), range(2)))
    assert computed == [True]
