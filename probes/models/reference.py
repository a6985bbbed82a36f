"""A slow, plain capture that shares no code with the fast one, to audit it against."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probegate.probes.arrays import Arrays, Floats
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.rendering import Encoded

_NOISE_MULTIPLE = 4
_ALLOWED_RANGE = (1e-4, 0.25)


def reference_capture(anatomy: Anatomy, prompts: Sequence[Encoded]) -> Arrays:
    """`plain` and `jittered` activations [layers, prompts, width] and next-token logits.

    The second pass moves each embedding value by one rounding step of the model's dtype. How far
    the result moves is the noise that any two correct implementations may differ by.
    """
    generator = torch.Generator().manual_seed(0)

    def jitter(module: Any, args: Any, embedded: Tensor) -> Tensor:
        signs = torch.randint(2, embedded.shape, generator=generator).to(embedded.device) * 2 - 1
        return (embedded.double() * (1 + signs * torch.finfo(embedded.dtype).eps)).to(embedded)

    def passes(name: str) -> Arrays:
        states, logits = zip(*(_plain_pass(anatomy, prompt) for prompt in prompts), strict=True)
        return {name: np.stack(states, axis=1), f"{name}_logits": np.stack(logits)}

    plain = passes("plain")
    with anatomy.model.get_input_embeddings().register_forward_hook(jitter):
        return plain | passes("jittered")


def allowed_error(jittered: Floats, plain: Floats) -> Floats:
    """A multiple of the measured noise. Beyond the cap, a wrong token could pass for noise."""
    return np.clip(_NOISE_MULTIPLE * relative_error(jittered, plain), *_ALLOWED_RANGE)


def relative_error(values: Floats, truth: Floats) -> Floats:
    """The largest over rows, for arrays of [..., rows, width]."""
    size = np.maximum(np.linalg.norm(truth, axis=-1), 1e-20)
    return np.asarray((np.linalg.norm(values - truth, axis=-1) / size).max(axis=-1))


def _plain_pass(anatomy: Anatomy, prompt: Encoded) -> tuple[Floats, Floats]:
    last: list[Tensor] = []  # the last of transformers' hidden states is after the final norm

    def keep(module: Any, args: Any, output: Any) -> None:
        last.append(output if isinstance(output, Tensor) else output[0])

    ids = torch.tensor([prompt.ids], device=anatomy.device)
    with torch.inference_mode(), anatomy.blocks[-1].register_forward_hook(keep):
        output = anatomy.model(ids, output_hidden_states=True, use_cache=False, logits_to_keep=1)
    states = [*output.hidden_states[:-1], *last]
    sites = [state[0, prompt.start : prompt.stop].float().mean(dim=0).cpu() for state in states]
    return torch.stack(sites).numpy(), output.logits[0, -1].float().cpu().numpy()
