"""Granite: Llama with four multipliers, and the MLPs and Mamba layers of its later generations."""

from dataclasses import replace

from lockstep.shard.model.blocks.experts import ExpertNames, ExpertsSpec, SharedExpertSpec
from lockstep.shard.model.blocks.mlp import MlpNames, MlpSpec
from lockstep.shard.model.blocks.residual import FeedForwardSpec
from lockstep.shard.model.decoder import LayerSpec
from lockstep.shard.model.families.common import attention, experts, mlp, model
from lockstep.shard.model.families.mamba import LINEAR, MambaKeys, mamba
from lockstep.shard.model.families.reading import FULL, Config
from lockstep.shard.model.heads.language_model import LanguageModelSpec
from lockstep.shard.model.inputs.tokens import TokensSpec
from lockstep.shard.model.spec import ModelSpec


def granite(c: Config) -> ModelSpec:
    return _model(c, mlp(c, c.flag("mlp_bias")))


def granitemoe(c: Config) -> ModelSpec:
    return _model(c, _routed(c))


def granitemoeshared(c: Config) -> ModelSpec:
    has_shared = c.integer("shared_intermediate_size", minimum=0)
    return _model(c, SharedExpertSpec(_routed(c), _shared(c)) if has_shared else _routed(c))


def granitemoehybrid(c: Config) -> ModelSpec:
    has_experts = c.integer("num_local_experts", minimum=0)
    feed_forward = SharedExpertSpec(_routed(c), _shared(c)) if has_experts else _shared(c)
    spec = _model(c, feed_forward, has_rope=c.text("position_embedding_type", "") == "rope")

    def layer(c: Config, attending: LayerSpec) -> LayerSpec:
        if c.layer_type not in (FULL, LINEAR):
            raise c.invalid("layer_types", "attention or mamba for each layer")
        return replace(attending, mixer=mamba(c, MambaKeys())) if c.is_recurrent(LINEAR) else attending

    return replace(spec, layers=tuple(layer(c.at(index), each) for index, each in enumerate(spec.layers)))


def _model(c: Config, feed_forward: FeedForwardSpec, has_rope: bool = True) -> ModelSpec:
    mixer = replace(attention(c, c.flag("attention_bias")), scale=c.number("attention_multiplier"))
    layer = LayerSpec(
        mixer if has_rope else replace(mixer, rope=None), feed_forward, scale=c.number("residual_multiplier")
    )
    head = LanguageModelSpec(scale=1 / c.number("logits_scaling"))
    return replace(model(c, lambda c: layer), input=TokensSpec(scale=c.number("embedding_multiplier")), head=head)


def _routed(c: Config) -> ExpertsSpec:
    names = ExpertNames(
        router=("block_sparse_moe.router.layer", "block_sparse_moe.router"),
        gate_up=("block_sparse_moe.input_linear", "block_sparse_moe.experts.gate_up_proj"),
        down=("block_sparse_moe.output_linear", "block_sparse_moe.experts.down_proj"),
    )
    return replace(experts(c), names=names)


def _shared(c: Config) -> MlpSpec:
    names = MlpNames("shared_mlp", up="input_linear", down="output_linear", gate=None)
    return MlpSpec(c.integer("shared_intermediate_size"), c.activation(), names=names)
