"""Finds the modules whose outputs a block adds to the residual stream.

Names mislead: some families normalise what attention gives before they add it. So the modules are
those whose outputs really sum to the block's change.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import combinations
from typing import Any

from probegate.probes.deferred import Tensor, nn, torch
from probegate.probes.errors import StudyError

_ROUNDING_STEPS = 8


def find_components(
    decoder: nn.Module, blocks: Sequence[nn.Module], scale: float, device: torch.device
) -> list[dict[str, nn.Module]]:
    """For each block, its `attention` and its `mlp`. Their outputs are added times `scale`."""
    outputs: dict[nn.Module, list[Tensor]] = {}
    entering: dict[nn.Module, Tensor] = {}

    def enter(block: nn.Module, args: Any, kwargs: Any) -> None:
        entering[block] = (args[0] if args else kwargs["hidden_states"]).clone()

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple | list) else output
        if isinstance(first, torch.Tensor):
            outputs.setdefault(module, []).append(first.clone())

    with ExitStack() as stack, torch.inference_mode():
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
            for module in [block, *block.children()]:
                stack.enter_context(module.register_forward_hook(leave))
        decoder(input_ids=torch.arange(8, device=device)[None], use_cache=False)
    return list(map(partial(_added_by, entering, outputs, scale), blocks))


def _added_by(
    entering: dict[nn.Module, Tensor],
    outputs: dict[nn.Module, list[Tensor]],
    scale: float,
    block: nn.Module,
) -> dict[str, nn.Module]:
    after, children = outputs[block][0], set(block.children())
    change = (after.float() - entering[block].to(after).float())[0, -1]
    candidates = {  # in the order in which they ran, and attention runs first
        module: scale * calls[0][0, -1].to(change)
        for module, calls in outputs.items()
        if module in children and [each.shape for each in calls] == [after.shape]
    }
    errors = {
        (first, second): float((candidates[first] + candidates[second] - change).norm())
        for first, second in combinations(candidates, 2)
    }
    size = after[0, -1].float().norm() + change.norm()
    best = min(errors, key=errors.__getitem__, default=None)
    if best is None or not errors[best] <= _ROUNDING_STEPS * torch.finfo(after.dtype).eps * size:
        raise StudyError(
            f"component cannot be read in {type(block).__name__}: no two of its parts add up to "
            'what it does to the stream. Use component = "residual".'
        )
    return dict(zip(("attention", "mlp"), best, strict=True))
