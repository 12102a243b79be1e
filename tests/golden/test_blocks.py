"""Each type of a GGUF's tensors: against `gguf`'s dequantizers, on three shards, and against its bits."""

import hashlib
import re

import pytest
import torch

from lockstep.kernels.blocks import BlockType
from lockstep.kernels.reference import ReferenceOps
from tests.golden.test_golden import assert_golden
from tests.golden.test_quantized import IDS, logits_of
from tests.support.families import write_family
from tests.support.gguf_blocks import dequantized, write_blocks_model
from tests.support.gguf_families import converted, write_parts
from tests.support.gguf_files import quantized
from tests.support.local_model import our_logits, their_logits

FILES = {type.name: {"types": {"": type.name}, "tied": bool(type % 2)} for type in BlockType} | {
    "mixed": {
        "types": {"attn_v|embd": "Q6_K", "0.attn_k": "Q8_0", "0.ffn_up": "IQ4_XS", "down": "Q3_K", "": "Q4_K"},
        "tied": True,
        "hidden": 512,
    },
    "with-floats": {"types": {"embd|attn_q": "F16", "attn_k|ffn_gate": "F32", "output": "BF16", "": "Q5_0"}},
    "experts": {"types": {"0.ffn_up": "Q5_K", "down": "MXFP4", "": "Q4_K"}, "family": "mixtral"},
}
# With permuted columns, a table for the layers, modules that transformers fuses, and experts with biases.
FAMILIES = {
    "qwen3_5_moe_text": {"moe_intermediate_size": 64},
    "qwen3_next": {},
    "gemma4_text-shared-kv": {"hidden_size_per_layer_input": 40, "intermediate_size": 64},
    "granitemoehybrid-experts": {},
    "gpt_oss": {"intermediate_size": 96},
}
KINDS = {"attn_v|ffn_up|attn_gate": "Q5_1", "embd": "Q8_0", "down_exps": "MXFP4", "": "Q5_0"}


@pytest.mark.parametrize("name", FILES)
def test_matches_its_dequantized_weights_with_the_stored_bits_on_one_shard_and_three(tmp_path, name):
    path, twin = write_blocks_model(tmp_path, **FILES[name])
    assert_served(name, path, their_logits(twin, IDS))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_whose_neighbouring_matrices_all_differ_in_type(tmp_path, family):
    folder = write_family(tmp_path / "model", family, **FAMILIES[family])
    architecture, keys, floats = converted(folder)
    blocks = {
        name: quantized(values, next(kind for pattern, kind in KINDS.items() if re.search(pattern, name)))
        for name, values in floats.items()
        if values.ndim > 1 and values.shape[-1] % 32 == 0 and not re.search("gate_inp.w|bias", name)
    }
    path = write_parts(folder, tmp_path / "blocks.gguf", architecture, keys, floats | blocks)
    floats |= {name: dequantized(tensor) for name, tensor in blocks.items()}
    twin = write_parts(folder, tmp_path / "floats.gguf", architecture, keys, floats)
    assert_served(family, path, our_logits(twin, IDS))


def assert_served(name, path, expected):
    # The reference multiplies in floats, so it shows that the weights are read exactly. The kernels round activations.
    torch.testing.assert_close(logits_of(path, backend=ReferenceOps), expected, atol=1e-3, rtol=0)
    logits = logits_of(path)
    assert (logits - expected).norm(dim=1).median() < 0.05 * expected.norm(dim=1).median()
    assert torch.equal(logits_of(path, shards=3), logits)
    assert_golden(f"gguf-{name}", {"logits": hashlib.sha256(logits.numpy().tobytes()).hexdigest()[:16]})
