"""Qwen's towers and three-axis rope: against transformers, on three shards, and against their stored bits."""

import re

import pytest
import torch

from lockstep.proto.runtime.errors import StartupError
from tests.golden.models import integers
from tests.golden.test_families import digest
from tests.golden.test_golden import assert_golden
from tests.support.checkpoints import read_tensors
from tests.support.layouts import expanded, under
from tests.support.local_model import read_config
from tests.support.quantized import publish
from tests.support.qwen_vision import CELL, END, KINDS, PAD, START, their_inputs, their_shifts, write_qwen
from tests.support.vision import chosen, draw, our_logprobs, their_logprobs

# Each is finer than the position table one way and coarser the other, and ends in parts of windows.
UNITS = [draw(3 * CELL, 5 * CELL, "wide"), draw(7 * CELL, CELL, "tall")]
TEXT = [int(each) + 20 for each in integers("ids", 14)]
IDS = [*TEXT[:3], START, *[PAD] * 15, END, TEXT[3], START, *[PAD] * 7, END, *TEXT[4:]]

BOTH, BLOCK = "{weight,bias}", "blocks.N"
ATTENTION = f"{BLOCK}.attn.{{qkv,proj}}.{BOTH}"
OLDER = ["patch_embed.proj.weight", ATTENTION, f"merger.mlp.N.{BOTH}"]
NEWER = [f"patch_embed.proj.{BOTH}", "pos_embed.weight", ATTENTION, f"{BLOCK}.{{norm1,norm2}}.{BOTH}"]
NEWER += [f"{BLOCK}.mlp.linear_fc{{1,2}}.{BOTH}", f"merger.{{norm,linear_fc1,linear_fc2}}.{BOTH}"]
PUBLISHED_NAMES = {
    "qwen2_vl": (
        "visual",
        [*OLDER, f"{{{BLOCK}.norm1,{BLOCK}.norm2,merger.ln_q,{BLOCK}.mlp.fc1,{BLOCK}.mlp.fc2}}.{BOTH}"],
    ),
    "qwen2_5_vl": (
        "visual",
        [*OLDER, f"{BLOCK}.norm{{1,2}}.weight", "merger.ln_q.weight", f"{BLOCK}.mlp.{{gate,up,down}}_proj.{BOTH}"],
    ),
    "qwen3_vl": ("model.visual", [*NEWER, f"deepstack_merger_list.N.{{norm,linear_fc1,linear_fc2}}.{BOTH}"]),
    **dict.fromkeys(("qwen3_5", "qwen4", "qwen4_exp"), ("model.visual", NEWER)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_matches_transformers_with_the_stored_bits_however_the_work_is_cut(tmp_path, kind):
    folder = write_qwen(tmp_path, kind)
    prefix, names = PUBLISHED_NAMES[kind.removesuffix("_moe")]
    stored = {re.sub(r"\.\d+\.", ".N.", name) for name in read_tensors(folder) if "visual" in name}
    assert stored == set(expanded(under(prefix, dict.fromkeys(names))))

    inputs = their_inputs(folder, IDS, UNITS)
    expected, shifts = chosen(their_logprobs(folder, IDS, **inputs), IDS), their_shifts(folder, IDS, inputs)
    hashes = {}
    for arithmetic, kv_cache_dtype, tolerance in (("float", "float32", 1e-3), ("integer", None, 2e-2)):
        settings = {"arithmetic": arithmetic, "kv_cache_dtype": kv_cache_dtype, "shifts": shifts}
        found = our_logprobs(folder, IDS, UNITS, **settings)
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
        assert torch.equal(our_logprobs(folder, IDS, UNITS, 3, cuts=(11, 25), stages_at_once=1, **settings), found)
        hashes[arithmetic] = digest(found)
    assert (our_logprobs(folder, IDS, UNITS) - expected).abs().max() > 0.1, "too dull a rope to show a fault"
    assert_golden(kind, hashes)


def test_a_quantized_checkpoint_may_leave_its_tower_as_it_was(tmp_path):
    """As Qwen's GPTQ repositories do, without a word of it in their configs."""
    folder = write_qwen(tmp_path / "model", "qwen2_5_vl", intermediate_size=128)
    plain = publish(folder, "gptq-act-order")
    inputs = their_inputs(plain, IDS, UNITS)
    found = our_logprobs(folder, IDS, UNITS, shifts=their_shifts(plain, IDS, inputs))
    torch.testing.assert_close(found, chosen(their_logprobs(plain, IDS, **inputs), IDS), atol=0.1, rtol=0)


@pytest.fixture(scope="module")
def tapped(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("qwen3_vl"), "qwen3_vl")


def test_the_axes_enter_only_the_fingerprint_of_images(tapped):
    usual, other = (
        read_config(tapped, config_overrides=each) for each in ({}, {"rope_scaling.mrope_section": [6, 3, 3]})
    )
    assert usual.digest == other.digest and usual.tower_digest != other.tower_digest


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("vision_config.deepstack_visual_indexes", [0, 1, 2, 3], "a rising list of fewer than 4"),
        ("vision_config.deepstack_visual_indexes", [1, 4], "the tower's 4 layers"),
        ("vision_config.num_position_embeddings", 50, "a square number"),
        ("vision_config.num_heads", 8, "a multiple of 4"),
        ("vision_config.out_hidden_size", 64, "hidden size, 96"),
        ("rope_scaling.mrope_section", [6, 6], "three whole numbers"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_its_key(tapped, key, value, expected):
    with pytest.raises(StartupError, match=f"{key} .* must be .*{expected}"):
        read_config(tapped, config_overrides={key: value})
