"""Tiny checkpoints with the tensor names and quantization configs of much-run repositories, and with wrong lists."""

import json
import re
import shutil
from typing import NamedTuple

import pytest
import torch

from lockstep.kernels.reference import ReferenceOps
from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.model.model import Blueprint
from lockstep.shard.model.weights import load_weights
from lockstep.shard.weights.loader import staging_bytes
from lockstep.shard.weights.sources import MatrixSource
from tests.golden.models import Model, integers, write_model
from tests.shard.weights.test_loader import load, tensors_in, weight_bytes
from tests.support.checkpoints import edit_config, read_tensors, write_tensors
from tests.support.families import MODELS, write_family
from tests.support.local_model import our_logits, read_config, their_logits
from tests.support.quantized import CONFIGS, compressed, random_floats, random_fp8, random_integers

IDS = integers("ids", 12).long()
INNER, OUTER = "model.language_model.", "language_model.model."  # where multimodal checkpoints have `model.`
PROJECTIONS = r"layers\..*(_proj|_qkv|_z|w[123])$"
ROUTED, DENSE_MLP = r"experts\.\d", r"mlp\.\w+_proj"
GEMMA4_MOE, QWEN35, QWEN35_MOE = "gemma4_text-experts", "qwen3_5_text", "qwen3_5_moe_text"

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
QWEN_GPTQ = GPTQ | {
    "modules_to_not_convert": [],
    "dynamic": {
        key: {}
        for key in ("lm_head", f"{INNER}embed_tokens", "-:.*attn.*", "-:.*shared_expert.*", "-:.*mtp.*", "-:.*visual.*")
    },
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
QWEN_FP8 = FP8 | {"modules_to_not_convert": ["lm_head", "model.embed_tokens", f"{INNER}layers.0.mlp.gate", "mtp.fc"]}
MISTRAL_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
W4A16 = compressed("pack-quantized", group_size=128, symmetric=True)
FP8_DYNAMIC = compressed("float-quantized", num_bits=8, type="float", strategy="channel")
NVFP4, MODELOPT = CONFIGS["nvfp4-compressed"], {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MIXED = MODELOPT | {
    "quant_algo": "MIXED_PRECISION",
    "ignore": ["mtp*"],
    "quantized_layers": {
        **{f"{INNER}layers.0.linear_attn.{name}": {"quant_algo": "FP8"} for name in ("in_proj_qkv", "in_proj_z")},
        f"{INNER}layers.0.linear_attn.out_proj": {"quant_algo": "FP8"},
        **{f"{INNER}layers.1.self_attn.{name}_proj": {"quant_algo": "FP8"} for name in "qkvo"},
        **{
            f"{INNER}layers.{layer}.mlp.{name}_proj": {"quant_algo": "W4A16_NVFP4", "group_size": 16}
            for layer in (0, 1)
            for name in ("gate", "up", "down")
        },
        "lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
    },
}


class Layout(NamedTuple):
    family: str
    config: dict
    forms: dict  # by the first pattern that a module's name has
    wrapper: tuple | None = None  # the multimodal model type, and its prefix
    experts: str | None = None  # what quantizing renames `experts` to


def nvidia(*patterns):
    return MODELOPT | {"ignore": ["lm_head", *(f"{INNER}layers.{i}.{each}*" for i in (0, 1) for each in patterns)]}


GEMMA3, GEMMA4, QWEN, QWEN_MOE = ("gemma3", OUTER), ("gemma4", INNER), ("qwen3_5", INNER), ("qwen3_5_moe", INNER)
REPOSITORIES = {
    "Qwen3-FP8": Layout("qwen3_moe", FP8, {PROJECTIONS: "fp8-blocks"}),
    "Qwen3-AWQ": Layout("qwen3", AWQ | {"modules_to_not_convert": None}, {PROJECTIONS: "awq"}),
    "Qwen3-GPTQ-Int4": Layout("qwen3_moe", GPTQ | {"checkpoint_format": "gptq"}, {PROJECTIONS: "gptq"}),
    "nvidia-Qwen3-NVFP4": Layout("qwen3_moe", MODELOPT | {"ignore": ["lm_head"]}, {PROJECTIONS: "nvfp4-modelopt"}),
    "Qwen3.5-27B-GPTQ-Int4": Layout(QWEN35, QWEN_GPTQ, {DENSE_MLP: "gptq"}, QWEN),
    "Qwen3.5-35B-A3B-GPTQ-Int4": Layout(QWEN35_MOE, QWEN_GPTQ, {ROUTED: "gptq"}, QWEN_MOE),
    "Qwen3.6-35B-A3B-FP8": Layout(QWEN35_MOE, QWEN_FP8, {PROJECTIONS: "fp8-blocks"}, QWEN_MOE),
    "nvidia-Qwen3.6-27B-NVFP4": Layout(
        QWEN35, MIXED, {f"{DENSE_MLP}|lm_head": "nvfp4-modelopt", PROJECTIONS: "fp8-tensor"}, QWEN
    ),
    "RedHatAI-gemma-3-w4a16": Layout("gemma3_text", W4A16, {PROJECTIONS: "w4a16"}, GEMMA3),
    "nvidia-Gemma-4-NVFP4": Layout(
        GEMMA4_MOE, nvidia("self_attn", "mlp", "router"), {ROUTED: "nvfp4-modelopt"}, GEMMA4
    ),
    "RedHatAI-gemma-4-NVFP4": Layout(GEMMA4_MOE, NVFP4, {PROJECTIONS: "nvfp4-compressed"}, GEMMA4),
    "RedHatAI-gemma-4-FP8-Dynamic": Layout(GEMMA4_MOE, FP8_DYNAMIC, {PROJECTIONS: "fp8-rows"}, GEMMA4),
    "Llama-3.1-AWQ-INT4": Layout("llama", AWQ, {PROJECTIONS: "awq"}),
    "nvidia-Llama-3.1-FP8": Layout("llama", MODELOPT | {"quant_algo": "FP8"}, {PROJECTIONS: "fp8-tensor"}),
    "Ministral-3": Layout("ministral3", MISTRAL_FP8, {PROJECTIONS: "fp8-tensor-inv"}, ("mistral3", OUTER)),
    "DeepSeek-V3": Layout("deepseek_v3", FP8, {f"{PROJECTIONS}|_mqa": "fp8-blocks"}),
    "Mistral-Small-4": Layout("mistral4", MISTRAL_FP8, {f"{PROJECTIONS}|_mqa": "fp8-tensor-inv"}, ("mistral3", OUTER)),
}
SOME = r"0\.mlp|1\.self_attn\.[qv]_proj|1\.mlp\.up_proj"  # the last three are fused with modules that stay wide
FORMS = {"gptq": GPTQ, "awq": AWQ, "w4a16": W4A16, "nvfp4-modelopt": MODELOPT, "fp8-blocks": FP8}
FORMS["mxfp4-compressed"] = CONFIGS["mxfp4-compressed"]
OTHERS = {
    **{
        f"{form}-with-wrong-lists": Layout("llama", config | {"ignore": ["model.layers.0.mlp"]}, {SOME: form})
        for form, config in FORMS.items()
    },
    "gptq-with-other-groups": Layout(
        "llama", GPTQ | {"dynamic": {r"+:.*\.mlp\.": {"group_size": 32}}}, {DENSE_MLP: "gptq 32", PROJECTIONS: "gptq"}
    ),
    "one-expert-left-wide": Layout("qwen3_moe", GPTQ, {r"0\.mlp\.experts\.[1-7]|1\.mlp\.experts": "gptq"}),
    "gemma-4-under-moe": Layout(GEMMA4_MOE, MODELOPT, {ROUTED: "nvfp4-modelopt"}, GEMMA4, "moe.experts"),
    "latent-heads-in-4-bits": Layout("youtu", AWQ, {"kv_b_proj|_mqa|q_a_proj": "awq"}),
    "gpt-oss-apart": Layout("gpt_oss", W4A16, {ROUTED: "w4a16"}),
}


def quantized(form, module, shape):
    form, _, size = form.partition(" ")
    if "fp" in form:
        return (random_fp8 if "fp8" in form else random_floats)(form, module, *shape)
    return random_integers(form, module, *shape, size=int(size or 128))


def linear_layers(tensors, layout):
    """Views of the tensors by name, where each expert has its own matrices and biases."""
    views = {}
    for name, tensor in tensors.items():
        if not (stack := re.fullmatch(r"(.*)experts\.(gate_up|down)_proj(_bias)?", name)):
            views[name] = tensor
            continue
        for expert, matrix in enumerate(tensor):
            if layout.family == "gpt_oss":
                matrix = matrix if stack[3] else matrix.T
            halves = (matrix[::2], matrix[1::2]) if layout.family == "gpt_oss" else matrix.chunk(2)
            parts = {"down": matrix} if stack[2] == "down" else dict(zip(("gate", "up"), halves, strict=True))
            module, leaf = f"{stack[1]}{layout.experts or 'experts'}.{expert}", "bias" if stack[3] else "weight"
            views |= {f"{module}.{part}_proj.{leaf}": view for part, view in parts.items()}
    return views


def publish(folder, layout):
    """Returns a copy that holds the dequantized weights, as transformers saves the language model."""
    if layout.family in MODELS:
        widths = [key for key in MODELS[layout.family] if key.endswith("intermediate_size")]
        write_family(folder, layout.family, hidden_size=192, **dict.fromkeys(widths, 160))
    else:
        write_model(folder, Model(layout.family))
    plain = shutil.copytree(folder, folder.with_name("dequantized"))
    wide, narrow = {name: tensor.float() for name, tensor in read_tensors(folder).items()}, {}
    for name, view in linear_layers(wide, layout).items():
        module = name.removesuffix(".weight")
        form = next((form for pattern, form in layout.forms.items() if re.search(pattern, module)), None)
        if form and view.dim() == 2:
            tensors, matrix = quantized(form, module, view.shape)
            narrow |= {f"{module}.{suffix}": each.contiguous() for suffix, each in tensors.items()}
            view.copy_(matrix)
        else:
            narrow[name] = view.bfloat16().contiguous()
    if layout.wrapper:
        kind, prefix = layout.wrapper
        narrow = {re.sub(r"^model\.", prefix, name): tensor for name, tensor in narrow.items()}
        if prefix == OUTER and "lm_head.weight" in narrow:
            narrow["language_model.lm_head.weight"] = narrow.pop("lm_head.weight")
        text = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({"model_type": kind, "text_config": text}))
    write_tensors(plain, wide)
    write_tensors(folder, narrow, files=2)
    edit_config(folder, quantization_config=layout.config)
    return plain


def matrices(folder):
    return [each for each in Blueprint(read_config(folder, arithmetic=None)).sources if isinstance(each, MatrixSource)]


def narrow_modules(folder):
    return {part.module for matrix in matrices(folder) if matrix.published for part in matrix.parts}


@pytest.mark.parametrize("name", REPOSITORIES | OTHERS)
def test_matches_its_dequantized_weights_and_takes_the_planned_memory(tmp_path, name):
    folder = tmp_path / "model"
    expected = their_logits(publish(folder, (REPOSITORIES | OTHERS)[name]), IDS)
    # The reference multiplies in floats. Modules that are widened are rounded to --dtype.
    exact = our_logits(folder, IDS, backend=ReferenceOps, arithmetic=None, dtype="float32")
    torch.testing.assert_close(exact, expected, atol=2e-3, rtol=0)
    assert torch.equal(our_logits(folder, IDS, 2, arithmetic=None), our_logits(folder, IDS, arithmetic=None))

    loaded = tensors_in(list(load(folder, arithmetic=None).by_source.values()))
    planned = weight_bytes(Blueprint(read_config(folder, arithmetic=None)))
    assert planned == sum(tensor.nbytes for tensor in loaded.values())
    assert (narrow := narrow_modules(folder))
    if name.endswith("wrong-lists"):
        assert narrow == {f"model.layers.0.mlp.{each}_proj" for each in ("gate", "up", "down")}
    elif name in REPOSITORIES:  # whose lists are right, so the config alone gives the same plan
        for path in folder.glob("*.safetensors*"):
            path.unlink()
        assert narrow_modules(folder) == narrow


def test_latent_heads_from_fp8_blocks_are_not_rounded_to_bfloat16(tmp_path):
    plain = publish(folder := tmp_path / "model", REPOSITORIES["DeepSeek-V3"])
    torch.testing.assert_close(our_logits(folder, IDS, arithmetic=None), their_logits(plain, IDS), atol=5e-3, rtol=0)


def test_a_plan_without_weights_follows_the_list_of_modules_in_a_block(tmp_path):
    folder = write_model(tmp_path, Model("llama"))
    (folder / "model.safetensors").unlink()
    edit_config(folder, quantization_config=GPTQ | {"modules_in_block_to_quantize": [["mlp.down_proj"]]})
    assert narrow_modules(folder) == {f"model.layers.{layer}.mlp.down_proj" for layer in (0, 1)}


def test_the_plan_has_room_to_unpack_a_module_that_is_widened(tmp_path):
    folders = tmp_path / "a" / "model", tmp_path / "b" / "model"
    for folder, forms in zip(folders, ({}, {"embed_tokens": "gptq"}), strict=True):
        publish(folder, Layout("llama", GPTQ, forms))
    wide, packed = (matrices(folder)[:1] for folder in folders)
    assert staging_bytes(packed) > staging_bytes(wide)


def test_new_weights_must_be_quantized_as_the_first_were(tmp_path):
    plain = publish(folder := tmp_path / "model", REPOSITORIES["Llama-3.1-AWQ-INT4"])
    config = read_config(folder, arithmetic=None)
    with pytest.raises(StartupError, match="is not quantized as it was at the launch"):
        load_weights(Blueprint(config).sources, config.formats, plain, ReferenceOps())


@pytest.mark.parametrize("grid", [(), (4, 1, 1), "blocks"])
def test_fp8_experts_that_are_fused_and_transposed(tmp_path, grid):
    folder = write_family(tmp_path / "model", "gpt_oss", hidden_size=192, intermediate_size=160)
    plain, narrow = shutil.copytree(folder, tmp_path / "dequantized"), read_tensors(folder)
    wide = dict(narrow)
    for name in [name for name, tensor in narrow.items() if tensor.dim() == 3]:
        count, inputs, outputs = narrow[name].shape
        shape = (count, -(-inputs // 128), -(-outputs // 128)) if grid == "blocks" else grid
        scales = (64 + integers(name, *shape or [1]).view(shape)) / 256
        spread = scales.repeat_interleave(128, 1).repeat_interleave(128, 2) if grid == "blocks" else scales
        narrow |= {name: narrow[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        wide[name] = narrow[name].float() * (spread[:, :inputs, :outputs] if grid == "blocks" else spread)
    write_tensors(folder, narrow)
    write_tensors(plain, wide)
    edit_config(folder, quantization_config=FP8)
    torch.testing.assert_close(our_logits(folder, IDS, 2), their_logits(plain, IDS), atol=2e-3, rtol=0)
