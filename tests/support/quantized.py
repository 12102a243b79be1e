"""Turns a tiny checkpoint into one of each published 4-bit layout, written from that layout's own description."""

import shutil

import torch

from tests.golden.models import integers
from tests.support.checkpoints import edit_config, read_tensors, write_tensors

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def compressed(layout, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "group", **weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"g": group},
        "ignore": ["lm_head", "re:.*gate$"],
    }


CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False},
    "gptq-act-order": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    "gptq-v2-rows": {"quant_method": "gptq", "bits": 4, "group_size": -1, "checkpoint_format": "gptq_v2"},
    "w4a16": compressed("pack-quantized", group_size=32, symmetric=True),
    "w4a16-asymmetric-act-order": compressed("pack-quantized", group_size=16, symmetric=False, actorder="group"),
    "w8a8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "nvfp4-modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
    "nvfp4-compressed": compressed("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16),
    "mxfp4-compressed": compressed("mxfp4-pack-quantized", type="float", group_size=32),
}


def words(codes, order=range(8)):
    """Eight neighbours along the last dimension become one int32, the first of `order` in its lowest bits."""
    eights = codes.long().unflatten(-1, (-1, 8))
    return sum(eights[..., source] << 4 * place for place, source in enumerate(order)).int()


def octets(codes):
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def random_integers(form, name, rows, inputs, size=None):
    """The module's tensors, by their suffix, and the matrix that they stand for."""
    config = CONFIGS[form]
    size = size or config.get("group_size") or config["config_groups"]["g"]["weights"]["group_size"]
    groups = torch.arange(inputs) // (inputs if size < 0 else size)
    if "act-order" in form:  # the projections of one input share their order
        groups = groups[integers(name.rpartition(".")[0], inputs).argsort(stable=True)]
    codes, count = integers(name, rows, inputs).long() % 16, int(groups.max()) + 1
    scales = ((64 + integers(f"{name} scales", rows, count)) / 2**14).half()
    zeros = torch.full((rows, count), 8) if form == "w4a16" else 6 + integers(f"{name} zeros", rows, count).long() % 4
    matrix = (codes - zeros[:, groups]) * scales.float()[:, groups]
    if form == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {"qweight": words(codes.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}, matrix
    if form.startswith("gptq"):
        stored = words(zeros.T - int("v2" not in form))
        return {"qweight": words(codes).T, "qzeros": stored, "scales": scales.T, "g_idx": groups.int()}, matrix
    tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor([rows, inputs])}
    if form != "w4a16":
        tensors |= {"weight_zero_point": words(zeros.T).T, "weight_g_idx": groups.int()}
    return tensors, matrix


def random_floats(form, name, *shape):
    codes, size = integers(name, *shape).long() % 16, 32 if form.startswith("mx") else 16
    drawn = integers(f"{name} scales", *shape[:-1], shape[-1] // size)
    if form.startswith("mx"):
        stored = (120 + drawn % 3).to(torch.uint8)
        tensors, scales = {"weight_packed": octets(codes), "weight_scale": stored}, 2.0 ** (stored.float() - 127)
    else:
        stored = (32 + drawn).to(torch.float8_e4m3fn)
        scales = stored.float() / 6000
        tensors = {
            "weight_packed": octets(codes),
            "weight_scale": stored,
            "weight_global_scale": torch.tensor([6000.0]),
        }
        if "modelopt" in form:
            tensors = {"weight": octets(codes), "weight_scale": stored, "weight_scale_2": torch.tensor(1 / 6000)}
    return tensors, E2M1[codes] * scales.repeat_interleave(size, dim=-1)


def random_bytes(form, name, rows, inputs):
    codes, scales = (
        (integers(name, rows, inputs) - 128).to(torch.int8),
        (128 + integers(f"{name} scales", rows, 1)) / 2**18,
    )
    return {"weight": codes, "weight_scale": scales}, codes * scales


def random_fp8(form, name, rows, inputs):
    grid = (-(-rows // 128), -(-inputs // 128)) if "blocks" in form else (rows, 1) if "rows" in form else (1, 1)
    codes, scales = (integers(name, rows, inputs) - 128).to(torch.float8_e4m3fn), (128 + integers(name, *grid)) / 2**18
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :inputs] if "blocks" in form else scales
    suffix = "weight_scale_inv" if form.endswith(("blocks", "inv")) else "weight_scale"
    return {"weight": codes, suffix: scales.view(()) if "tensor" in form else scales}, codes.float() * spread


def publish(folder, form):
    """Returns a copy that holds the dequantized weights."""
    plain, narrow, wide = (
        shutil.copytree(folder, folder.with_name("dequantized")),
        read_tensors(folder),
        read_tensors(folder),
    )
    for name, tensor in wide.items():
        if form == "mxfp4" and tensor.dim() == 3:  # gpt-oss's experts, which are otherwise stored transposed
            tensors, matrix = random_floats(form, name, *narrow.pop(name).mT.shape)
            narrow |= {
                f"{name}_blocks": tensors["weight_packed"].unflatten(2, (-1, 16)),
                f"{name}_scales": tensors["weight_scale"],
            }
            wide[name] = matrix.mT.contiguous()
        elif form != "mxfp4" and tensor.dim() == 2 and ".layers." in name and not name.endswith(".gate.weight"):
            module, make = (
                name.removesuffix(".weight"),
                random_floats if "fp4" in form else random_bytes if form == "w8a8" else random_integers,
            )
            tensors, wide[name] = make(form, module, *narrow.pop(name).shape)
            narrow |= {f"{module}.{suffix}": each.contiguous() for suffix, each in tensors.items()}
    write_tensors(folder, narrow)
    write_tensors(plain, wide)
    edit_config(folder, quantization_config=CONFIGS.get(form, {"quant_method": "mxfp4"}))
    return plain
