"""What each family's checkpoints call the modules that `tensors.py` asks for by role."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Names:
    modules: Mapping[str, str]  # a role that is missing here lies within a fused one: `qkv`, or `gate_up`
    others: Mapping[str, str] = field(default_factory=dict)  # where transformers' newer layout puts a role
    layer: str = "model.layers.{layer}"  # what a module that starts with a dot is in
    grouped_qkv: bool = False  # `qkv` has each KV head after its own query heads, and not all queries first
    transposed: bool = False  # a layer's matrices are [in, out]
    transposed_experts: bool = False  # likewise, and the gate's outputs alternate with up's

    def of(self, role: str, layer: int = 0) -> tuple[str, ...]:
        """The module, and then any other that may stand in for it."""
        found = (table[role] for table in (self.modules, self.others) if role in table)
        return tuple(self.layer.format(layer=layer) + name if name[0] == "." else name for name in found)

    def plus(self, *without: str, **modules: str) -> "Names":
        return replace(
            self, modules={role: name for role, name in self.modules.items() if role not in without} | modules
        )


def of_mtp(names: Names) -> Names:
    own = {"mtp_embedding_norm": "pre_fc_norm_embedding", "mtp_state_norm": "pre_fc_norm_hidden", "mtp_join": "fc"}
    own = {role: f"mtp.{module}" for role, module in (own | {"norm": "norm"}).items()}
    return replace(names.plus(**own), layer="mtp.layers.{layer}")


def _mlp(prefix: str, module: str) -> dict[str, str]:
    return {prefix + role: f"{module}.{role}_proj" for role in ("gate", "up", "down")}


def _experts(module: str) -> dict[str, str]:
    return {f"experts_{role}": f"{module}.{role}_proj" for role in ("gate_up", "down")}


LLAMA = Names(
    {
        "embedding": "model.embed_tokens",
        "norm": "model.norm",
        "head": "lm_head",
        "attention_norm": ".input_layernorm",
        "mlp_norm": ".post_attention_layernorm",
        **{role: f".self_attn.{role}" for role in ("q_norm", "k_norm")},
        **{role: f".self_attn.{role}_proj" for role in ("q", "k", "v", "o")},
        **_mlp("", ".mlp"),
    },
    # `expert_` roles are one expert's, and `experts_` ones are all experts' in a tensor of three dimensions.
    others={"router": ".mlp.gate", **_experts(".mlp.experts")},
)
MIXTRAL = LLAMA.plus(
    router=".block_sparse_moe.gate",
    expert_gate=".block_sparse_moe.experts.{expert}.w1",
    expert_up=".block_sparse_moe.experts.{expert}.w3",
    expert_down=".block_sparse_moe.experts.{expert}.w2",
)
QWEN_MOE = LLAMA.plus(
    **_mlp("expert_", ".mlp.experts.{expert}"),
    **_mlp("shared_", ".mlp.shared_expert"),
    shared_weight=".mlp.shared_expert_gate",
)
QWEN3_5 = QWEN_MOE.plus(
    **{f"delta_{role}": f".linear_attn.in_proj_{role}" for role in ("qkv", "z", "b", "a")},
    **{f"delta_{role}": f".linear_attn.{role}" for role in ("conv1d", "A_log", "dt_bias", "norm", "out_proj")},
)
QWEN3_NEXT = QWEN3_5.plus("delta_qkv", **{f"delta_{role}": f".linear_attn.in_proj_{role}" for role in ("qkvz", "ba")})
GLM4_MOE = QWEN_MOE.plus(**_mlp("shared_", ".mlp.shared_experts"), ranking_bias=".mlp.gate.e_score_correction_bias")
GRANITE_MOE = Names(
    LLAMA.plus(
        router=".block_sparse_moe.router.layer",
        experts_gate_up=".block_sparse_moe.input_linear",
        experts_down=".block_sparse_moe.output_linear",
    ).modules,
    others={"router": ".block_sparse_moe.router", **_experts(".block_sparse_moe.experts")},
)
GPT_OSS = replace(LLAMA.plus(router=".mlp.router", sinks=".self_attn.sinks"), transposed_experts=True)

GEMMA2 = LLAMA.plus(
    attention_post_norm=".post_attention_layernorm",
    mlp_norm=".pre_feedforward_layernorm",
    mlp_post_norm=".post_feedforward_layernorm",
)
GEMMA4 = GEMMA2.plus(
    **_experts(".experts"),
    **_mlp("shared_", ".mlp"),
    router=".router.proj",
    router_gains=".router.scale",
    expert_scales=".router.per_expert_scale",
    experts_norm=".pre_feedforward_layernorm_2",
    shared_post_norm=".post_feedforward_layernorm_1",
    experts_post_norm=".post_feedforward_layernorm_2",
    scalar=".layer_scalar",
    inputs_embedding="model.embed_tokens_per_layer",
    inputs_projection="model.per_layer_model_projection",
    inputs_norm="model.per_layer_projection_norm",
    input_gate=".per_layer_input_gate",
    input_output=".per_layer_projection",
    input_post_norm=".post_per_layer_input_norm",
)
PHI3 = LLAMA.plus("q", "k", "v", "gate", "up", qkv=".self_attn.qkv_proj", gate_up=".mlp.gate_up_proj")
GLM4 = LLAMA.plus(
    "gate",
    "up",
    gate_up=".mlp.gate_up_proj",
    attention_post_norm=".post_self_attn_layernorm",
    mlp_post_norm=".post_mlp_layernorm",
)
COHERE = LLAMA.plus(mlp_norm=".input_layernorm")
STARCODER2 = LLAMA.plus(up=".mlp.c_fc", down=".mlp.c_proj")
PHI = COHERE.plus(
    norm="model.final_layernorm",
    q_norm=".self_attn.q_layernorm",
    k_norm=".self_attn.k_layernorm",
    o=".self_attn.dense",
    up=".mlp.fc1",
    down=".mlp.fc2",
)
OPT = replace(
    LLAMA.plus(
        embedding="model.decoder.embed_tokens",
        positions="model.decoder.embed_positions",
        norm="model.decoder.final_layer_norm",
        attention_norm=".self_attn_layer_norm",
        mlp_norm=".final_layer_norm",
        o=".self_attn.out_proj",
        up=".fc1",
        down=".fc2",
    ),
    layer="model.decoder.layers.{layer}",
)

GPT2 = Names(
    {
        "embedding": "transformer.wte",
        "positions": "transformer.wpe",
        "norm": "transformer.ln_f",
        "head": "lm_head",
        "attention_norm": ".ln_1",
        "mlp_norm": ".ln_2",
        "qkv": ".attn.c_attn",
        "o": ".attn.c_proj",
        "up": ".mlp.c_fc",
        "down": ".mlp.c_proj",
    },
    layer="transformer.h.{layer}",
    transposed=True,
)
BIGCODE = replace(GPT2, transposed=False, grouped_qkv=True)
GPTJ = BIGCODE.plus(
    **{role: f".attn.{role}_proj" for role in ("q", "k", "v")},
    o=".attn.out_proj",
    mlp_norm=".ln_1",
    up=".mlp.fc_in",
    down=".mlp.fc_out",
)
MPT = Names(
    GPT2.plus(
        norm="transformer.norm_f",
        attention_norm=".norm_1",
        mlp_norm=".norm_2",
        qkv=".attn.Wqkv",
        o=".attn.out_proj",
        up=".ffn.up_proj",
        down=".ffn.down_proj",
    ).modules,
    layer="transformer.blocks.{layer}",
)
BLOOM = BIGCODE.plus(
    embedding="transformer.word_embeddings",
    embedding_norm="transformer.word_embeddings_layernorm",
    attention_norm=".input_layernorm",
    mlp_norm=".post_attention_layernorm",
    qkv=".self_attention.query_key_value",
    o=".self_attention.dense",
    up=".mlp.dense_h_to_4h",
    down=".mlp.dense_4h_to_h",
)
NEOX = replace(
    BLOOM.plus(
        embedding="gpt_neox.embed_in",
        norm="gpt_neox.final_layer_norm",
        head="embed_out",
        qkv=".attention.query_key_value",
        o=".attention.dense",
    ),
    others={"head": "lm_head"},
    layer="gpt_neox.layers.{layer}",
)
