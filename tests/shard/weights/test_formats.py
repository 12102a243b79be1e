"""Each quantized form against transformers on its dequantized weights, and at several shard counts against itself."""

import shutil

import pytest
import torch

from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.model.model import Blueprint
from lockstep.shard.weights.sources import MatrixSource
from tests.support.checkpoints import edit_config, read_tensors, write_checkpoint, write_tensors
from tests.support.local_model import our_logits, random_ids, read_config, their_logits

IDS = random_ids(40)
FP8 = torch.float8_e4m3fn
SIZES = {"vocab_size": 300, "hidden_size": 192, "intermediate_size": 288, "torch_dtype": "float32"}


def compressed_tensors(strategy, targets=("Linear",), ignore=("lm_head", "re:.*gate$"), **weights):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy, **weights}
    group = {"targets": list(targets), "weights": weights, "input_activations": {"num_bits": 8, "dynamic": True}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": list(ignore)}


BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["model.layers.0.mlp.gate"]}
# The config, the scales' shape and their name.
PUBLISHED = {
    "scalar": ({"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}, "[]", "scale"),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "modules_to_not_convert": None}, "[rows, 1]", "scale"),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head*"]}, "[]", "scale"),
    "blocks": (BLOCKS, "blocks", "scale_inv"),
    "compressed-tensor": (compressed_tensors("tensor"), "[1]", "scale"),
    "compressed-channel": (compressed_tensors("channel"), "[rows, 1]", "scale"),
    "compressed-block": (compressed_tensors("block", block_structure=[128, 128]), "blocks", "scale"),
}


def is_projection(name, tensor):
    return tensor.dim() == 2 and ".layers." in name and not name.endswith(".gate.weight")


def publish(folder, form, chosen=is_projection):
    """Turn a checkpoint into an fp8 one. Returns a copy that holds the dequantized weights."""
    config, shape, suffix = PUBLISHED[form]
    plain = shutil.copytree(folder, folder.with_name("dequantized"))
    narrow, wide, generator = read_tensors(folder), read_tensors(folder), torch.Generator().manual_seed(0)
    for name, weight in wide.items():
        if not chosen(name, weight):
            continue
        rows, columns = weight.shape
        grid = {"blocks": (-(-rows // 128), -(-columns // 128)), "[rows, 1]": (rows, 1)}.get(shape, (1, 1))
        # Far apart, so that taking a neighbour's scale shows.
        scales = (weight.abs().max() / 400 * (1 + 7 * torch.rand(grid, generator=generator))).bfloat16()
        spread = scales.float()
        if shape == "blocks":
            spread = spread.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        narrow[name] = (weight / spread).to(FP8)
        narrow[f"{name}_{suffix}"] = scales.view({"[]": (), "[1]": (1,)}.get(shape, grid))
        narrow[name.replace("weight", "input_scale")] = torch.tensor(123.0)
        wide[name] = narrow[name].float() * spread
    write_tensors(folder, narrow, files=3)
    write_tensors(plain, wide)
    edit_config(folder, quantization_config=config)
    return plain


def round_rows(weight, scheme):
    scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-20) / {"int8": 127, "fp8": 448}[scheme]
    return ((weight / scales).round() if scheme == "int8" else (weight / scales).to(FP8).float()) * scales


def assert_matches(folder, plain, **settings):
    logits = our_logits(folder, IDS, **settings)
    torch.testing.assert_close(logits, their_logits(plain, IDS), atol=1e-3, rtol=0)
    for shards in (2, 3, 4):
        assert torch.equal(our_logits(folder, IDS, shards, **settings), logits)


def narrow_modules(folder, **settings):
    matrices = [each for each in Blueprint(read_config(folder, **settings)).sources if isinstance(each, MatrixSource)]
    return {part.module for matrix in matrices if matrix.format.dtype == FP8 for part in matrix.parts}


@pytest.fixture
def llama(tmp_path):
    return write_checkpoint(tmp_path / "model", **SIZES)


@pytest.mark.parametrize("scheme", ["int8", "fp8"])
@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("qwen2", True), ("mixtral", False)])
def test_quantizing_at_load(tmp_path, family, tied, scheme):
    folder = write_checkpoint(tmp_path / "model", family, tie_word_embeddings=tied, **SIZES)
    plain, tensors = shutil.copytree(folder, tmp_path / "dequantized"), read_tensors(folder)
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    narrow = [name for name, tensor in tensors.items() if is_projection(name, tensor) or name == "lm_head.weight"]
    write_tensors(plain, tensors | {name: round_rows(tensors[name], scheme) for name in narrow})
    edit_config(plain, tie_word_embeddings=False)
    assert_matches(folder, plain, quantize=scheme)


