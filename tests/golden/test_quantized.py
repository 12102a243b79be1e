"""Each published 4-bit layout, and W8A8: against its dequantized weights, on three shards, and against its bits."""

import hashlib

import pytest
import torch

from lockstep.kernels.reference import ReferenceOps
from lockstep.proto.runtime.errors import StartupError
from tests.golden.models import Model, integers, write_model
from tests.golden.test_golden import assert_golden
from tests.support.checkpoints import edit_config, read_tensors, write_tensors
from tests.support.families import write_family
from tests.support.local_model import our_logits, their_logits
from tests.support.quantized import CONFIGS, publish

IDS = integers("ids", 40).long()
K_PROJ = "model.layers.1.self_attn.k_proj"


def logits_of(folder, shards=1, **options):
    return our_logits(folder, IDS, shards, arithmetic=None, **options)


@pytest.mark.parametrize(
    ("family", "form"),
    [
        *(("llama", form) for form in CONFIGS),
        ("mixtral", "gptq-act-order"),
        ("qwen3_moe", "nvfp4-modelopt"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_matches_its_dequantized_weights_with_the_stored_bits_on_one_shard_and_three(tmp_path, family, form):
    folder = tmp_path / "model"
    write_family(folder, family, intermediate_size=96) if family == "gpt_oss" else write_model(folder, Model(family))
    expected = their_logits(publish(folder, form), IDS)
    # The reference multiplies in floats, so it shows that the weights are read exactly. The kernels round activations.
    torch.testing.assert_close(logits_of(folder, backend=ReferenceOps), expected, atol=1e-3, rtol=0)
    logits = logits_of(folder)
    assert (logits - expected).norm(dim=1).median() < 0.05 * expected.norm(dim=1).median()
    assert torch.equal(logits_of(folder, shards=3), logits)
    assert_golden(f"{family}-{form}", {"logits": hashlib.sha256(logits.numpy().tobytes()).hexdigest()[:16]})


@pytest.mark.parametrize(
    ("form", "suffix", "change", "message"),
    [
        ("awq", "scales", None, "has no tensor .*k_proj.scales"),
        ("nvfp4-modelopt", "weight_scale", None, "has no tensor .*k_proj.weight_scale;"),
        ("gptq", "qweight", lambda tensor: tensor[:-1], r"k_proj.qweight is shaped \[23, 96\]"),
        ("w4a16", "weight_packed", lambda tensor: tensor.float(), "is stored as F32, not I32"),
        ("gptq-act-order", "g_idx", torch.zeros_like, "does not put 32 inputs in each group"),
        ("gptq-act-order", "g_idx", lambda tensor: tensor.flip(0), "orders its inputs otherwise"),
        ("mxfp4-compressed", "weight_scale", lambda tensor: tensor | 255, "are not finite"),
    ],
)
def test_a_damaged_module_is_one_clear_line(tmp_path, form, suffix, change, message):
    publish(folder := write_model(tmp_path / "model", Model("llama")), form)
    tensors = read_tensors(folder)
    damaged = tensors.pop(f"{K_PROJ}.{suffix}")
    write_tensors(folder, tensors | ({f"{K_PROJ}.{suffix}": change(damaged)} if change else {}))
    with pytest.raises(StartupError, match=f"^[^\n]*{message}[^\n]*$"):
        logits_of(folder)


def test_settings_that_cannot_be_served(tmp_path):
    publish(folder := write_model(tmp_path / "model", Model("llama")), "awq")
    with pytest.raises(StartupError, match="only in integers"):
        our_logits(folder, IDS, arithmetic="float")
    with pytest.raises(StartupError, match="already quantized to awq"):
        logits_of(folder, quantize="int4")
    edit_config(folder, quantization_config=CONFIGS["awq"] | {"group_size": 24})
    with pytest.raises(StartupError, match=r"group_size .* is 24, but must be a multiple of 16"):
        logits_of(folder)
