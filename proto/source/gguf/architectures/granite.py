"""Granite. Its fourth generation goes under the name of the third where every layer attends."""

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.gguf.architectures.common import experts, has_bias, log_of_negated, mlp, read_experts
from lockstep.proto.source.gguf.architectures.llama import attending
from lockstep.proto.source.gguf.architectures.reading import Layer, Reader
from lockstep.proto.source.interface import Json

_MAMBA_KEYS = [f"ssm.{key}" for key in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")]


def granite(r: Reader) -> Json:
    types = ["mamba" if layer.has("ssm_in.weight") else "attention" for layer in r.layers()]
    if not (attends := [index for index, kind in enumerate(types) if kind == "attention"]):
        raise StartupError(f"{r.where} has only Mamba layers, which is not supported yet; choose one that also attends")
    (count, per_token), bias = read_experts(r), r.layer(attends[0]).has("attn_output.bias")
    shared_width = r.keys.integer("expert_shared_feed_forward_length", 0, minimum=0)
    convolution_bias = any(layer.has("ssm_conv1d.bias") for layer in r.layers())
    has_rope = r.keys.flag("rope.scaling.finetuned", True)
    fourth = (
        "mamba" in types or not has_rope or bool(shared_width and (not count or r.keys.values.keys() & _MAMBA_KEYS))
    )
    r.keys.asked.update(_MAMBA_KEYS)

    config = attending(r, bias, bias, attends) | {"attention_bias": bias, "mlp_bias": has_bias(r, "ffn_down")}
    for layer, kind in zip(r.layers(), types, strict=True):
        if kind == "mamba":
            config |= _mamba(layer, convolution_bias)
        if count:
            experts(layer, "block_sparse_moe.router.layer")
        if shared_width or fourth:
            _shared(layer, "_shexp" if count else "")
        elif not count:
            mlp(layer, bias=config["mlp_bias"])
    config |= {
        "model_type": "granitemoeshared" if shared_width else "granitemoe" if count else "granite",
        "num_local_experts": count,
        "num_experts_per_tok": per_token,
        "shared_intermediate_size": shared_width or config["intermediate_size"],
        "attention_multiplier": r.number("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": r.number("embedding_scale") or 1.0,
        "residual_multiplier": r.number("residual_scale") or 1.0,
        "logits_scaling": r.number("logit_scale") or 1.0,
    }
    hybrid = {"model_type": "granitemoehybrid", "layer_types": types}
    return config | hybrid | {"position_embedding_type": "rope" if has_rope else "nope"} if fourth else config


def _mamba(layer: Layer, bias: bool) -> Json:
    keys = layer.reader.keys
    taps, state_dim, groups, width, heads = map(keys.integer, _MAMBA_KEYS)
    if width % heads:
        raise keys.invalid("ssm.time_step_rank", "a divisor of ssm.inner_size")
    layer.modules({"ssm_in": "mamba.in_proj", "ssm_out": "mamba.out_proj"})
    layer.modules({"ssm_conv1d": "mamba.conv1d"}, shape=(width + 2 * groups * state_dim, 1, taps))
    layer.modules({"ssm_norm": "mamba.norm"}, shape=(width,))
    layer.take("ssm_a", "mamba.A_log", shape=(heads,), undo=log_of_negated)
    layer.take("ssm_d", "mamba.D", shape=(heads,))
    layer.take("ssm_dt.bias", "mamba.dt_bias")
    if bias:
        layer.take("ssm_conv1d.bias", "mamba.conv1d.bias")
    sizes = {"n_heads": heads, "n_groups": groups, "d_head": width // heads, "d_state": state_dim, "d_conv": taps}
    return {f"mamba_{key}": size for key, size in sizes.items()} | {"mamba_conv_bias": bias}


def _shared(layer: Layer, suffix: str) -> None:
    """The checkpoint has gate and up in one module. The file has two, which may differ in type."""
    names = {"gate": "gate_proj", "up": "up_proj", "down": "output_linear"}
    layer.modules({f"ffn_{name}{suffix}": f"shared_mlp.{original}" for name, original in names.items()})
