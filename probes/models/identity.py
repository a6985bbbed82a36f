"""Tells whether a loaded model is the one that a probe was made for, whatever it is called."""

import hashlib
from typing import Any

from probegate.probes.deferred import torch


def weights_checksum(model: Any) -> str:
    """Of every row of every tensor in the decoder, rounded to bfloat16 so that float32 agrees."""
    from accelerate.utils import align_module_device  # slow to import

    sums = []
    for module in model.get_decoder().modules():
        with align_module_device(module):  # fetches offloaded weights
            for tensor in module.parameters(recurse=False):
                bits = tensor.detach().bfloat16().view(torch.int16)
                sums.append(bits.sum(dim=-1, dtype=torch.int32).cpu().numpy().tobytes())
    return hashlib.sha256(b"".join(sums)).hexdigest()


def tokenizer_checksum(tokenizer: Any) -> str:
    sample = tokenizer("Probe 42: naïve, 你好!\n", add_special_tokens=False)["input_ids"]
    return hashlib.sha256(repr((tokenizer.chat_template, sample)).encode()).hexdigest()
