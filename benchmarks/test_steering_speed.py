import numpy as np
import torch

from benchmarks import inputs
from probegate.probes.arrays import gathered
from probegate.probes.data.prompts import as_prompt
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.interventions import Trials
from probegate.probes.models.rendering import Renderer
from probegate.probes.steering.directions import random_directions
from probegate.probes.steering.shifts import measure_shifts
from probegate.probes.study.template import Template

LAYER, DIRECTIONS, SCALES = 15, 20, np.array([-40.0, -10, 5, 10, 40])


def test_logit_sweep(versus):
    """32 prompts x 20 directions x 5 α. The baseline runs one direction, and is scaled up."""
    model, tokenizer = inputs.small_model()
    prompts, target = inputs.bundled_prompts(32), tokenizer.encode("I")[0]
    vectors = random_directions(DIRECTIONS, model.config.hidden_size, 0)

    def ours():
        messages = [as_prompt(prompt, "") for prompt in prompts]
        encoded = Renderer(tokenizer, Template()).encode(messages, "last", prompts)
        grid = np.meshgrid(range(32), range(DIRECTIONS), SCALES, indexing="ij")
        trials = Trials(encoded, (LAYER,), "prefill", vectors, *(axis.ravel() for axis in grid))
        result = gathered(measure_shifts(Anatomy(model), trials, np.full((32, 1), target)))
        return result["log_probability"].reshape(grid[0].shape)

    @torch.inference_mode()
    def hooked_pass(scale):
        def add(module, args, hidden):
            hidden[:, -1] += float(scale) * torch.from_numpy(vectors[0]).to(hidden.device)

        with model.model.layers[LAYER - 1].register_forward_hook(add):
            batches = inputs.padded_batches(model, tokenizer, prompts)
            logits = torch.cat([model(**batch, logits_to_keep=1).logits[:, 0] for batch in batches])
        return logits.log_softmax(dim=1)[:, target].cpu().numpy()

    swept, plain = versus(
        ours, lambda: np.stack(list(map(hooked_pass, SCALES)), axis=1), target=25, scale=DIRECTIONS
    )
    error = np.abs(swept[:, 0] - plain).max()
    print(f"largest error in log-probability {error:.1e}")
    assert error < 1e-3
