"""Downloads, from a local server that stands in for a web site and for the hub."""

import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
from huggingface_hub.utils import filter_repo_objects

import probegate
from probegate.cli import main
from probegate.probes.models.locating import locate_model
from probegate.probes.study.schema import ModelSection
from tests.studies import fixtures_of, layer_of, model_study

SECRET, COMMIT = "hf_do_not_repeat_this", "c0ffee00" * 5


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        self.server.secrets_seen += SECRET in f"{self.path} {self.headers}"
        status, headers, body = self.answer(self.path.partition("?")[0])
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body[: len(body) // 2] if self.server.cuts_off else body

    def answer(self, path):
        files, name = self.server.files, path.rpartition("/")[2]
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": hashes[name]}
                for name in files
            ]
            return 200, {}, json.dumps(tree).encode()
        if path.startswith("/api/models/"):
            siblings = [{"rfilename": name} for name in files]
            return 200, {}, json.dumps({"id": "x", "sha": COMMIT, "siblings": siblings}).encode()
        if "/gated/" in path:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if name not in files:
            return 404, {}, b""
        return 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashes[name]}"'}, files[name]

    def log_message(self, *args):
        pass


@contextmanager
def serving(*paths):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {path.name: path.read_bytes() for path in paths}
        server.secrets_seen, server.cuts_off = 0, False
        server.root = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def read_data_from(server, study):
    address = f"{server.root}/data.csv?token={SECRET}"
    study.write_text(study.read_text().replace("data.csv", address))


def run_against(server, folder):
    """The hub's client reads its settings once, on import, so this needs a new interpreter."""
    settings = {name: v for name, v in os.environ.items() if not name.startswith("HF_")}
    settings |= {"HF_ENDPOINT": server.root, "HF_HOME": str(folder / "hub"), "HF_TOKEN": SECRET}
    command = [sys.executable, "-m", "pytest", "--probe-cache=cache", "--junitxml=junit.xml"]
    return subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True)


def test_a_cached_study_runs_offline_and_no_token_is_written_anywhere(tiny_llama, tmp_path):
    study = model_study(tmp_path, "lab/open")
    with serving(*tiny_llama.iterdir(), tmp_path / "data.csv") as server:
        read_data_from(server, study)
        online = run_against(server, tmp_path)
    assert online.returncode == 0, online.stdout
    assert server.secrets_seen > 3
    before = json.loads((tmp_path / "probe-report" / "report.json").read_text())

    offline = run_against(server, tmp_path)
    assert offline.returncode == 0, offline.stdout
    after = json.loads((tmp_path / "probe-report" / "report.json").read_text())
    assert after["claims"] == before["claims"]
    assert after["provenance"][0]["model"]["revision"] == COMMIT

    assert main(["lock", str(study)]) == 0
    assert SECRET not in online.stdout + online.stderr + offline.stdout + offline.stderr
    holders = [f for f in tmp_path.rglob("*") if f.is_file() and SECRET.encode() in f.read_bytes()]
    assert holders == [study]


def test_a_gated_model_says_what_to_do(tiny_llama, tmp_path):
    model_study(tmp_path, "lab/gated")
    with serving(*tiny_llama.iterdir()) as server:
        output = run_against(server, tmp_path).stdout
    assert "accept its licence at https://huggingface.co/lab/gated" in " ".join(output.split())
    assert SECRET not in output


def test_data_is_fetched_anew_whenever_the_server_answers(tiny_llama, tmp_path):
    study = model_study(tmp_path, tiny_llama)
    with serving(tmp_path / "data.csv") as server:
        read_data_from(server, study)
        assert probegate.run(study).provenance[0]["data"][0]["rows"] == 64
        server.files["data.csv"] += b"one more,1\n"
        assert probegate.run(study).provenance[0]["data"][0]["rows"] == 65
        server.files.clear()
        with pytest.raises(probegate.StudyError, match=r"data\.csv .*Check the address") as caught:
            probegate.run(study)
    assert SECRET not in str(caught.value)


def test_a_download_that_breaks_off_or_never_starts_is_an_error(tiny_llama, tmp_path):
    study = model_study(tmp_path, tiny_llama)
    with serving(tmp_path / "data.csv") as server:
        read_data_from(server, study)
        server.cuts_off = True
        with pytest.raises(probegate.StudyError, match="cannot download") as caught:
            probegate.run(study)
    assert SECRET not in str(caught.value)
    with pytest.raises(probegate.StudyError, match="no connection"):
        probegate.run(study)


@pytest.mark.parametrize("address", ["s3://me:{}@bucket/data.csv", "ftp://host/data.csv#{}"])
def test_other_addresses_are_refused_without_their_credentials(address, tiny_llama, pytester, run):
    study = model_study(pytester.path, tiny_llama)
    study.write_text(study.read_text().replace("data.csv", address.format(SECRET)))
    assert SECRET not in run().stdout.str()
    report = (pytester.path / "probe-report" / "report.json").read_text()
    assert "an address begins with https://" in report
    assert SECRET not in report


@pytest.fixture
def snapshot(tiny_llama, tmp_path, monkeypatch):
    """The hub's cache of a model: links to its files, in a folder named for the commit."""
    blobs, folder = shutil.copytree(tiny_llama, tmp_path / "blobs"), tmp_path / COMMIT
    (folder / "additional_chat_templates").mkdir(parents=True)
    (folder / "additional_chat_templates" / "tools.jinja").write_text("{{ messages }}")
    for blob in blobs.iterdir():
        (folder / blob.name).symlink_to(blob)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *args, **keys: folder)
    return folder


def test_an_edit_in_the_hubs_cache_meets_no_old_result(snapshot, tmp_path):
    study, config = model_study(tmp_path, "lab/open"), snapshot / "config.json"
    before = layer_of(fixtures_of(study), 2)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 100.0}))
    after = layer_of(fixtures_of(study), 2)
    assert (after != before).any()
    assert (after == layer_of(fixtures_of(study, cache=tmp_path / "empty"), 2)).all()


def test_verify_names_an_edit_in_the_hubs_cache_but_no_later_download(snapshot, tmp_path, capsys):
    probegate.run(model_study(tmp_path, "lab/open"), report=tmp_path / "report")
    (snapshot / "results.json").symlink_to(tmp_path / "data.csv")
    assert main(["verify", str(tmp_path / "report")]) == 0
    for name in ["generation_config.json", "additional_chat_templates/tools.jinja", "added.json"]:
        (snapshot / name).write_text("{}")
        assert main(["verify", str(tmp_path / "report")]) == 1
        assert name in "".join(capsys.readouterr())


def test_named_templates_are_downloaded_and_other_formats_are_not(monkeypatch, tmp_path):
    wanted = ["config.json", "additional_chat_templates/tools.jinja"]
    offered, fetched = [*wanted, "onnx/config.json", "original/tokenizer.model", "model.onnx"], []

    def download(name, allow_patterns, ignore_patterns, **keys):
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        fetched.extend(filter_repo_objects(offered, **patterns))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    locate_model(ModelSection(name="lab/open"), tmp_path)
    assert fetched == wanted
