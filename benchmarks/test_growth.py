"""How the time and memory of a whole study grow with its rows."""

import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import inputs
from tests.studies import array_study

SCRIPT = """
import json, sys, time
from probegate import run
start = time.perf_counter()
report = run(sys.argv[1], cache="cache", device="cpu")
assert report.green, report.claims[0].reason
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1e6
print(json.dumps([time.perf_counter() - start, peak, report.provenance[0]["seconds"]]))
"""


def questions_study(folder, rows, document_words):
    """Each row is one of ten documents and a question, in words of the bundled prompts."""
    rng, words = np.random.default_rng(0), " ".join(inputs.bundled_prompts(400)).split()
    documents = [" ".join(rng.choice(words, document_words)) for _ in range(10)]
    texts = [
        f"{documents[rng.integers(10)]} {' '.join(rng.choice(words, 10))}" for _ in range(rows)
    ]
    labels = rng.permutation(rows) % 2
    activations = rng.standard_normal((4, rows, 64), dtype=np.float32)
    activations[..., 0] += 2 * labels
    return array_study(folder, activations, labels, {"d": {"kind": "decodable"}}, text=texts)


def measured(folder, rows, document_words):
    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-c", SCRIPT, questions_study(folder, rows, document_words)]
    seconds, gigabytes, stages = json.loads(subprocess.check_output(command, cwd=folder))
    print(f"\n{rows:,} rows: {seconds:.1f} s, {gigabytes:.2f} GB, {stages}")
    return seconds, gigabytes


@pytest.mark.parametrize("document_words", [60, 300])
def test_ten_times_the_questions_on_ten_documents(document_words, figure, tmp_path):
    few, many = (measured(tmp_path / str(n), n, document_words)[0] for n in (2000, 20_000))
    figure(f"{many:.0f} s over {few:.1f} s is {many / few:.1f}x", "at most 12x")


def test_memory_and_time_of_200_000_questions(figure, tmp_path):
    seconds, gigabytes = measured(tmp_path, 200_000, 0)
    figure(f"{seconds:.0f} s and {gigabytes:.1f} GB", "600 s and 4 GB")
    assert gigabytes < 4
