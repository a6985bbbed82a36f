"""Finds a model's files on the hub or in a folder, and loads them."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from probegate.probes import progress
from probegate.probes.errors import StudyError
from probegate.probes.study.schema import ModelSection

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_WEIGHTS = ["*.safetensors"]
_WEIGHTS_SHARE = 0.85  # of each card; batches need the rest
_UNUSED = ["*/*", "consolidated*"]  # other formats of the same weights


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    commit: str | None  # None for a local folder
    trust_remote_code: bool

    def local_files(self) -> list[Path]:
        patterns = _SMALL_FILES + _WEIGHTS
        return sorted({file for pattern in patterns for file in self.folder.glob(pattern)})

    def load_config(self) -> Any:
        from transformers import AutoConfig  # transformers takes seconds to import

        with self._explained("configuration"):
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with self._explained("tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=self.trust_remote_code
            )
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise StudyError(f"model {self.name!r} has no tokenizer files")
        return tokenizer

    def load_model(self, dtype: str, placement: dict[str, Any]) -> Any:
        """`placement` holds transformers' `device_map` and the keys that go with it."""
        from transformers import AutoModelForCausalLM

        if self.commit is not None:
            with redirect_stderr(progress.stream or sys.stderr):  # past pytest's capture
                _download(self.name, self.commit, _WEIGHTS)
        with self._explained("weights"):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.folder,
                dtype=getattr(torch, dtype),
                **placement,
                use_safetensors=True,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
            )
        model, report = loaded
        if missing := sorted(report["missing_keys"]):
            # transformers would fill them with random numbers and carry on.
            raise StudyError(
                f"model {self.name!r} lacks {len(missing)} of its weights, such as {missing[0]}"
            )
        return model.eval()

    def untrained_model(self, dtype: str, device: torch.device, seed: int) -> Any:
        from transformers import AutoModelForCausalLM

        options = {"dtype": getattr(torch, dtype), "trust_remote_code": self.trust_remote_code}
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(seed)
            return AutoModelForCausalLM.from_config(self.load_config(), **options).eval()

    @contextmanager
    def _explained(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # every architecture and file format has its own
            cause = str(error).strip().partition("\n")[0]
            raise StudyError(f"cannot load the {part} of model {self.name!r}: {cause}") from error


def placement(section: ModelSection, device: torch.device, offload: Path) -> dict[str, Any]:
    """One named device holds the whole model. Otherwise it fills the cards, the RAM, then disk."""
    if section.max_memory is None and device != torch.device("cuda"):
        return {"device_map": device}
    limits: dict[int | str, Any] = {
        int(name) if name.isdigit() else name: size
        for name, size in (section.max_memory or {}).items()
    }
    if device.type == "cuda" and not limits:
        from accelerate.utils import get_max_memory

        free = get_max_memory()
        limits = {name: int(_WEIGHTS_SHARE * size) for name, size in free.items()}
    return {"device_map": "sequential", "max_memory": limits, "offload_folder": offload}


def locate_model(section: ModelSection, folder: Path) -> ModelFiles:
    """A folder, relative to `folder`, or else a hub name. No weights are downloaded yet."""
    local = folder / Path(section.name).expanduser()
    if local.is_dir():
        return ModelFiles(section.name, local, None, section.trust_remote_code)
    if section.name.startswith((".", "/", "~")) or section.name.count("/") > 1:
        raise StudyError(f"model {section.name!r}: there is no such folder")
    with redirect_stderr(io.StringIO()):  # these are too small to need a progress bar
        snapshot = _download(section.name, section.revision, _SMALL_FILES)
    return ModelFiles(section.name, snapshot, snapshot.name, section.trust_remote_code)


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns=_UNUSED
        )
    except Exception as error:  # the hub client raises its own, httpx's and the system's
        raise StudyError(
            f"model {name!r} is not a folder, and cannot be fetched from the Hugging Face hub "
            f"({type(error).__name__}). Check the name, the revision and the network; for a gated "
            "model, accept its licence on the hub and run `hf auth login`."
        ) from error
    return Path(folder)
