"""The encoders. Each comes with the head of its `ForSequenceClassification` class, which an embedder replaces."""

from dataclasses import replace

from lockstep.kernels.layouts import Activation, NormKind, Pooling
from lockstep.shard.model.blocks.attention import AttentionNames
from lockstep.shard.model.blocks.bidirectional import BidirectionalSpec, DistanceBias
from lockstep.shard.model.blocks.mlp import MlpNames, MlpSpec
from lockstep.shard.model.builder import NormSpec
from lockstep.shard.model.decoder import LayerNames, LayerSpec
from lockstep.shard.model.families.common import heads, model
from lockstep.shard.model.families.reading import SLIDING, Config
from lockstep.shard.model.heads.pooled import DenseSpec, PooledSpec, RowNormSpec
from lockstep.shard.model.inputs.segments import SegmentsSpec
from lockstep.shard.model.inputs.tokens import TokensSpec
from lockstep.shard.model.post_norm import PostNormLayerSpec, PostNormStack
from lockstep.shard.model.spec import ModelNames, ModelSpec

NAMES = ModelNames("embeddings.word_embeddings", "encoder.layer", "embeddings.LayerNorm")
POSITIONS = "embeddings.position_embeddings"
MPNET_PAD_ID, MPNET_BUCKETS = 1, 32  # its code has these, whatever its config says
MPNET_FARTHEST = 91  # the first distance of its last bucket


def bert(c: Config) -> ModelSpec:
    tokens = SegmentsSpec(POSITIONS, num_types=c.integer("type_vocab_size"))
    return _model(c, _bert_layer(c), tokens, _head(c, "pooler.dense", "classifier"), c.number("layer_norm_eps"))


def roberta(c: Config) -> ModelSpec:
    tokens = SegmentsSpec(
        POSITIONS, num_types=c.integer("type_vocab_size"), pad_id=c.integer("pad_token_id", minimum=0)
    )
    head = _head(c, "classifier.dense", "classifier.out_proj")
    return _model(c, _bert_layer(c), tokens, head, c.number("layer_norm_eps"))


def mpnet(c: Config) -> ModelSpec:
    buckets = tuple(map(_mpnet_bucket, range(-MPNET_FARTHEST, MPNET_FARTHEST + 1)))
    count = c.integer("relative_attention_num_buckets", minimum=MPNET_BUCKETS)
    bias = DistanceBias("encoder.relative_attention_bias.weight", count, buckets)
    mixer = replace(_mixer(c, AttentionNames("attention.attn", "o", projections=("q", "k", "v"))), bias=bias)
    layer = PostNormLayerSpec(mixer, _bert_mlp(c), _norms("attention.LayerNorm", "output.LayerNorm"), "post")
    tokens, head = SegmentsSpec(POSITIONS, pad_id=MPNET_PAD_ID), _head(c, "classifier.dense", "classifier.out_proj")
    return _model(c, layer, tokens, head, c.number("layer_norm_eps"))


def distilbert(c: Config) -> ModelSpec:
    mixer = _mixer(c, AttentionNames("attention", "out_lin", projections=("q_lin", "k_lin", "v_lin")))
    activation, names = c.activation("activation", gated=False), MlpNames("ffn", "lin1", "lin2")
    mlp = MlpSpec(c.integer("hidden_dim"), activation, bias=True, names=names)
    layer = PostNormLayerSpec(mixer, mlp, _norms("sa_layer_norm", "output_layer_norm"), "post")
    hidden = DenseSpec("pre_classifier", c.integer("hidden_size"), activation=Activation.RELU)
    head = PooledSpec(stages=(hidden, DenseSpec("classifier", c.num_labels)))
    spec = _model(c, layer, SegmentsSpec(POSITIONS), head, eps=1e-12)
    return replace(spec, names=replace(NAMES, layers="transformer.layer"))


def modernbert(c: Config) -> ModelSpec:
    def layer(c: Config) -> LayerSpec:
        attention = replace(heads(c, bias=c.flag("attention_bias")), names=AttentionNames("attn", "Wo", fused="Wqkv"))
        reach = c.integer("local_attention") // 2 if c.layer_type == SLIDING else None
        mixer = BidirectionalSpec(replace(attention, rope=c.rope(attention.head_dim)), reach)
        activation, names = c.activation("hidden_activation"), MlpNames(up="Wi", down="Wo", gate=None)
        mlp = MlpSpec(c.integer("intermediate_size"), activation, c.flag("mlp_bias"), names)
        return LayerSpec(mixer, mlp, LayerNames("attn_norm" if c.layer else "", "mlp_norm"))

    norm = NormSpec(c.number("norm_eps"), NormKind.LAYER, c.flag("norm_bias"))
    return replace(
        model(c, layer, norm),
        input=TokensSpec(norm="embeddings.norm"),
        head=_modernbert_head(c, norm) if c.num_labels else PooledSpec(),
        tied=False,
        names=ModelNames("embeddings.tok_embeddings", "layers", "final_norm"),
    )


def _modernbert_head(c: Config, norm: NormSpec) -> PooledSpec:
    c.require("classifier_pooling", "cls", "mean")
    activation = c.activation("classifier_activation", gated=False)
    hidden = DenseSpec("head.dense", c.integer("hidden_size"), c.flag("classifier_bias"), activation)
    stages = hidden, RowNormSpec("head.norm", norm), DenseSpec("classifier", c.num_labels)
    return PooledSpec((Pooling.MEAN,) if c.text("classifier_pooling") == "mean" else (), stages)


def _model(c: Config, layer: LayerSpec, tokens: SegmentsSpec, head: PooledSpec, eps: float) -> ModelSpec:
    c.require("position_embedding_type", "absolute")
    c.require("is_decoder", False)
    positions = c.integer("max_position_embeddings", minimum=tokens.first_position + 1) - tokens.first_position
    spec = model(c, lambda c: layer, NormSpec(eps, NormKind.LAYER, bias=True), positions)
    return replace(spec, input=tokens, head=head, decoder=PostNormStack, tied=False, positions="learned", names=NAMES)


def _bert_layer(c: Config) -> LayerSpec:
    names = AttentionNames("attention", "output.dense", projections=("self.query", "self.key", "self.value"))
    norms = _norms("attention.output.LayerNorm", "output.LayerNorm")
    return PostNormLayerSpec(_mixer(c, names), _bert_mlp(c), norms, "post")


def _mixer(c: Config, names: AttentionNames) -> BidirectionalSpec:
    return BidirectionalSpec(replace(heads(c, bias=True), names=names))


def _bert_mlp(c: Config) -> MlpSpec:
    names = MlpNames("", "intermediate.dense", "output.dense")
    return MlpSpec(c.integer("intermediate_size"), c.activation(gated=False), bias=True, names=names)


def _norms(mixer: str, mlp: str) -> LayerNames:
    return LayerNames(mixer_post_norm=mixer, mlp_post_norm=mlp)


def _head(c: Config, hidden: str, scores: str) -> PooledSpec:
    return PooledSpec(stages=(DenseSpec(hidden, c.integer("hidden_size"), tanh=True), DenseSpec(scores, c.num_labels)))


def _mpnet_bucket(distance: int) -> int:
    """One for each distance below 8, and then two for each doubling. Keys after the query have the second half."""
    far = abs(distance)
    return (far if far < 8 else (far * far).bit_length() + 1) + MPNET_BUCKETS // 2 * (distance > 0)
