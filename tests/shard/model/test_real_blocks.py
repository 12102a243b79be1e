"""Rounding the activations that meet a GGUF's blocks costs a real model next to nothing."""

from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import Tokenizer

from tests.support.gguf_blocks import dequantized
from tests.support.gguf_families import converted, write_parts
from tests.support.gguf_files import quantized
from tests.support.local_model import our_logits

KINDS = {"token_embd": "Q8_0", "attn_v": "Q8_0", "attn_output": "Q5_0", "ffn_down": "Q5_1", "ffn_up": "Q4_1"}


@pytest.mark.real
def test_perplexity_is_that_of_the_dequantized_weights_in_float32(real_model, tmp_path):
    architecture, keys, floats = converted(real_model)
    matrices = {name: values for name, values in floats.items() if values.ndim == 2}
    blocks = {name: quantized(values, KINDS.get(name.split(".")[-2], "Q4_0")) for name, values in matrices.items()}
    text = " ".join(" ".join(topics[topic] for topic in ("types", "execmodel", "class")).split())
    passages = torch.tensor(Tokenizer.from_file(f"{real_model}/tokenizer.json").encode(text).ids[:6000]).split(1000)

    def losses(name, tensors, **settings):
        path = write_parts(real_model, tmp_path / name, architecture, keys, floats | tensors)
        scored = ((our_logits(path, ids, **settings)[:-1], ids[1:]) for ids in passages)
        return torch.cat([torch.nn.functional.cross_entropy(*each, reduction="none") for each in scored])

    exact = losses("floats.gguf", {name: dequantized(tensor) for name, tensor in blocks.items()})
    excess = losses("blocks.gguf", blocks, arithmetic=None, kv_dtype=torch.int16) - exact
    assert excess.mean().expm1().abs() < 0.005  # the standard error is 0.0012
