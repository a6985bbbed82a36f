"""Completions under intervention, and how natural the unsteered model finds them."""

from collections.abc import Sequence

import numpy as np

from probegate.probes.arrays import Arrays, Floats
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.batching import plan_batches, shared_prefix
from probegate.probes.models.forward import Prefix, Tokens
from probegate.probes.models.generation import Decoder
from probegate.probes.models.interventions import Steerer, Trials
from probegate.probes.models.rendering import Encoded
from probegate.probes.progress import progress_bar

AUDITED_TRIALS = 3
JUDGED_TOKENS = 12


def steered_completions(decoder: Decoder, trials: Trials) -> Arrays:
    """`tokens` (padded with -1), `text`, the hook's log, and the first trials' first logits."""
    steerer = Steerer(decoder.anatomy, trials)
    tokens = np.full((len(trials), decoder.max_new_tokens), -1, dtype=np.int32)
    texts, audited = [""] * len(trials), {}
    with progress_bar("steering", len(trials), "completion") as bar:
        for chosen, outputs, logits in steerer.completions(decoder):
            for row, (trial, output) in enumerate(zip(chosen, outputs, strict=True)):
                tokens[trial, : len(output)], texts[trial] = output, decoder.text(output)
                if trial < AUDITED_TRIALS:
                    audited[trial] = logits[row].float().cpu().numpy()
            bar.update(len(chosen))
    first_logits = np.stack([audited[trial] for trial in sorted(audited)])
    return {"tokens": tokens, "text": np.array(texts), "first_logits": first_logits} | steerer.log


def surprise(anatomy: Anatomy, prompts: Sequence[Encoded], completions: Sequence[Tokens]) -> Floats:
    """How far, in nats, a completion's median token lies below the unsteered model's favourite.

    The first token is left out: a real flip is surprising there, and natural from then on.
    """
    judged = [tuple(tokens[:JUDGED_TOKENS]) for tokens in completions]
    sequences = [prompt.ids + tokens[:-1] for prompt, tokens in zip(prompts, judged, strict=True)]
    prefix = Prefix(anatomy, shared_prefix(prompts))
    gaps = np.zeros(len(prompts))
    for rows in plan_batches(anatomy, list(map(len, sequences)), len(prefix.ids)):
        batch, rest = prefix.start([sequences[row] for row in rows], room=0)
        all_logits = batch.feed(rest, logits=max(len(judged[row]) for row in rows))
        for row, logits in zip(rows, all_logits, strict=True):
            if later := list(judged[row][1:]):
                ending = logits[-len(later) :].float()
                gaps[row] = (ending.amax(dim=1) - ending[range(len(later)), later]).quantile(0.5)
    return gaps
