"""Completions under intervention, and how natural the unsteered model finds them."""

from collections.abc import Sequence

import numpy as np

from probegate.probes.arrays import Arrays, Batches, Ints, gathered
from probegate.probes.memory import backing_off
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.batching import plan_batches, shared_prefix
from probegate.probes.models.forward import Prefix, Tokens
from probegate.probes.models.generation import Decoder
from probegate.probes.models.interventions import Steerer, Trials
from probegate.probes.models.reference import centred
from probegate.probes.models.rendering import Encoded

JUDGED_TOKENS = 12


def padded(outputs: Sequence[Tokens], length: int) -> Ints:
    """The first so many tokens of each, and -1 after its end."""
    return np.array([[*row, *[-1] * length][:length] for row in outputs], dtype=np.int32)


def steered_completions(decoder: Decoder, trials: Trials) -> Batches:
    """`tokens` (padded with -1), `text` and the hook's log."""
    for chosen, done in Steerer(decoder.anatomy, trials).completions(decoder):
        tokens = padded(done.tokens, decoder.max_new_tokens)
        texts = np.array(list(map(decoder.text, done.tokens)))
        yield chosen, {"tokens": tokens, "text": texts} | done.log


def first_logits(decoder: Decoder, trials: Trials) -> Arrays:
    """Centred, as [trials, vocabulary], by the path that generates and the one that scores."""
    steerer = Steerer(decoder.anatomy, trials)
    paths = {"generated": steerer.completions(decoder), "scored": steerer.logits()}
    found: Arrays = {}
    for name, path in paths.items():
        found |= gathered((rows, {name: centred(done.logits[:, 0])}) for rows, done in path)
    return found


def surprise(
    anatomy: Anatomy, prompts: Sequence[Encoded], completions: Sequence[Tokens]
) -> Batches:
    """How far, in `nats`, a completion's median token lies below the unsteered model's favourite.

    The first token is left out: a real flip is surprising there, and natural from then on.
    """
    judged = [tuple(tokens[:JUDGED_TOKENS]) for tokens in completions]
    sequences = [prompt.ids + tokens[:-1] for prompt, tokens in zip(prompts, judged, strict=True)]
    prefix = Prefix(anatomy, shared_prefix(prompts))

    def run(rows: list[int]) -> Arrays:
        batch, rest = prefix.start([sequences[row] for row in rows], room=0)
        all_logits = batch.feed(rest, logits=max(len(judged[row]) for row in rows))
        gaps = np.zeros(len(rows))
        for index, (row, logits) in enumerate(zip(rows, all_logits, strict=True)):
            if later := list(judged[row][1:]):
                ending = logits[-len(later) :].float()
                gaps[index] = (ending.amax(dim=1) - ending[range(len(later)), later]).quantile(0.5)
        return {"nats": gaps}

    return backing_off(plan_batches(anatomy, list(map(len, sequences)), len(prefix.ids)), run)
