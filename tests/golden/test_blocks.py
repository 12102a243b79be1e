"""Each type of a GGUF's tensors: against `gguf`'s dequantizers, on three shards, and against its bits."""

import hashlib

import pytest
import torch

from lockstep.kernels.blocks import BlockType
from lockstep.kernels.reference import ReferenceOps
from tests.golden.test_golden import assert_golden
from tests.golden.test_quantized import IDS, logits_of
from tests.support.gguf_blocks import write_blocks_model
from tests.support.local_model import their_logits

FILES = {type.name: {"types": {"": type.name}, "tied": bool(type % 2)} for type in BlockType} | {
    "mixed": {
        "types": {"attn_v|embd": "Q6_K", "0.attn_k": "Q8_0", "0.ffn_up": "IQ4_XS", "down": "Q3_K", "": "Q4_K"},
        "tied": True,
        "hidden": 512,
    },
    "with-floats": {"types": {"embd|attn_q": "F16", "attn_k|ffn_gate": "F32", "output": "BF16", "": "Q5_0"}},
    "experts": {"types": {"0.ffn_up": "Q5_K", "down": "MXFP4", "": "Q4_K"}, "family": "mixtral"},
}


@pytest.mark.parametrize("name", FILES)
def test_matches_its_dequantized_weights_with_the_stored_bits_on_one_shard_and_three(tmp_path, name):
    path, twin = write_blocks_model(tmp_path, **FILES[name])
    expected = their_logits(twin, IDS)
    # The reference multiplies in floats, so it shows that the weights are read exactly. The kernels round activations.
    torch.testing.assert_close(logits_of(path, backend=ReferenceOps), expected, atol=1e-3, rtol=0)
    logits = logits_of(path)
    assert (logits - expected).norm(dim=1).median() < 0.05 * expected.norm(dim=1).median()
    assert torch.equal(logits_of(path, shards=3), logits)
    assert_golden(f"gguf-{name}", {"logits": hashlib.sha256(logits.numpy().tobytes()).hexdigest()[:16]})
