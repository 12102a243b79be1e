"""LFM's towers: against transformers, on three shards, and against their stored bits."""

import pytest
import torch

from lockstep.proto.runtime.errors import StartupError
from tests.golden.models import integers
from tests.golden.test_families import digest
from tests.golden.test_golden import assert_golden
from tests.support.checkpoints import read_tensors
from tests.support.lfm_vision import CELL, IMAGE, KINDS, their_inputs, write_lfm
from tests.support.local_model import read_config
from tests.support.vision import chosen, draw, our_logprobs, their_logprobs

# Each is finer than the position table one way and coarser the other.
UNITS = [draw(3 * CELL, 5 * CELL, "wide"), draw(7 * CELL, CELL, "tall")]
TEXT = [int(each) + 30 for each in integers("ids", 14)]
IDS = [*TEXT[:3], *[IMAGE] * 15, TEXT[3], *[IMAGE] * 7, *TEXT[4:]]
# Of the published checkpoint, where transformers' modules have other names.
LFM3_NAMES = ("patchifier.weight", "layers.1.self_attn.q_layernorm.weight", "layers.1.self_attn.gate_proj.weight")


@pytest.mark.parametrize("name", KINDS)
def test_matches_transformers_with_the_stored_bits_however_the_work_is_cut(tmp_path, name):
    folder = write_lfm(tmp_path, name)
    expected = chosen(their_logprobs(folder, IDS, **their_inputs(folder, name, UNITS)), IDS)
    hashes = {}
    for arithmetic, kv_cache_dtype, tolerance in (("float", "float32", 1e-3), ("integer", None, 2e-2)):
        settings = {"arithmetic": arithmetic, "kv_cache_dtype": kv_cache_dtype}
        found = our_logprobs(folder, IDS, UNITS, **settings)
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
        hashes[arithmetic] = digest(found)
    assert torch.equal(our_logprobs(folder, IDS, UNITS, 3, cuts=(11, 25), stages_at_once=1, **settings), found)
    assert_golden(name, hashes)


def test_lfm3_has_its_published_names_and_is_refused_by_a_key_that_cannot_be_served(tmp_path):
    folder = write_lfm(tmp_path, "lfm3_vl")
    assert all(any(name.endswith(each) for name in read_tensors(folder)) for each in LFM3_NAMES)
    for key, value, expected in [("conv_kernel_size", 4, "odd"), ("num_attention_heads", 8, "a multiple of 4")]:
        with pytest.raises(StartupError, match=f"vision_config.{key} .* must be .*{expected}"):
            read_config(folder, config_overrides={f"vision_config.{key}": value})
