"""A float16 cache saturates. A model that could reach that is told so at start-up, and the remedy works."""

import pytest
import torch

from lockstep.shard.model.kv_range import kv_bounds
from lockstep.shard.model.partition import Partition
from tests.support.checkpoints import read_tensors, write_checkpoint, write_tensors
from tests.support.local_model import random_ids, read_config, their_logits
from tests.support.server import Server

LAYER = "model.layers.1"


def bounds_of(folder):
    return kv_bounds(Partition(read_config(folder)), folder)


def test_the_bound_is_what_the_worst_input_reaches(tmp_path):
    folder = write_checkpoint(tmp_path, vocab_size=300)
    tensors = read_tensors(folder)
    weight, gains = (tensors[f"{LAYER}.{name}.weight"].float() for name in ("self_attn.v_proj", "input_layernorm"))
    worst_inputs = torch.nn.functional.rms_norm(weight * gains, gains.shape, gains)
    reached = (worst_inputs @ weight.T).max()
    assert bounds_of(folder)[f"{LAYER}.self_attn.v_proj"] == pytest.approx(float(reached), rel=1e-4)


@pytest.mark.parametrize(("module", "too_large"), [("k_proj", False), ("k_norm", True)])
def test_normed_keys_follow_their_norm_alone(tmp_path, module, too_large):
    tensors = read_tensors(write_checkpoint(tmp_path, "qwen3", vocab_size=300))
    tensors[f"{LAYER}.self_attn.{module}.weight"] *= 2**15
    write_tensors(tmp_path, tensors)
    assert (max(bounds_of(tmp_path).values()) > 65504) == too_large


def test_a_real_model_is_far_from_the_limit(real_model):
    assert max(bounds_of(real_model).values()) < 65504 / 10


def test_huge_values_get_a_warning_whose_remedy_gives_the_right_answer(tmp_path):
    folder = write_checkpoint(tmp_path, vocab_size=300)
    tensors = read_tensors(folder)
    tensors[f"{LAYER}.self_attn.v_proj.weight"] *= 2**15
    tensors[f"{LAYER}.self_attn.o_proj.weight"] /= 2**15
    write_tensors(folder, tensors)
    ids = random_ids(60)
    with Server(folder) as server:
        assert f"{LAYER}.self_attn.v_proj can give values" in server.wait_for_log("pass --kv-cache-dtype float32")
    with Server(folder, "--kv-cache-dtype", "float32") as server:
        body = {"prompt": ids.tolist(), "echo": True, "logprobs": 0, "max_tokens": 0}
        ours = server.post("/v1/completions", body).json()["choices"][0]["logprobs"]["token_logprobs"][1:]
        assert "can give values" not in server.log()
    theirs = their_logits(folder, ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    torch.testing.assert_close(torch.tensor(ours), theirs, atol=5e-3, rtol=0)
