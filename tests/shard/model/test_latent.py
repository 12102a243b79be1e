"""Latent attention, beyond what every family is tested for."""

import json
import shutil

import pytest
import torch

from lockstep.proto.runtime.errors import StartupError
from tests.support.checkpoints import edit_config, read_tensors, write_tensors
from tests.support.families import write_family
from tests.support.local_model import our_logits, random_ids, read_config, their_logits

IDS = random_ids(40)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("latent"), "youtu", q_lora_rank=64, v_head_dim=32)


@pytest.mark.parametrize(
    ("settings", "bound"),
    [
        ({"kv_dtype": torch.float8_e4m3fn}, 0.08),
        ({"quantize": "fp8"}, 0.2),
        ({"quantize": "int8", "arithmetic": None}, 0.08),
        ({"quantize": "int4", "arithmetic": None}, 0.3),
    ],
    ids=["fp8 cache", "fp8", "int8", "int4"],
)
def test_quantized_it_stays_close_and_has_the_same_bits_on_uneven_shards(dense, settings, bound):
    logits = our_logits(dense, IDS, **settings)
    assert 0 < (logits - their_logits(dense, IDS)).abs().mean() < bound
    assert torch.equal(our_logits(dense, IDS, 4, **settings), logits)


def test_mistral_4s_softmax_in_groups_and_its_experts_stacked_in_fp8(tmp_path):
    folder = write_family(tmp_path / "model", "mistral4", n_group=4, topk_group=2)
    plain, wide = shutil.copytree(folder, tmp_path / "dequantized"), read_tensors(folder)
    narrow = dict(wide)
    for name in [name for name, tensor in wide.items() if tensor.dim() == 3]:
        scales = torch.arange(8, 16).view(8, 1, 1) / 8
        narrow |= {name: wide[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        wide[name] = narrow[name].float() * scales
    assert len(narrow) == len(wide) + 4
    write_tensors(folder, narrow)
    write_tensors(plain, wide)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": None})
    torch.testing.assert_close(our_logits(folder, IDS), their_logits(plain, IDS), atol=2e-3, rtol=0)


def test_kimis_types_are_deepseek_v3(tmp_path):
    folder = write_family(tmp_path, "deepseek_v3")
    logits = our_logits(folder, IDS)
    edit_config(folder, model_type="kimi_k2")
    assert torch.equal(our_logits(folder, IDS), logits)

    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": text}))
    write_tensors(folder, {f"language_model.{name}": each for name, each in read_tensors(folder).items()})
    assert torch.equal(our_logits(folder, IDS), logits)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "deepseek_v32", "kv_lora_rank": 512}, "'deepseek_v32' has DeepSeek's sparse indexer"),
        ({"model_type": "kimi_linear", "kv_lora_rank": 512}, "'kimi_linear' has linear attention"),
        ({"model_type": "longcat_flash"}, "'longcat_flash' has double layers"),
        ({"kv_lora_rank": 1024}, "kv_lora_rank .* is 1024, but must be a multiple of 16, and at most 512"),
        ({"qk_rope_head_dim": 128}, "qk_rope_head_dim .* is 128, but must be even and at most 64"),
        ({"qk_nope_head_dim": 1024}, "qk_nope_head_dim .* is 1024, but must be a whole number from 1 to 512"),
        ({"moe_layer_freq": 2}, "moe_layer_freq is 2 .* not supported"),
        ({"scoring_func": "softmax"}, "scoring_func is .* not supported"),
    ],
)
def test_what_differs_is_refused_by_name(tmp_path, values, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v3"} | values))
    with pytest.raises(StartupError, match=message):
        read_config(tmp_path)
