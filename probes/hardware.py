"""The device and the dtype that suit this machine."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from probegate.probes.deferred import torch
from probegate.probes.errors import StudyError


def choose_device(requested: str | None = None) -> torch.device:
    if requested is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(requested)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise StudyError(f"device {requested!r} cannot be used here: {error}") from error
    return device


def device_of_worker(requested: str | None, worker: int) -> str | None:
    """Processes on one machine take the cards in turn, unless one card or the CPU is named."""
    cards = torch.cuda.device_count()
    return f"cuda:{worker % cards}" if cards > 1 and requested in (None, "cuda") else requested


def fitting_device(device: torch.device) -> torch.device:
    """Probes factorise in float64, which accelerators other than CUDA lack."""
    return device if device.type == "cuda" else torch.device("cpu")


def choose_dtype(device: torch.device) -> str:
    """bfloat16 where the hardware has instructions for it; emulated, it is very slow."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if native else "float32"


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Full float32 products, no autocast and no cuDNN attention, whatever the caller has set.

    TF32 moves fitted probabilities by up to 0.09. cuDNN's attention corrupts greedy decoding on
    some cards (pytorch issue 193893), and plans anew for every shape.
    """
    backends: Any = torch.backends
    operations = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv]
    with ExitStack() as stack:
        for operation in [*operations, backends.cudnn.rnn]:
            stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        # Torch's older switches must agree with those, and refuse to be read if they do not.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = False
        for operation in operations:
            operation.fp32_precision = "ieee"
        stack.callback(backends.cuda.enable_cudnn_sdp, backends.cuda.cudnn_sdp_enabled())
        backends.cuda.enable_cudnn_sdp(False)
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def describe(device: torch.device) -> dict[str, Any]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return {
        "device": str(device),
        "name": name,
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "system": platform.platform(),
    }
