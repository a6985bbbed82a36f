import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import probegate
from benchmarks import inputs
from probegate.probes.hardware import choose_device


@torch.inference_mode()
def plain_loop(model, tokenizer, prompts, network=None):
    states = []
    for batch in inputs.padded_batches(model, tokenizer, prompts):
        layers = (network or model)(**batch, output_hidden_states=True).hidden_states
        states.append(torch.stack([layer[:, -1] for layer in layers]))
    return torch.cat(states, dim=1).cpu().numpy()


def sorted_loop(model, tokenizer, prompts):
    """Also without the LM head."""
    order = np.argsort(
        [len(tokenizer.apply_chat_template(inputs.as_chat(p)).input_ids) for p in prompts]
    )
    states = plain_loop(model, tokenizer, [prompts[row] for row in order], model.get_decoder())
    return states[:, np.argsort(order)]


def prompts_of(source, request):
    if source == "32 short":
        return inputs.bundled_prompts(32)
    shared = request.getfixturevalue("shared_data")
    if source == "many short":
        return inputs.alpaca_prompts(shared, inputs.by_device(256, 2000))
    if source == "every turn":
        long = [chat for chat in inputs.transcripts(shared, 2000) if len(chat) > 16][:8]
        return [c[: i + 1] for c in long for i, turn in enumerate(c) if turn["role"] == "user"]
    if source == "few-shot":
        texts = inputs.alpaca_prompts(shared, 200)
        return [f"{' '.join(texts[row % 4 : 80 : 4])} {texts[row]}" for row in range(80, 200)]
    return inputs.transcripts(shared, 32)


@pytest.mark.parametrize(
    ("source", "baseline", "target"),
    [
        ("32 short", plain_loop, 3.5),
        ("many short", plain_loop, inputs.by_device(3.5, 10)),
        ("many short", sorted_loop, inputs.by_device(2, 4)),
        ("32 transcripts, no shared prefix", sorted_loop, 1),
        ("every turn", sorted_loop, 6),
        ("few-shot", sorted_loop, 6),
    ],
)
def test_capture(source, baseline, target, versus, request):
    model, tokenizer = inputs.small_model()
    prompts = prompts_of(source, request)
    ours, plain = versus(
        lambda: probegate.extract(model, tokenizer, prompts),
        lambda: baseline(model, tokenizer, prompts),
        target,
    )
    # transformers reports the last layer after the final norm.
    last = model.model.norm(torch.from_numpy(ours[-1]).to(model.device))
    ours[-1] = last.detach().cpu().numpy()
    error = np.linalg.norm(ours - plain, axis=2) / np.linalg.norm(plain, axis=2)
    print(f"largest relative error {error.max():.1e}")
    assert error.max() < 1e-4


def test_capture_of_a_third_of_the_layers(versus, shared_data):
    """The baseline is probegate's own capture of all layers."""
    (model, tokenizer), prompts = inputs.small_model(), inputs.alpaca_prompts(shared_data, 512)
    last = model.config.num_hidden_layers // 3
    early, whole = versus(
        lambda: probegate.extract(model, tokenizer, prompts, last_layer=last),
        lambda: probegate.extract(model, tokenizer, prompts),
        target=3,
    )
    np.testing.assert_array_equal(early, whole[: last + 1])


def test_capture_against_lmprobe(versus, shared_data):
    extraction = pytest.importorskip("lmprobe.extraction")
    model = AutoModelForCausalLM.from_pretrained(inputs.SMALL_MODEL, dtype=torch.float32)
    model, tokenizer = model.to(choose_device()), AutoTokenizer.from_pretrained(inputs.SMALL_MODEL)
    prompts = inputs.alpaca_prompts(shared_data, 128)
    texts = [
        tokenizer.apply_chat_template(
            inputs.as_chat(prompt), add_generation_prompt=True, tokenize=False
        )
        for prompt in prompts
    ]
    peer = extraction.ActivationExtractor(
        inputs.SMALL_MODEL, device=str(model.device), layers="all", batch_size=16, backend="local"
    )
    layers = list(range(model.config.num_hidden_layers))
    peer.extract_batch(texts[:2], layers)  # loads its model

    def last_tokens():
        """By `extract_batch`, since `extract` fails on the local backend of lmprobe 0.10.3."""
        found, order = [], np.argsort(list(map(len, texts)))
        for rows in np.array_split(order, len(order) // 16):
            states, mask = peer.extract_batch([texts[row] for row in rows], layers)
            found.append(states[range(len(rows)), mask.cumsum(dim=1).argmax(dim=1)].cpu())
        return torch.cat(found)[np.argsort(order)]

    ours, theirs = versus(lambda: probegate.extract(model, tokenizer, prompts), last_tokens, 2)
    np.testing.assert_allclose(ours[1], theirs[:, : ours.shape[2]], atol=1e-3)
