"""The mixtures of experts that follow DeepSeek's: routing in groups, a scaling factor and a shared expert."""

from dataclasses import replace
from typing import Literal

from lockstep.kernels.layouts import Activation
from lockstep.kernels.routing import MAX_GROUPS, Routing
from lockstep.shard.model.blocks.experts import ExpertNames, ExpertsSpec, LatentExpertsSpec, SharedExpertSpec
from lockstep.shard.model.blocks.mlp import MlpNames, MlpSpec
from lockstep.shard.model.blocks.residual import FeedForwardSpec
from lockstep.shard.model.families.common import experts, mlp
from lockstep.shard.model.families.reading import Config

Scoring = Literal["sigmoid", "softmax", "v2"]  # DeepSeek-V3's, Mistral 4's and DeepSeek-V2's


def deepseek_mlp(c: Config, scoring: Scoring = "sigmoid", sparse: bool | None = None) -> FeedForwardSpec:
    """Unless `sparse` says, the layers have experts from `first_k_dense_replace` on."""
    bias = scoring == "v2" and c.flag("mlp_bias")
    if not (c.layer >= c.integer("first_k_dense_replace", minimum=0) if sparse is None else sparse):
        return mlp(c, bias)
    routed = _routed(c, scoring, c.activation(), ExpertNames(apart=MlpNames("mlp.experts.{expert}")))
    width = routed.width * c.integer("n_shared_experts", minimum=int(bias))
    shared = MlpSpec(width, routed.activation, bias, MlpNames("mlp.shared_experts"))
    return SharedExpertSpec(routed, shared) if width else routed


def nemotron_mlp(c: Config, width_key: str = "intermediate_size", module: str = "mixer") -> MlpSpec:
    activation = c.activation("mlp_hidden_act", gated=False)
    return MlpSpec(c.integer(width_key), activation, c.flag("mlp_bias"), MlpNames(module))


def nemotron_experts(c: Config) -> FeedForwardSpec:
    shared = nemotron_mlp(c, "moe_shared_expert_intermediate_size", "mixer.shared_experts")
    names = ExpertNames(
        router="mixer.gate",
        gate_up="mixer.experts.up_proj",
        down="mixer.experts.down_proj",
        apart=MlpNames("mixer.experts.{expert}"),
        ranking_bias="mixer.gate.e_score_correction_bias",
    )
    routed = _routed(c, "sigmoid", shared.activation, names)
    if not c.has("moe_latent_size"):
        return SharedExpertSpec(routed, shared)
    return SharedExpertSpec(LatentExpertsSpec(routed, c.integer("moe_latent_size"), shared.bias), shared)


def _routed(c: Config, scoring: Scoring, activation: Activation, names: ExpertNames) -> ExpertsSpec:
    sigmoid = scoring == "sigmoid"
    c.require("scoring_func", "sigmoid" if sigmoid else "softmax")
    spec = experts(c, "n_routed_experts", "moe_intermediate_size", activation=activation)
    spec = replace(spec, ranking_bias=sigmoid, names=names)
    routing = Routing(c.flag("norm_topk_prob"), sigmoid, eps=1e-20, scale=c.number("routed_scaling_factor"))
    if scoring != "v2":
        return _in_groups(c, spec, replace(routing, group_top=2))
    c.require("norm_topk_prob", False)  # transformers ignores it, and DeepSeek's own code does not
    c.require("topk_method", "greedy", "group_limited_greedy")
    return replace(spec, routing=routing) if c.text("topk_method") == "greedy" else _in_groups(c, spec, routing)


def _in_groups(c: Config, spec: ExpertsSpec, routing: Routing) -> ExpertsSpec:
    groups = c.integer("n_group", maximum=MAX_GROUPS)
    kept, (size, left_over) = c.integer("topk_group", maximum=groups), divmod(spec.num_experts, groups)
    if kept == groups:
        return replace(spec, routing=replace(routing, group_top=1))
    if left_over or size < routing.group_top:
        least = f"groups of {routing.group_top} or more"
        raise c.invalid("n_group", f"a divisor of the {spec.num_experts} experts into {least}")
    if kept * size < spec.per_token:
        raise c.invalid("topk_group", f"enough groups of {size} to hold a token's {spec.per_token} experts")
    return replace(spec, routing=replace(routing, groups=groups, kept_groups=kept))
