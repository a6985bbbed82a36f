from pathlib import Path

import probegate
from benchmarks import inputs
from probegate.probes.labels.behaviours import resolve_behaviour
from probegate.probes.models.anatomy import Anatomy
from probegate.probes.models.generation import Decoder
from probegate.probes.models.rendering import Renderer
from probegate.probes.study.template import Template

TOKENS = 128
BASELINE_PROMPTS = 48


def test_labels(versus, shared_data):
    model, tokenizer = inputs.small_model()
    prompts = inputs.alpaca_prompts(shared_data, inputs.by_device(BASELINE_PROMPTS, 2000))

    def ours():
        encoded = Renderer(tokenizer, Template()).encode(
            list(map(inputs.as_chat, prompts)), "last", prompts
        )
        decoder = Decoder(
            Anatomy(model), tokenizer, TOKENS, resolve_behaviour("refusal", Path()).is_settled
        )
        found = {
            row: decoder.text(tokens)
            for rows, outputs, _ in decoder.complete(encoded)
            for row, tokens in zip(rows, outputs, strict=True)
        }
        return probegate.label_refusals([found[row] for row in range(len(prompts))])

    def generate():
        texts = []
        for batch in inputs.padded_batches(model, tokenizer, prompts[:BASELINE_PROMPTS]):
            output = model.generate(**batch, max_new_tokens=TOKENS, do_sample=False)
            texts += tokenizer.batch_decode(
                output[:, batch.input_ids.shape[1] :], skip_special_tokens=True
            )
        return probegate.label_refusals(texts)

    scale = len(prompts) / BASELINE_PROMPTS
    labels, expected = versus(ours, generate, inputs.by_device(3, 40), scale)
    assert labels[:BASELINE_PROMPTS] == expected
