"""Mamba-2 hybrids as they are published, and at every shard count that cuts a group of heads."""

import math

import pytest
import torch

from lockstep.kernels.reference import ReferenceOps
from tests.shard.weights.test_published import MODELOPT, PROJECTIONS, Layout, publish
from tests.support.checkpoints import edit_config, read_tensors, write_tensors
from tests.support.families import write_family
from tests.support.local_model import our_logits, random_ids, their_logits

IDS = random_ids(70)
TOLERANCE = 1e-3


@pytest.fixture(scope="module")
def nemotron(tmp_path_factory):
    """With a real model's small steps, so that a state remembers the whole prompt, and NVIDIA's own config keys."""
    pattern = "MM*--M"
    folder = write_family(tmp_path_factory.mktemp("nemotron"), "nemotron_h", hybrid_override_pattern=pattern)
    shifts = {"dt_bias": -5, "A_log": 2}
    tensors = {name: each + shifts.get(name.rpartition(".")[2], 0) for name, each in read_tensors(folder).items()}
    write_tensors(folder, {name.replace("model.", "backbone."): each for name, each in tensors.items()})
    published = {"hybrid_override_pattern": pattern, "num_hidden_layers": 6, "time_step_limit": [0.0, math.inf]}
    edit_config(folder, drop=["layers_block_type"], **published)
    return folder


def test_a_published_nemotron_matches_transformers_on_any_number_of_shards(nemotron):
    logits = our_logits(nemotron, IDS)
    torch.testing.assert_close(logits, their_logits(nemotron, IDS), atol=TOLERANCE, rtol=0)
    for shards in (2, 4, 5, 6):
        assert torch.equal(our_logits(nemotron, IDS, shards), logits)


def test_the_states_weigh_enough_to_show_a_fault(nemotron):
    moved = our_logits(nemotron, IDS, config_overrides={"time_step_limit": [0.0, 0.0]}) - our_logits(nemotron, IDS)
    assert moved.abs().max() > 100 * TOLERANCE


def test_other_spellings_and_an_mtp_layer_leave_the_same_model(nemotron, tmp_path):
    (tmp_path / "config.json").write_text((nemotron / "config.json").read_text())
    kinds = ["mamba", "mamba", "attention", "mlp", "mlp", "mamba"]
    edit_config(tmp_path, drop=["hybrid_override_pattern"], layers_block_type=kinds, num_nextn_predict_layers=1)
    tensors = read_tensors(nemotron) | {"mtp.layers.0.mixer.q_proj.weight": torch.ones(3, 3)}
    write_tensors(tmp_path, {name.replace("backbone.", "model."): each for name, each in tensors.items()})
    assert torch.equal(our_logits(tmp_path, IDS), our_logits(nemotron, IDS))


@pytest.mark.parametrize(("algorithm", "form"), [("FP8", "fp8-tensor"), ("NVFP4", "nvfp4-modelopt")])
def test_nvidias_quantized_checkpoints_match_their_dequantized_weights(tmp_path, algorithm, form):
    modules = PROJECTIONS if algorithm == "FP8" else "experts|in_proj"  # the others' rows are not whole groups
    layout = Layout("nemotron_h-experts", MODELOPT | {"quant_algo": algorithm}, {modules: form})
    plain = publish(folder := tmp_path / "model", layout)
    logits = our_logits(folder, IDS[:20], 3, backend=ReferenceOps, arithmetic=None)
    torch.testing.assert_close(logits, their_logits(plain, IDS[:20]), atol=2e-3, rtol=0)
