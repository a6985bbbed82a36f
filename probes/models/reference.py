"""Slow, plain passes that share no code with the fast ones, to audit those against."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from probegate.probes.arrays import Arrays, Floats
from probegate.probes.deferred import Tensor, torch
from probegate.probes.models.anatomy import Anatomy, stream_of
from probegate.probes.models.interventions import Trials
from probegate.probes.models.rendering import Encoded
from probegate.probes.study.sites import Component

_NOISE_MULTIPLE = 4
_ALLOWED_RANGE = (1e-3, 0.25)  # recurrent layers have several kernels, which round differently


def reference_capture(
    anatomy: Anatomy, prompts: Sequence[Encoded], component: Component = "residual"
) -> Arrays:
    """`plain` and `jittered` activations [layers, prompts, width] and next-token logits."""

    def passes(name: str) -> Arrays:
        states, logits = zip(*(_plain_pass(anatomy, p, component) for p in prompts), strict=True)
        return {name: np.stack(states, axis=1), f"{name}_logits": np.stack(logits)}

    plain = passes("plain")
    with jittering(anatomy):
        return plain | passes("jittered")


def jittering(anatomy: Anatomy) -> torch.utils.hooks.RemovableHandle:
    """Within this, each embedding value is moved by one rounding step of the model's dtype.

    How far a result moves is the noise that any two correct implementations may differ by.
    """
    generator = torch.Generator().manual_seed(0)

    def jitter(module: Any, args: Any, embedded: Tensor) -> Tensor:
        signs = torch.randint(2, embedded.shape, generator=generator).to(embedded.device) * 2 - 1
        return (embedded.float() * (1 + signs * torch.finfo(embedded.dtype).eps)).to(embedded)

    handle: torch.utils.hooks.RemovableHandle = (
        anatomy.model.get_input_embeddings().register_forward_hook(jitter)
    )
    return handle


def centred(logits: Tensor) -> Floats:
    """Logits are compared without their common offset, which can dwarf them and means nothing."""
    values = logits.float()
    return np.asarray((values - values.mean(dim=-1, keepdim=True)).cpu())


def allowed_error(jittered: Floats, plain: Floats) -> Floats:
    """A multiple of the measured noise. Beyond the cap, a wrong token could pass for noise."""
    return np.clip(_NOISE_MULTIPLE * relative_error(jittered, plain), *_ALLOWED_RANGE)


def relative_error(values: Floats, truth: Floats) -> Floats:
    """The largest over rows, for arrays of [..., rows, width]."""
    size = np.maximum(np.linalg.norm(truth, axis=-1), 1e-20)
    return np.asarray((np.linalg.norm(values - truth, axis=-1) / size).max(axis=-1))


def _plain_pass(anatomy: Anatomy, prompt: Encoded, component: Component) -> tuple[Floats, Floats]:
    states: list[Tensor] = []
    modules, scale = list(anatomy.blocks), 1.0
    if component != "residual":
        modules, scale = [each[component] for each in anatomy.components], anatomy.component_scale

    def enter(module: Any, args: Any, kwargs: Any) -> None:
        states.append(stream_of(args[0] if args else kwargs["hidden_states"]).clone())

    def keep(module: Any, args: Any, output: Any) -> None:
        states.append(scale * stream_of(output))

    ids = torch.tensor([prompt.ids], device=anatomy.device)
    with torch.inference_mode(), ExitStack() as hooks:
        hooks.enter_context(anatomy.blocks[0].register_forward_pre_hook(enter, with_kwargs=True))
        for module in modules:
            hooks.enter_context(module.register_forward_hook(keep))
        output = anatomy.model(
            ids, use_cache=False, logits_to_keep=anatomy.last_logits(1, ids.shape[1])
        )
    sites = [state[0, prompt.start : prompt.stop].float().mean(dim=0).cpu() for state in states]
    return torch.stack(sites).numpy(), centred(output.logits[0, -1])


def plain_logits(
    anatomy: Anatomy, prompt: Encoded, continuation: Sequence[int], trial: Trials | None
) -> Floats:
    """[1 + continuation, vocabulary], from the prompt's last token on, under at most one trial."""
    switch = anatomy.shape.switch or 0
    if (
        0 <= (early := switch - len(prompt.ids)) < len(continuation)
    ):  # later tokens change earlier ones
        first = plain_logits(anatomy, prompt, continuation[:early], trial)
        return np.vstack([first, _one_pass(anatomy, prompt, continuation, trial)[len(first) :]])
    return _one_pass(anatomy, prompt, continuation, trial)


def _one_pass(
    anatomy: Anatomy, prompt: Encoded, continuation: Sequence[int], trial: Trials | None
) -> Floats:
    ids = torch.tensor([[*prompt.ids, *continuation]], device=anatomy.device)
    with torch.inference_mode(), ExitStack() as hooks:
        for handle in _plain_hooks(anatomy, prompt, trial) if trial else []:
            hooks.enter_context(handle)
        logits = anatomy.model(
            ids,
            use_cache=False,
            logits_to_keep=anatomy.last_logits(1 + len(continuation), ids.shape[1]),
        ).logits
    return centred(logits[0, -1 - len(continuation) :])


def _plain_hooks(
    anatomy: Anatomy, prompt: Encoded, trial: Trials
) -> Iterator[torch.utils.hooks.RemovableHandle]:
    vector = torch.tensor(trial.vectors[trial.vector[0]] * trial.scale[0], dtype=torch.float32)
    parts, is_ablation = vector.view(-1, anatomy.shape.width), trial.mode == "ablation"

    def edit(part: int, module: Any, args: Any, output: Any = None) -> Any:
        held = args if output is None else output
        hidden = held if isinstance(held, torch.Tensor) else held[0]
        whole, own = hidden.float().clone(), parts.to(hidden.device)
        values = stream_of(whole)
        site = values[:, prompt.start : prompt.stop if trial.mode == "prefill" else None]
        if is_ablation:
            values -= values @ own.T @ own
        elif trial.eraser:
            along = site @ torch.from_numpy(trial.eraser.readers[part]).to(site)
            site -= (along - float(trial.eraser.centres[part]))[..., None] * own[part]
        else:
            site += own[part]
        return whole.to(hidden) if held is hidden else (whole.to(hidden), *held[1:])

    for part, layer in enumerate(range(anatomy.shape.n_layers) if is_ablation else trial.layers):
        if layer == 0:
            yield anatomy.blocks[0].register_forward_pre_hook(partial(edit, part))
        else:
            yield anatomy.blocks[layer - 1].register_forward_hook(partial(edit, part))
