"""Granite. Its fourth generation goes under the name of the third where every layer attends."""

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.gguf.architectures.common import experts, has_bias, mlp, read_experts
from lockstep.proto.source.gguf.architectures.llama import attending
from lockstep.proto.source.gguf.architectures.reading import Layer, Reader
from lockstep.proto.source.interface import Json

_MAMBA_KEYS = {f"ssm.{key}" for key in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")}


def granite(r: Reader) -> Json:
    if any(layer.has("ssm_in.weight") for layer in r.layers()):
        raise StartupError(
            f"{r.where} has Mamba layers, which are not supported yet; choose a Granite in which every layer attends, "
            "one without an h in its name"
        )
    (count, per_token), bias = read_experts(r), has_bias(r, "attn_output")
    shared_width = r.keys.integer("expert_shared_feed_forward_length", 0, minimum=0)
    has_rope = r.keys.flag("rope.scaling.finetuned", True)
    fourth = not has_rope or bool(shared_width and (not count or _MAMBA_KEYS & r.keys.values.keys()))
    r.keys.asked |= _MAMBA_KEYS

    config = attending(r, bias, bias) | {"attention_bias": bias, "mlp_bias": has_bias(r, "ffn_down")}
    for layer in r.layers():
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
    hybrid = {"model_type": "granitemoehybrid", "layer_types": ["attention"] * r.num_layers}
    return config | hybrid | {"position_embedding_type": "rope" if has_rope else "nope"} if fourth else config


def _shared(layer: Layer, suffix: str) -> None:
    """The checkpoint has gate and up in one module. The file has two, which may differ in type."""
    names = {"gate": "gate_proj", "up": "up_proj", "down": "output_linear"}
    layer.modules({f"ffn_{name}{suffix}": f"shared_mlp.{original}" for name, original in names.items()})
