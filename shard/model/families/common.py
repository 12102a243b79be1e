"""Llama's specs, from the keys that most configs share. A family replaces the fields in which it differs."""

from collections.abc import Callable
from dataclasses import replace

from lockstep.kernels.layouts import MAX_HEAD_DIM, Activation
from lockstep.proto.source.fields import Fields
from lockstep.shard.model.blocks.attention import AttentionSpec
from lockstep.shard.model.blocks.experts import ExpertsSpec
from lockstep.shard.model.blocks.mlp import MlpSpec
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.decoder import LayerSpec
from lockstep.shard.model.families.reading import Config
from lockstep.shard.model.heads.language_model import LanguageModelSpec
from lockstep.shard.model.inputs.tokens import TokensSpec
from lockstep.shard.model.spec import ModelNames, ModelSpec

MAX_EXPERTS = 1024


def model(
    c: Config, layer: Callable[[Config], LayerSpec], norm: NormSpec | None = None, max_positions: int | None = None
) -> ModelSpec:
    """Unless `max_positions` is given, the layers' ropes decide it, and the shortest limit holds."""
    views = [c.at(index) for index in range(c.integer("num_hidden_layers"))]
    layers, ropes = tuple(map(layer, views)), [] if max_positions else [view.rope_and_positions() for view in views]
    return ModelSpec(
        family=c.family,
        vocab_size=c.integer("vocab_size"),
        hidden_size=c.integer("hidden_size"),
        norm=norm or NormSpec(c.number("rms_norm_eps")),
        input=TokensSpec(),
        layers=layers,
        head=LanguageModelSpec(),
        tied=c.flag("tie_word_embeddings"),
        max_positions=max_positions or min(positions for _, positions in ropes),
        positions="dynamic rope" if any(rope.kind == "dynamic" for rope, _ in ropes) else "relative",
        formats=c.formats,
        names=ModelNames(),
    )


def heads(c: Config, num_kv_heads: int | None = None, head_dim: int | None = None, bias: bool = False) -> AttentionSpec:
    """Attention without rope. By default, each head has its own keys and values, and together they are a hidden row."""
    num_heads = c.integer("num_attention_heads")
    num_kv_heads, head_dim = num_kv_heads or num_heads, head_dim or c.integer("hidden_size") // num_heads
    sizes = Fields({"num_key_value_heads": num_kv_heads, "head_dim": head_dim})
    if num_heads % num_kv_heads:
        raise sizes.invalid("num_key_value_heads", f"a divisor of the {num_heads} attention heads")
    if head_dim % 2 or not 0 < head_dim <= MAX_HEAD_DIM:
        raise sizes.invalid("head_dim", f"even and at most {MAX_HEAD_DIM}")
    return AttentionSpec(num_heads, num_kv_heads, head_dim, qkv_bias=bias, output_bias=bias)


def attention(c: Config, bias: bool = False, window: int | None = None, partial_rope: bool = False) -> AttentionSpec:
    num_kv_heads, head_dim = (c.integer(key) if c.has(key) else None for key in ("num_key_value_heads", "head_dim"))
    spec = heads(c, num_kv_heads, head_dim, bias)
    return replace(spec, rope=c.rope(spec.head_dim, partial_rope), window=window)


def mlp(c: Config, bias: bool = False) -> MlpSpec:
    return MlpSpec(c.integer("intermediate_size"), c.activation(), bias)


def experts(
    c: Config,
    count_key: str = "num_local_experts",
    width_key: str = "intermediate_size",
    per_token_key: str = "num_experts_per_tok",
    activation: Activation | None = None,
) -> ExpertsSpec:
    count = c.integer(count_key, maximum=MAX_EXPERTS)
    if c.integer(per_token_key) > count:
        raise c.invalid(per_token_key, f"at most the {count} experts")
    return ExpertsSpec(count, c.integer(per_token_key), c.integer(width_key), activation or c.activation())
