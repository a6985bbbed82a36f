"""Finds a model's files on the hub or in a folder."""

import errno
import json
import os
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from pathlib import Path

from probegate.probes.errors import StudyError, is_network_failure
from probegate.probes.files import file_hash
from probegate.probes.progress import Progress
from probegate.probes.study.schema import ModelSection

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_WEIGHTS, _OLDER_WEIGHTS = ["*.safetensors"], ["pytorch_model*.bin"]
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
# Other formats of the same model.
_UNUSED = ["consolidated*"] + [
    f"*/{pattern}" for pattern in _SMALL_FILES + _WEIGHTS + _OLDER_WEIGHTS if pattern != "*.jinja"
]
_LARGEST_SETTINGS = 200_000_000  # bytes; the largest tokenizers have a fifth of that
_ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    commit: str | None  # None for a local folder
    trust_remote_code: bool
    base: "ModelFiles | None" = None  # what a PEFT adapter is applied to

    def hashes(
        self,
        hash_of: Callable[[Path], str],
        recorded: Container[str] | None = None,
        owner: str = "",
    ) -> dict[str, str]:
        """A commit pins only the weights, since people edit the other files in the hub's cache.

        To compare with `recorded`, it leaves out what the hub's client has linked in since.
        """
        patterns = [*_SMALL_FILES, _NAMED_TEMPLATES, *([] if self.commit else self._weights())]
        hashes = {}
        for file in sorted({file for pattern in patterns for file in self.folder.glob(pattern)}):
            name = owner + file.relative_to(self.folder).as_posix()
            is_new = recorded is not None and name not in recorded
            if not (file.name.startswith(".") or (is_new and self.commit and file.is_symlink())):
                hashes[name] = hash_of(file)
        if base := self.base:
            hashes |= {f"{base.name}: revision": base.commit} if base.commit else {}
            hashes |= base.hashes(hash_of, recorded, f"{base.name}: ")
        return hashes

    def settings_hashes(self) -> dict[str, str]:
        """Of every file that a tokenizer may read."""
        weights = {
            file for pattern in _WEIGHTS + _OLDER_WEIGHTS for file in self.folder.glob(pattern)
        }
        files = {*self.folder.iterdir(), *self.folder.glob(_NAMED_TEMPLATES)} - weights
        hashes = {
            file.relative_to(self.folder).as_posix(): file_hash(file)
            for file in sorted(files)
            if file.is_file()
            and os.access(file, os.R_OK)
            and file.stat().st_size < _LARGEST_SETTINGS
        }
        inherited = self.base.settings_hashes() if self.base else {}
        return hashes | {f"base: {name}": value for name, value in inherited.items()}

    def download_weights(self) -> None:
        if self.commit is not None:
            _download(self.name, self.commit, _WEIGHTS)
            if self._weights() != _WEIGHTS:
                _download(self.name, self.commit, _OLDER_WEIGHTS)

    def _weights(self) -> list[str]:
        return _WEIGHTS + _OLDER_WEIGHTS * (not any(self.folder.glob("model*.safetensors")))


def locate_model(section: ModelSection, folder: Path) -> ModelFiles:
    """A folder, relative to `folder`, or else a hub name. No weights are downloaded yet."""
    files = _locate(section.name, section.revision, section.trust_remote_code, folder)
    if not (files.folder / _ADAPTER_CONFIG).is_file():
        return files
    try:
        config = json.loads((files.folder / _ADAPTER_CONFIG).read_bytes())
        name = config.get("base_model_name_or_path")
        if not name:
            raise ValueError("it names none")
        base = _locate(name, config.get("revision"), files.trust_remote_code, folder)
        if (base.folder / _ADAPTER_CONFIG).is_file():
            raise ValueError(f"{name!r} is an adapter too")
    except ValueError as error:
        raise StudyError(
            f"cannot find the base of adapter {section.name!r}; see base_model_name_or_path in "
            f"its {_ADAPTER_CONFIG}: {error}"
        ) from error
    return replace(files, base=base)


def _locate(name: str, revision: str | None, trust_remote_code: bool, folder: Path) -> ModelFiles:
    local = folder / Path(name).expanduser()
    if local.is_dir():
        return ModelFiles(name, local, None, trust_remote_code)
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise StudyError(f"model {name!r}: there is no such folder")
    snapshot = _download(name, revision, _SMALL_FILES)
    return ModelFiles(name, snapshot, snapshot.name, trust_remote_code)


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=_UNUSED,
            tqdm_class=Progress,
        )
    except Exception as error:  # the hub client raises its own, httpx's and the system's
        # Its messages are not passed on, since they can hold a signed address.
        raise StudyError(
            f"model {name!r} is not a folder, and cannot be fetched from the Hugging Face hub. "
            + _download_advice(error, name)
        ) from error
    return Path(folder)


def _download_advice(error: Exception, name: str) -> str:
    from huggingface_hub.errors import GatedRepoError

    if any(isinstance(cause, GatedRepoError) for cause in (error, error.__cause__)):
        return (
            f"It is gated: accept its licence at https://huggingface.co/{name}, then run "
            "`hf auth login` or set HF_TOKEN."
        )
    if getattr(error, "errno", None) == errno.ENOSPC:
        return "The disk is full: free some space, or set HF_HOME to a folder on another."
    if is_network_failure(error):
        return "There is no connection, and no earlier download. Check the network, and run again."
    return (
        f"Check the name and the revision ({type(error).__name__}); for a private model, run "
        "`hf auth login` or set HF_TOKEN."
    )