@pytest.mark.parametrize("form", PUBLISHED)
def test_published_fp8_stays_narrow_and_matches_its_dequantized_weights(llama, form):
    assert_matches(llama, publish(llama, form))
    assert len(narrow_modules(llama)) == 2 * 7


@pytest.mark.parametrize(("family", "form"), [("qwen3_moe", "blocks"), ("mixtral", "compressed-tensor")])
def test_published_fp8_experts(tmp_path, family, form):
    folder = write_checkpoint(tmp_path / "model", family, **SIZES)
    assert_matches(folder, publish(folder, form))


def test_modules_that_a_checkpoint_leaves_wide(llama):
    wide = ("model.layers.0.mlp.down_proj", "model.layers.1.self_attn.k_proj")
    plain = publish(llama, "blocks", lambda name, tensor: tensor.dim() == 2 and not name.startswith(wide))
    # The embedding, the head, and the queries and values beside the wide keys are stored narrow and must be widened.
    assert_matches(llama, plain)
    assert len(narrow_modules(llama)) == 2 * 7 - 4


def test_targets_choose_modules_for_a_plan_without_weights(llama):
    (llama / "model.safetensors").unlink()
    edit_config(llama, quantization_config=compressed_tensors("tensor", [r"re:.*mlp\."], [r"re:model\.layers\.0"]))
    assert narrow_modules(llama) == {f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")}


def test_quantize_on_an_fp8_checkpoint_takes_only_what_is_still_wide(llama):
    plain = publish(llama, "blocks")
    tensors = read_tensors(plain)
    write_tensors(plain, tensors | {"lm_head.weight": round_rows(tensors["lm_head.weight"], "fp8")})
    assert_matches(llama, plain, quantize="fp8")
    with pytest.raises(StartupError, match="already quantized to fp8"):
        read_config(llama, quantize="int8")


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        (None, r"k_proj\.weight is fp8, but .* neither .*k_proj\.weight_scale nor"),
        (torch.ones(2, 2), r"k_proj\.weight_scale are shaped \[2, 2\]"),
        (torch.tensor(torch.nan), r"k_proj\.weight_scale holds values that are not finite"),
    ],
)
def test_a_missing_or_unusable_scale_is_an_error(llama, scale, message):
    publish(llama, "scalar")
    tensors = read_tensors(llama) | {"model.layers.1.self_attn.k_proj.weight_scale": scale}
    write_tensors(llama, {name: tensor for name, tensor in tensors.items() if tensor is not None})
    with pytest.raises(StartupError, match=message):
        our_logits(llama, IDS)


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_a_nan_among_published_weights_is_refused(llama, code):
    publish(llama, "blocks")
    tensors = read_tensors(llama)
    tensors["model.layers.1.mlp.down_proj.weight"].view(torch.uint8)[7, 7] = code
    write_tensors(llama, tensors)
    with pytest.raises(StartupError, match=r"down_proj\.weight holds values that are not finite"):
        our_logits(llama, IDS)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "awq", "version": "gemv"}, "awq gemv"),
        ({"quant_method": "gptq", "bits": 8}, "gptq at 8 bits"),
        ({"quant_method": "exl2"}, "exl2"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "modelopt W4A8_AWQ"),
        (compressed_tensors("group", type="int", num_bits=3), "compressed-tensors int3 by group"),
        (compressed_tensors("tensor") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, ".* sparse-24-bitmask"),
    ],
)
def test_other_schemes_are_refused_by_name(llama, config, name):
    with pytest.raises(StartupError, match=f"quantized with {name}, which is not supported"):
        read_config(llama, config_overrides={"quantization_config": config})
