"""A slow, plain capture that shares no code with the fast one, to audit it against."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probegate.probes.arrays import Arrays, Floats
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.rendering import Encoded


def reference_capture(anatomy: Anatomy, prompts: Sequence[Encoded]) -> Arrays:
    """`plain` and `jittered` activations [layers, prompts, width], one prompt at a time.

    The second pass moves each embedding value by one rounding step of the model's dtype. How far
    the result moves is the noise that any two correct implementations may differ by.
    """
    generator = torch.Generator().manual_seed(0)

    def jitter(module: Any, args: Any, embedded: Tensor) -> Tensor:
        signs = torch.randint(2, embedded.shape, generator=generator).to(embedded.device) * 2 - 1
        return (embedded.double() * (1 + signs * torch.finfo(embedded.dtype).eps)).to(embedded)

    plain = [_plain_pass(anatomy, prompt) for prompt in prompts]
    with anatomy.model.get_input_embeddings().register_forward_hook(jitter):
        jittered = [_plain_pass(anatomy, prompt) for prompt in prompts]
    return {"plain": np.stack(plain, axis=1), "jittered": np.stack(jittered, axis=1)}


def _plain_pass(anatomy: Anatomy, prompt: Encoded) -> Floats:
    last: list[Tensor] = []  # the last of transformers' hidden states is after the final norm

    def keep(module: Any, args: Any, output: Any) -> None:
        last.append(output if isinstance(output, Tensor) else output[0])

    ids = torch.tensor([prompt.ids], device=anatomy.device)
    with torch.inference_mode(), anatomy.blocks[-1].register_forward_hook(keep):
        output = anatomy.decoder(input_ids=ids, output_hidden_states=True, use_cache=False)
    states = [*output.hidden_states[:-1], *last]
    sites = [state[0, prompt.start : prompt.stop].float().mean(dim=0).cpu() for state in states]
    return torch.stack(sites).numpy()
