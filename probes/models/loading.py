"""Loads a model's configuration, tokenizer and weights, with no pickle and no code unasked."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from probegate.probes import progress
from probegate.probes.errors import StudyError
from probegate.probes.models.locating import ModelFiles
from probegate.probes.study.schema import ModelSection

_WEIGHTS_SHARE = 0.85  # of each card; batches need the rest


def load_config(files: ModelFiles) -> Any:
    from transformers import AutoConfig  # transformers takes seconds to import

    files = files.base or files
    with _explained(files, "configuration"):
        return AutoConfig.from_pretrained(files.folder, trust_remote_code=files.trust_remote_code)


def load_tokenizer(files: ModelFiles) -> Any:
    from transformers import AutoTokenizer

    if files.base and not any(files.folder.glob("tokenizer*")):
        return load_tokenizer(files.base)
    config = load_config(files)
    with _explained(files, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(
            files.folder, config=config, trust_remote_code=files.trust_remote_code
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise StudyError(f"model {files.name!r} has no tokenizer files")
    return tokenizer


def load_model(files: ModelFiles, dtype: str, placement: dict[str, Any]) -> Any:
    """`placement` holds transformers' `device_map` and the keys that go with it."""
    from transformers import AutoModelForCausalLM

    with redirect_stderr(progress.stream or sys.stderr):  # past pytest's capture
        files.download_weights()
    if files.base:
        return _load_adapted(files, files.base, dtype, placement)
    with _explained(files, "weights"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            files.folder,
            dtype=getattr(torch, dtype),
            **placement,
            use_safetensors=True,
            trust_remote_code=files.trust_remote_code,
            output_loading_info=True,
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers and carry on.
        raise StudyError(
            f"model {files.name!r} lacks {len(missing)} of its weights, such as {missing[0]}"
        )
    return model.eval()


def _load_adapted(
    files: ModelFiles, base: ModelFiles, dtype: str, placement: dict[str, Any]
) -> Any:
    if find_spec("peft") is None:
        raise StudyError(f"model {files.name!r} is a PEFT adapter: run `pip install peft`")
    if not (files.folder / "adapter_model.safetensors").is_file():
        raise StudyError(f"adapter {files.name!r} has no adapter_model.safetensors")
    from peft import PeftModel

    model = load_model(base, dtype, placement)
    if any(weight.is_meta for weight in model.parameters()):
        # To adapt offloaded weights, PEFT would overwrite the base model's own files.
        raise StudyError(f"the base of adapter {files.name!r} is offloaded: merge the two first")
    with _explained(files, "adapter"), warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")  # they would do nothing
        return PeftModel.from_pretrained(model, files.folder, torch_device="cpu").eval()


def untrained_model(files: ModelFiles, dtype: str, device: torch.device, seed: int) -> Any:
    from transformers import AutoModelForCausalLM

    options = {"dtype": getattr(torch, dtype), "trust_remote_code": files.trust_remote_code}
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(load_config(files), **options).eval()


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


@contextmanager
def _explained(files: ModelFiles, part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # every architecture and file format has its own
        cause = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error) and not files.trust_remote_code:
            cause = "it brings its own code. If you trust it, set trust_remote_code under [model]."
        raise StudyError(f"cannot load the {part} of model {files.name!r}: {cause}") from error
