"""The one place that knows how architectures differ."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from probegate.probes.errors import StudyError

# Sees the residual stream [rows, tokens, width] at one layer, and may return a replacement.
Hook = Callable[[Tensor], Tensor | None]


@dataclass(frozen=True)
class Shape:
    n_layers: int  # the blocks, and the embedding before them
    width: int
    context_length: int | None
    has_rotary_positions: bool

    @classmethod
    def of(cls, config: Any) -> "Shape":
        text = config.get_text_config()
        rotary = any(getattr(text, name, None) for name in ("rope_parameters", "rotary_dim"))
        context = getattr(text, "max_position_embeddings", None)
        return cls(text.num_hidden_layers + 1, text.hidden_size, context, rotary)


class Anatomy:
    """Layer 0 is what enters the first block; layer i is what leaves block i, before any norm."""

    def __init__(self, model: Any) -> None:
        for adapter in getattr(model, "peft_config", {}).values():
            # These act in PEFT's own forward pass, on whole prompts, which capture goes around.
            if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
                raise StudyError(
                    "adapters that add virtual tokens, or wait for a trigger, are not supported"
                )
        self.model = model
        self.shape = Shape.of(model.config)
        self.decoder = model.get_decoder()
        stacks = [
            module
            for module in self.decoder.modules()
            if isinstance(module, nn.ModuleList) and len(module) == self.shape.n_layers - 1
        ]
        if not stacks:
            raise StudyError(f"cannot find the decoder blocks of {type(model).__name__}")
        self.blocks = stacks[0]
        self.state_bytes: int | None = None  # of one row in recurrent layers, once measured
        self._extra_outputs: int | None = None  # None if blocks return a bare tensor
        # transformers is renaming past_key_values to cache, one architecture at a time.
        parameters = inspect.signature(self.decoder.forward).parameters
        self.cache_keyword = "cache" if "cache" in parameters else "past_key_values"

    @property
    def device(self) -> torch.device:
        device: torch.device = self.model.device
        return device if device.type != "meta" else torch.device("cpu")

    @contextmanager
    def hooked(self, hooks: Mapping[int, Hook]) -> Iterator[None]:
        """Hooks go first in line, so that what transformers records includes their changes."""
        with ExitStack() as stack:
            for layer, hook in hooks.items():
                if layer == 0:
                    handle = self.blocks[0].register_forward_pre_hook(
                        _before_block(hook), prepend=True, with_kwargs=True
                    )
                else:
                    handle = self.blocks[layer - 1].register_forward_hook(
                        self._after_block(hook), prepend=True
                    )
                stack.enter_context(handle)
            yield

    def _after_block(self, hook: Hook) -> Callable[..., Any]:
        def call(block: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
            if isinstance(output, Tensor):
                return hook(output)
            self._extra_outputs = len(output) - 1
            changed = hook(output[0])
            return None if changed is None else (changed, *output[1:])

        return call

    @contextmanager
    def skipping_to(self, layer: int) -> Iterator[None]:
        """Blocks up to `layer` hand their input on, for a hook there to replace.

        A hooked pass must have come first, to show what a block returns.
        """

        def hand_on(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            extra = self._extra_outputs
            return hidden_states if extra is None else (hidden_states, *[None] * extra)

        with ExitStack() as stack:
            for attributes in map(vars, self.blocks[:layer]):
                if "forward" in attributes:  # accelerate's wrapper
                    stack.callback(attributes.update, forward=attributes["forward"])
                else:
                    stack.callback(attributes.pop, "forward")
                attributes["forward"] = hand_on
            yield


def _before_block(hook: Hook) -> Callable[..., Any]:
    def call(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        changed = hook(args[0] if args else kwargs["hidden_states"])
        if changed is None:
            return None
        return (
            ((changed, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": changed})
        )

    return call
