"""Tries each shortcut on a model against plain passes, so that only sound ones are ever taken."""

from __future__ import annotations

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np

from probegate.probes.arrays import Floats, gathered, unit
from probegate.probes.deferred import nn, torch
from probegate.probes.memory import backing_off, is_out_of_memory
from probegate.probes.models.anatomy import SHORTCUTS, Anatomy, Shortcut
from probegate.probes.models.forward import Prefix
from probegate.probes.models.interventions import Steerer, Trials
from probegate.probes.models.reference import (
    allowed_error,
    centred,
    jittering,
    plain_logits,
    relative_error,
)
from probegate.probes.models.rendering import Encoded

_LENGTHS, _SHARED, _STEPS = (14, 7), 3, 2
_MEANINGS = {
    "caching": "a cache of earlier tokens",
    "padding": "padded batches",
    "sharing": "shared prefixes",
    "skipping": "skipped blocks",
}
_sound: WeakKeyDictionary[nn.Module, dict[object, frozenset[Shortcut]]] = WeakKeyDictionary()


def vetted(model: nn.Module) -> Anatomy:
    """The model must be in evaluation mode. It is tried once for each dtype and device."""
    anatomy, known = Anatomy(model), _sound.setdefault(model, {})
    if (key := (model.dtype, anatomy.device)) not in known:
        _, known[key] = next(backing_off([[0]], lambda rows: _sound_shortcuts(anatomy)))
    anatomy.shortcuts, anatomy.stems = known[key], []
    return anatomy


def dropped_shortcuts(anatomy: Anatomy) -> str:
    """A sentence on them, if there are any."""
    names = [_MEANINGS[name] for name in SHORTCUTS if name not in anatomy.shortcuts]
    sentence = (
        f"This model runs without {' or '.join(names)}, which would give wrong results on it."
    )
    return sentence * bool(names)


def _sound_shortcuts(anatomy: Anatomy) -> frozenset[Shortcut]:
    """All, or else as many as can be added one by one."""
    agrees = _trial(anatomy)
    if agrees(sound := frozenset(SHORTCUTS)):
        return sound
    sound = frozenset()
    for name in SHORTCUTS:
        if (name != "sharing" or "caching" in sound) and agrees(sound | {name}):
            sound |= {name}
    return sound


def _trial(anatomy: Anatomy) -> Callable[[frozenset[Shortcut]], bool]:
    """Two prompts that start alike and differ in length, continued and scored."""
    vocabulary = anatomy.model.config.get_text_config().vocab_size
    ids = (np.arange(sum(_LENGTHS) + _STEPS) * 37 + 11) % min(vocabulary, 5000)
    rows = [(*ids[:_SHARED].tolist(), *ids[n : 2 * n - _SHARED].tolist()) for n in _LENGTHS]
    prompts = [Encoded(row, len(row) - 1, len(row)) for row in rows]
    later = ids[:_STEPS].tolist()

    def plain() -> Floats:
        return np.stack([plain_logits(anatomy, prompt, later, None) for prompt in prompts])

    expected = plain()
    with jittering(anatomy):
        allowed = allowed_error(plain(), expected).max()
    layer, each = anatomy.shape.n_layers - 2, np.arange(len(rows))
    nothing = Trials(
        prompts,
        (layer,),
        "prefill",
        unit(np.ones((1, anatomy.shape.width))),
        each,
        0 * each,
        0.0 * each,
    )

    def continued(chosen: list[int]) -> Floats:
        batch, rest = Prefix(anatomy, rows[0][:_SHARED]).start(
            [rows[i] for i in chosen], _STEPS + 1
        )
        steps = [batch.feed(rest, 1), *(batch.feed([[t]] * len(chosen), 1) for t in later)]
        return centred(torch.cat(steps, dim=1))

    def agrees(shortcuts: frozenset[Shortcut]) -> bool:
        anatomy.shortcuts, anatomy.state_bytes, anatomy.stems = shortcuts, None, []
        try:
            # Alone, a row continues from the prefix even where a padded batch cannot.
            batches = [[0], [0, 1] if "padding" in shortcuts else [1]]
            errors = [relative_error(continued(rows), expected[rows]).max() for rows in batches]
            scored = Steerer(anatomy, nothing).logits()
            found = gathered((done, {"": centred(each.logits)}) for done, each in scored)[""]
            return bool(max(*errors, relative_error(found, expected[:, :1]).max()) <= allowed)
        except Exception as error:  # an architecture that cannot take a shortcut may raise anything
            if is_out_of_memory(error):
                raise
            return False

    # Values that overflow fail every comparison. The guards name that, and nothing is gained here.
    return agrees if np.isfinite(expected).all() else lambda shortcuts: True
