import hashlib

import numpy as np
import pytest
import torch

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import BatchLimits, ModelSettings
from lockstep.shard.model.rope import fill_rotary_table
from lockstep.shard.planning.planner import make_planner
from tests.shard.harness import settings_for
from tests.support.checkpoints import edit_config, write_checkpoint
from tests.support.local_model import our_logits, random_ids, read_config, their_logits

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SPELLINGS = {
    "null": {"rope_scaling": None},
    "default": {"rope_scaling": {"rope_type": "default"}},
    "linear-type": {"rope_scaling": {"type": "linear", "factor": 4}},
    "linear-rope-type": {"rope_scaling": {"rope_type": "linear", "factor": 2.5}},
    "linear-both": {"rope_scaling": {"type": "linear", "rope_type": "linear", "factor": 2.5}},
    "dynamic": {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "llama3": {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}},
    "llama3-parameters": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64, "rope_theta": 5e5}},
    "plain-parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}, "rope_scaling": None},
    "yarn": {"rope_scaling": YARN},
    "yarn-no-original": {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}},
    "yarn-tuned": {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 0.9}},
    "yarn-mscale": {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}},
}
PUBLISHED = {
    "codellama": {"rope_theta": 1e6},
    "llama-3.1": {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}},
    "qwen-2.5": {"rope_theta": 1e6, "rope_scaling": YARN | {"original_max_position_embeddings": 32768}},
}


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path, vocab_size=300, max_position_embeddings=256)


def rotary_table(rope, positions, dim=128):
    table = torch.empty(positions, dim)
    fill_rotary_table(rope, table)
    return table


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_matches_transformers(folder, name):
    edit_config(folder, **SPELLINGS[name])
    ids = random_ids(150)
    torch.testing.assert_close(our_logits(folder, ids), their_logits(folder, ids), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_settings_at_their_full_length(folder, name):
    from transformers import AutoConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    edit_config(folder, head_dim=128, max_position_embeddings=131072, **PUBLISHED[name])
    rope, theirs = read_config(folder).layers[0].mixer.rope, LlamaRotaryEmbedding(AutoConfig.from_pretrained(folder))
    np.testing.assert_allclose(rope.frequencies(128), theirs.inv_freq.numpy(), rtol=2e-6)
    assert rope.amplitude() == pytest.approx(theirs.attention_scaling, rel=1e-12)

    angles = np.arange(0, 131072, 37)[:, None] * rope.frequencies(128)
    exact = np.hstack([np.cos(angles), np.sin(angles)]) * rope.amplitude()
    np.testing.assert_allclose(rotary_table(rope, 131072)[::37].numpy(), exact, atol=6.1e-8, rtol=0)


def test_the_table_has_the_same_bits_at_any_length_and_on_any_machine(folder):
    edit_config(folder, **PUBLISHED["qwen-2.5"])
    rope = read_config(folder).layers[0].mixer.rope
    table = rotary_table(rope, 5000)
    assert torch.equal(rotary_table(rope, 777), table[:777])
    # A change of this value changes every answer, so it belongs in a new release.
    assert hashlib.sha256(table.numpy().tobytes()).hexdigest()[:16] == "c23f6bf7f8afcd36"


@pytest.mark.parametrize(
    ("scaling", "positions"),
    [(None, 256), ({"type": "linear", "factor": 2}, 512), (YARN | {"factor": 8}, 512), (YARN, 256), (LLAMA3, 256)],
)
def test_the_position_limit_follows_the_scaling(folder, scaling, positions):
    config = read_config(folder, config_overrides={"rope_scaling": scaling})
    config.check_length(positions)
    with pytest.raises(StartupError, match=f"{positions} positions.*max_position_embeddings={positions + 1}"):
        config.check_length(positions + 1)


LINEAR = {"type": "linear", "factor": 4}


@pytest.mark.parametrize(
    ("stored", "overrides", "limits", "length"),
    [
        (LINEAR, {}, {}, 256),
        (LINEAR | {"type": "yarn"}, {}, {}, 256),
        (LINEAR | {"type": "dynamic"}, {}, {}, 256),
        (LINEAR | {"original_max_position_embeddings": 64}, {}, {}, 256),
        (LINEAR, {"rope_theta": 500}, {}, 256),
        (LINEAR, {"max_position_embeddings": 300}, {}, 300),
        (LINEAR, {}, {"max_input_tokens": 255}, 256),
        (LINEAR | {"original_max_position_embeddings": 256}, {}, {}, 1024),
        (LINEAR | {"type": "yarn", "original_max_position_embeddings": 128}, {}, {}, 512),
        (LINEAR, {}, {"max_total_tokens": 1000}, 1000),
        (LINEAR, {}, {"max_input_tokens": 256}, 1024),
        (None, {"rope_scaling": LINEAR}, {}, 1024),
    ],
)
def test_unset_limits_pass_the_stated_length_only_if_it_is_surely_unscaled(folder, stored, overrides, limits, length):
    edit_config(folder, rope_scaling=stored)
    model = ModelSettings(model_id="tiny", path=str(folder), config_overrides=overrides)
    assert make_planner(settings_for(model, limits=BatchLimits(**limits))).plan().capacity.max_total_tokens == length


def test_dynamic_scaling_stops_at_the_original_length(folder):
    config = read_config(folder, config_overrides={"rope_scaling": {"type": "dynamic", "factor": 4}})
    config.check_length(256)
    with pytest.raises(StartupError, match=r"dynamic rope scaling .* original 256 positions"):
        config.check_length(257)


@pytest.mark.parametrize(
    ("scaling", "named"),
    [
        ({"type": "spiral", "factor": 2}, "'spiral' is not supported"),
        ({"rope_type": "longrope"}, "long_factor .* is missing"),
        ({"type": "linear"}, r"rope_scaling\.factor .* is missing"),
        ({"type": "linear", "factor": -1}, r"rope_scaling\.factor .* is -1"),
        ({"factor": 2}, r"rope_scaling\.rope_type .* since a factor is given"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("linear", "rope_scaling .* must be an object"),
    ],
)
def test_other_scalings_are_refused_by_name(folder, scaling, named):
    edit_config(folder, rope_scaling=scaling)
    with pytest.raises(StartupError, match=named):
        read_config(folder)
