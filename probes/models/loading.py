"""Loads a model's configuration, tokenizer and weights, and runs no code unasked."""

from __future__ import annotations

import copy
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from probegate.probes.deferred import torch
from probegate.probes.errors import StudyError
from probegate.probes.memory import free_the_cards
from probegate.probes.models.locating import ModelFiles
from probegate.probes.progress import Progress
from probegate.probes.startup import importing_for_good
from probegate.probes.study.schema import ModelSection

_WEIGHTS_SHARE = 0.85  # of each card; batches need the rest


def load_config(files: ModelFiles) -> Any:
    files = files.base or files
    with importing_for_good("transformers"), _explained(files, "configuration"):
        from transformers import AutoConfig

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
    files.download_weights()
    if files.base:
        return _load_adapted(files, files.base, dtype, placement)
    with _explained(files, "weights"), _own_progress():
        loaded: Any = _auto_class(load_config(files)).from_pretrained(
            files.folder,
            dtype=getattr(torch, dtype),
            **placement,
            weights_only=True,
            use_kernels=False,  # else on CUDA it fetches code from the hub, and runs it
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


@contextmanager
def _own_progress() -> Iterator[None]:
    from transformers.utils.logging import set_tqdm_hook

    before = set_tqdm_hook(lambda factory, args, keys: Progress(*args, **keys))
    try:
        yield
    finally:
        set_tqdm_hook(before)


def _auto_class(config: Any) -> Any:
    """Some models that also see images are not listed as causal language models."""
    import transformers

    kind, causal = type(config), transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    sees_images = kind not in causal and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return (
        transformers.AutoModelForImageTextToText
        if sees_images
        else transformers.AutoModelForCausalLM
    )


def quantisation(config: Any) -> dict[str, Any] | None:
    """The checkpoint's own settings, as plain values."""
    if not (found := getattr(config, "quantization_config", None)):
        return None
    return dict(
        json.loads(json.dumps(found if isinstance(found, dict) else found.to_dict(), default=str))
    )


def with_library_version(settings: dict[str, Any] | None) -> dict[str, Any] | None:
    """Of the library that is named for a quantisation, if it is installed."""
    with suppress(PackageNotFoundError, ValueError):
        return settings and settings | {
            "library_version": version(str(settings.get("quant_method")))
        }
    return settings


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


def untrained_model(
    config: Any, files: ModelFiles, dtype: str, placement: dict[str, Any], seed: int
) -> Any:
    """Built in RAM, so that a seed gives the same twin on any device, then placed as the model."""
    from accelerate import dispatch_model, infer_auto_device_map

    options = {"dtype": getattr(torch, dtype), "trust_remote_code": files.trust_remote_code}
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        model = _auto_class(config).from_config(copy.deepcopy(config), **options).eval()
    if "max_memory" not in placement:
        return model.to(placement["device_map"])
    blocks = list(model._no_split_modules or [])
    plan = infer_auto_device_map(model, placement["max_memory"], no_split_module_classes=blocks)
    plan = {part: _device_name(place) for part, place in plan.items()}
    return dispatch_model(model, plan, offload_dir=placement["offload_folder"])


def memory_limits(section: ModelSection, device: torch.device) -> dict[int | str, Any]:
    """`max_memory` as accelerate takes it. It may name no card that the device rules out."""
    limits: dict[int | str, Any] = {
        int(name) if name.isdigit() else name: size
        for name, size in (section.max_memory or {}).items()
    }
    cards = {name for name in limits if isinstance(name, int)}
    allowed = set(range(torch.cuda.device_count())) if device.index is None else {device.index}
    if others := cards - (allowed if device.type == "cuda" else set()):
        raise StudyError(
            f"model.max_memory names card {min(others)}, which the device {device} cannot use"
        )
    return limits


def placement(section: ModelSection, device: torch.device, offload: Path) -> dict[str, Any]:
    """One named device holds the whole model. Otherwise it fills the cards, the RAM, then disk."""
    free_the_cards()
    if section.max_memory is None and device != torch.device("cuda"):
        return {"device_map": device}
    limits = memory_limits(section, device)
    if device.type == "cuda" and not limits:
        from accelerate.utils import get_max_memory

        free = get_max_memory()
        limits = {name: int(_WEIGHTS_SHARE * size) for name, size in free.items()}
    return {"device_map": "sequential", "max_memory": limits, "offload_folder": offload}


def placed_on(model: Any) -> dict[str, str]:
    """Which parts of the model lie on each device, or on disk."""
    parts: dict[str, list[str]] = {}
    for name, place in getattr(model, "hf_device_map", {"": model.device}).items():
        parts.setdefault(_device_name(place), []).append(name or "the whole model")
    return {on: names[0] + f" to {names[-1]}" * (len(names) > 1) for on, names in parts.items()}


def _device_name(place: object) -> str:
    return f"cuda:{place}" if isinstance(place, int) else str(place)


@contextmanager
def _explained(files: ModelFiles, part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # every architecture and file format has its own
        cause = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error) and not files.trust_remote_code:
            cause = "it brings its own code. If you trust it, set trust_remote_code under [model]."
        raise StudyError(f"cannot load the {part} of model {files.name!r}: {cause}") from error
