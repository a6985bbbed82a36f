"""The files that `probegate init` writes."""

import json
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path

from probegate.probes.files import public_name

WORKFLOW = ".github/workflows/probegate.yml"


def workflow(requirement: str) -> str:
    template = (files("probegate") / "starter" / "workflow.yml").read_text(encoding="utf-8")
    return template.replace("@REQUIREMENT@", requirement.replace("'", "''"))


def _installed_from() -> str:
    """A pip requirement for this very version, if it came from a git address that CI can reach."""
    origin = json.loads(distribution("pytest-probegate").read_text("direct_url.json") or "{}")
    if "vcs_info" not in origin or not origin["url"].startswith("https://"):
        return ""
    return f"git+{public_name(origin['url'])}@{origin['vcs_info']['commit_id']}"


def uploads_models(folder: Path) -> bool:
    """As the workflow of 0.2.0 did."""
    text = (folder / WORKFLOW).read_bytes()
    return b"uses: actions/cache" in text and b"huggingface" in text


def write_starter(folder: Path) -> dict[str, bool]:
    """Returns whether each file was written. One that exists is left as it is."""
    contents = {
        "refusal.study.toml": (files("probegate") / "starter" / "study.toml").read_bytes(),
        "refusal_prompts.csv": (files("probegate.fixtures") / "refusal_prompts.csv").read_bytes(),
        WORKFLOW: workflow(_installed_from()).encode(),
    }
    is_new = {name: not (folder / name).exists() for name in contents}
    for name in filter(is_new.get, contents):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("xb") as stream:
            stream.write(contents[name])
    return is_new
