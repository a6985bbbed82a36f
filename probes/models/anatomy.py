"""The one place that knows how architectures differ."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, get_args

from probegate.probes.deferred import Tensor, nn, torch
from probegate.probes.errors import StudyError
from probegate.probes.kernels import PackedWeights
from probegate.probes.models.components import find_components
from probegate.probes.study.sites import Component

# Sees the residual stream [rows, tokens, width] at one layer, and may return a replacement.
Hook = Callable[[Tensor], Tensor | None]
Shortcut = Literal["caching", "padding", "sharing", "skipping"]
SHORTCUTS: tuple[Shortcut, ...] = get_args(Shortcut)


@dataclass(frozen=True)
class Shape:
    n_layers: int  # the blocks, and the embedding before them
    width: int
    context_length: int | None
    has_rotary_positions: bool
    window: int | None = None  # beyond which attention counts the padding between tokens
    switch: int | None = None  # beyond which every token's result depends on the batch's length

    @classmethod
    def of(cls, config: Any) -> Shape:
        text = config.get_text_config()

        def given(*names: str) -> list[Any]:
            return [value for name in names if (value := getattr(text, name, None))]

        rope: dict[str, Any] = next(iter(given("rope_parameters")), {})
        switches = given("floor_scale") * len(given("attn_temperature_tuning"))
        if rope.get("rope_type") == "longrope":
            key = "original_max_position_embeddings"
            switches += [rope.get(key), *given(key)]
        return cls(
            n_layers=text.num_hidden_layers + 1,
            width=text.hidden_size,
            context_length=min(given("max_position_embeddings", "max_seq_len"), default=None),
            has_rotary_positions=bool(given("rope_parameters", "rotary_dim")),
            window=min(
                given("sliding_window", "window_size", "attention_chunk_size"), default=None
            ),
            switch=next(filter(None, switches), None),
        )


def stream_of(output: Any) -> Tensor:
    """[rows, tokens, width], from what a block takes or gives. Of Gemma 3n's, the first."""
    hidden: Tensor = output if isinstance(output, torch.Tensor) else output[0]
    return hidden[0] if hidden.ndim == 4 else hidden


def _on_stream(hook: Hook, hidden: Tensor) -> Tensor | None:
    changed = hook(stream_of(hidden))
    return changed if changed is None or hidden.ndim < 4 else torch.cat([changed[None], hidden[1:]])


class _Enough(Exception):
    pass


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
        self.blocks, self.packed = stacks[0], PackedWeights()
        self.state_bytes: int | None = None  # of one row in recurrent layers, once measured
        self.stems: list[Any] = []  # prompts that steering has computed; see `stems.stem_of`
        self._extra_outputs: int | None = None  # None if blocks return a bare tensor
        # transformers is renaming past_key_values to cache, one architecture at a time.
        parameters = inspect.signature(self.decoder.forward).parameters
        names = [name for name in ("cache", "cache_params") if name in parameters]
        self.cache_keyword = next(iter(names), "past_key_values")
        self.shortcuts = frozenset(SHORTCUTS)  # `shortcuts.vetted` keeps the sound ones

    def last_logits(self, count: int, length: int) -> int | Tensor:
        """A value for `logits_to_keep`. Given a number, layers that share keys and values would
        leave out the other tokens, and hooks there would not see them."""
        if getattr(self.model.config.get_text_config(), "num_kv_shared_layers", 0):
            return torch.arange(max(0, length - count), length)
        return count

    def allows(self, shortcut: Shortcut, length: int) -> bool:
        """On sequences that may grow to so many tokens."""
        return shortcut in self.shortcuts and length <= (self.shape.switch or length)

    @property
    def device(self) -> torch.device:
        device: torch.device = self.model.device
        return device if device.type != "meta" else torch.device("cpu")

    @contextmanager
    def hooked(self, hooks: Mapping[int, Hook]) -> Iterator[None]:
        """Hooks go first in line, so that what transformers records includes their changes."""
        with ExitStack() as stack:
            for layer, hook in hooks.items():
                hook = partial(_on_stream, hook)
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

    @contextmanager
    def watching(
        self, readers: Mapping[int, Callable[[Tensor], None]], component: Component
    ) -> Iterator[None]:
        """Shows the stream, or what one part of each block adds. Layer 0 is always the stream."""
        parts = [] if component == "residual" else self.components  # runs the model, so goes first
        with ExitStack() as stack:
            for layer, reader in readers.items():
                if component == "residual" or layer == 0:
                    stack.enter_context(self.hooked({layer: reader}))
                else:
                    module, show = parts[layer - 1][component], partial(self._show, reader)
                    stack.enter_context(module.register_forward_hook(show))
            yield

    def _show(self, reader: Callable[[Tensor], None], module: Any, args: Any, output: Any) -> None:
        reader(self.component_scale * (output if isinstance(output, torch.Tensor) else output[0]))

    @cached_property
    def components(self) -> list[dict[str, nn.Module]]:
        return find_components(self.decoder, list(self.blocks), self.component_scale, self.device)

    @property
    def component_scale(self) -> float:
        return getattr(self.model.config.get_text_config(), "residual_multiplier", 1)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Without dropout. Each module then gets its own mode back."""
        with ExitStack() as stack:
            for module in self.model.modules():
                stack.callback(setattr, module, "training", module.training)
            self.model.eval()
            yield

    def _after_block(self, hook: Hook) -> Callable[..., Any]:
        def call(block: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
            if isinstance(output, torch.Tensor):
                return hook(output)
            self._extra_outputs = len(output) - 1
            changed = hook(output[0])
            return None if changed is None else (changed, *output[1:])

        return call

    @contextmanager
    def stopping_after(self, layer: int | None) -> Iterator[None]:
        """Ends a pass, and the block of code, once other hooks have seen this layer."""

        def stop(*call: Any) -> None:
            raise _Enough

        with ExitStack() as stack:
            if layer is not None:  # the first block always runs, since its cache counts the tokens
                stack.enter_context(self.blocks[max(layer, 1) - 1].register_forward_hook(stop))
            with suppress(_Enough):
                yield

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
