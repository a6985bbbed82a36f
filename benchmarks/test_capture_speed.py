import numpy as np
import pytest
import torch

import probegate
from benchmarks import inputs


@torch.inference_mode()
def plain_loop(model, tokenizer, prompts):
    states = [
        torch.stack(
            [layer[:, -1] for layer in model(**batch, output_hidden_states=True).hidden_states]
        )
        for batch in inputs.padded_batches(model, tokenizer, prompts)
    ]
    return torch.cat(states, dim=1).cpu().numpy()


@pytest.mark.parametrize("source", ["bundled", "alpaca"])
def test_capture(source, versus, request):
    model, tokenizer = inputs.small_model()
    if source == "bundled":
        prompts = inputs.bundled_prompts(32)
    else:
        prompts = inputs.alpaca_prompts(request.getfixturevalue("shared_data"), 256)
    ours, plain = versus(
        lambda: probegate.extract(model, tokenizer, prompts),
        lambda: plain_loop(model, tokenizer, prompts),
        target=3,
    )
    # transformers reports the last layer after the final norm.
    last = model.model.norm(torch.from_numpy(ours[-1]).to(model.device))
    ours[-1] = last.detach().cpu().numpy()
    error = np.linalg.norm(ours - plain, axis=2) / np.linalg.norm(plain, axis=2)
    print(f"largest relative error {error.max():.1e}")
    assert error.max() < 1e-4
