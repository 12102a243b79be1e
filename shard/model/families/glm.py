"""GLM-4.5 to 4.7: grouped attention, and DeepSeek's mixture of experts."""

from dataclasses import replace

from lockstep.shard.model.decoder import LayerSpec
from lockstep.shard.model.families.common import attention, model
from lockstep.shard.model.families.experts import deepseek_mlp
from lockstep.shard.model.families.reading import Config
from lockstep.shard.model.heads.mtp import with_trailing_head
from lockstep.shard.model.spec import ModelSpec


def glm4_moe(c: Config) -> ModelSpec:
    mixer = replace(attention(c, partial_rope=True), qkv_bias=c.flag("attention_bias"))
    mixer = replace(mixer, qk_norm="shared" if c.flag("use_qk_norm") else None)
    return with_trailing_head(c, model(c, lambda c: LayerSpec(mixer, deepseek_mlp(c))))
