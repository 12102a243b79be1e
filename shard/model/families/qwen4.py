"""Qwen4: Qwen3.5's blocks between residual streams, with sparse attention and, in the mixtures, n-gram embeddings."""

from collections.abc import Callable
from dataclasses import replace

from lockstep.kernels.layouts import MAX_TAPS
from lockstep.shard.model.blocks.delta import SigmoidDeltaSpec
from lockstep.shard.model.blocks.ngrams import NgramSpec
from lockstep.shard.model.blocks.residual import FeedForwardSpec, MixerSpec
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.decoder import LayerSpec
from lockstep.shard.model.families import qwen
from lockstep.shard.model.families.common import mlp, model
from lockstep.shard.model.families.indexer import indexed
from lockstep.shard.model.families.reading import Config
from lockstep.shard.model.hyper_connected import ConnectedDecoder, ConnectedLayerSpec
from lockstep.shard.model.spec import ModelNames, ModelSpec

_MAX_STREAMS, _MAX_HISTORY = 16, 2 * MAX_TAPS - 1
_SPARSE = ("indexed_attention", "qwen_sparse_attention")  # transformers reads "full_attention" as the first


def qwen4(c: Config) -> ModelSpec:
    return _connected(c, mlp, ngram_layers=[])


def qwen4_moe(c: Config) -> ModelSpec:
    return _connected(c, lambda c: qwen.with_shared_expert(c, c.flag("norm_topk_prob")), c.items("ple_layer_ids", int))


def _connected(c: Config, feed_forward: Callable[[Config], FeedForwardSpec], ngram_layers: list[int]) -> ModelSpec:
    """`ngram_layers` count from 1."""

    def layer(c: Config) -> LayerSpec:
        streams, ngrams = (
            c.integer("hc_count", maximum=_MAX_STREAMS),
            _ngrams(c) if c.layer + 1 in ngram_layers else None,
        )
        return ConnectedLayerSpec(
            _mixer(c), feed_forward(c), streams=streams, rank=c.integer("hc_lowrank"), ngrams=ngrams
        )

    c.require("hidden_act", "silu")
    spec = qwen.on_axes(
        c, model(c, layer, NormSpec(c.number("rms_norm_eps"), zero_centred=True)), qwen.QWEN3_5_SECTIONS
    )
    return replace(spec, decoder=ConnectedDecoder, names=ModelNames(norm="model.hyper_connection_mixer"))


def _mixer(c: Config) -> MixerSpec:
    if not c.is_recurrent("linear_attention"):
        if c.layer_type not in _SPARSE:
            raise c.invalid("layer_types", f"linear_attention or {_SPARSE[0]} for each layer")
        return indexed(c, replace(qwen.normed(c, window=None, partial_rope=True), gated=True))
    c.require("output_gate_type", "sigmoid", "silu")
    delta = qwen.delta_net(c)
    return SigmoidDeltaSpec(**vars(delta)) if c.text("output_gate_type", "silu") == "sigmoid" else delta


def _ngrams(c: Config) -> NgramSpec:
    longest = c.integer("ngram_size", minimum=2, maximum=_MAX_HISTORY)
    heads, width = (longest - 1) * c.integer("heads_per_ngram"), c.integer("ple_embed_dim")
    if width % heads:
        raise c.invalid("ple_embed_dim", f"a multiple of the {heads} n-gram heads")
    return NgramSpec(
        longest=longest,
        heads=heads,
        width=width,
        taps=c.integer("ple_conv_kernel_size", minimum=2, maximum=min(MAX_TAPS, _MAX_HISTORY // longest + 1)),
        boundary=c.integer("text_eos_token_id", minimum=0),
        head_rows=c.integer("ngram_vocab_size_base"),
    )
