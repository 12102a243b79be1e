"""Multi-token prediction: one more layer, which reads a token's embedding and the hidden row of the token before.

The model keeps each token's hidden row beside its keys and values. The head's own go there too, for its next draft.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lockstep.kernels.layouts import BLOCK_TOKENS
from lockstep.proto.source.fields import Fields
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.decoder import Decoder, Layer, LayerSpec
from lockstep.shard.model.parts import Cache
from lockstep.shard.model.spec import InputSpec, ModelSpec
from lockstep.shard.model.step import Step

HIDDEN_ROWS = "hidden rows"


@dataclass(frozen=True)
class MtpNames:
    embedding_norm: str = "mtp.pre_fc_norm_embedding"
    hidden_norm: str = "mtp.pre_fc_norm_hidden"
    projection: str = "mtp.fc"
    norm: str = "mtp.norm"


@dataclass(frozen=True, kw_only=True)
class TrailingLayerSpec(LayerSpec):
    """DeepSeek's and GLM's checkpoints hold the whole head as one more of the model's layers."""

    module: str

    @property
    def head_names(self) -> MtpNames:
        return MtpNames(*(f"{self.module}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")))

    def build(self, b: Builder, residual: Residual) -> Layer:
        return super().build(replace(b, prefix=f"{self.module}."), residual)


def with_trailing_head(config: Fields, model: ModelSpec) -> ModelSpec:
    """Its layer is like the model's last."""
    if not config.integer("num_nextn_predict_layers", 0, minimum=0):
        return model
    module = f"{model.names.layers}.{len(model.layers)}"
    return replace(model, mtp_layer=TrailingLayerSpec(**vars(model.layers[-1]), module=module))


def mtp_model(target: ModelSpec, layer: LayerSpec) -> ModelSpec:
    own = layer.head_names if isinstance(layer, TrailingLayerSpec) else MtpNames()
    names, joined = replace(target.names, layers="mtp.layers", norm=own.norm), JoinedSpec(target.input, own)
    return replace(target, input=joined, decoder=KeepingDecoder, layers=(layer,), names=names, extends_target=True)


@dataclass(frozen=True)
class JoinedSpec:
    tokens: InputSpec
    names: MtpNames

    def build(self, model: ModelSpec, b: Builder, residual: Residual) -> "Joined":
        return Joined(self, model, b, residual)


class Joined:
    def __init__(self, spec: JoinedSpec, model: ModelSpec, b: Builder, residual: Residual) -> None:
        self.tokens, self.kept = spec.tokens.build(model, b, residual), _hidden_rows(b)
        self.embedding_norm, self.hidden_norm = b.norm(spec.names.embedding_norm), b.norm(spec.names.hidden_norm)
        self.joined = b.scratch(2 * b.hidden_size)
        self.projection = b.linear(spec.names.projection, 2 * b.hidden_size, residual.update)

    def __call__(self, step: Step) -> Tensor:
        assert step.extras.slots
        embedding, hidden = self.joined(step).tensor_split(2, dim=1)
        step.ops.norm(self.tokens(step), self.embedding_norm.value, embedding, step.live)
        step.ops.take_rows(self.kept.tensors[0].flatten(0, 1), step.extras.slots[1], hidden, step.live)
        self.hidden_norm(hidden, step)
        return self.projection(self.joined(step), step)


class KeepingDecoder(Decoder):
    """Finishes every token, to keep its hidden row. Picking rows is then only a copy."""

    def __init__(self, layers: Sequence[LayerSpec], norm: str, b: Builder, residual: Residual) -> None:
        super().__init__(layers, norm, b, residual)
        self.kept = _hidden_rows(b)

    def start(self, x: Tensor, step: Step) -> None:
        assert step.extras.slots
        super().start(x, step)
        step.ops.put_rows(super().finish(step), step.extras.slots[0], self.kept.tensors[0].flatten(0, 1), step.live)

    def finish(self, step: Step) -> Tensor:
        return self.residual.update.pick(self.residual.normed.tensor, step)


def _hidden_rows(b: Builder) -> Cache:
    entry = (((BLOCK_TOKENS, b.hidden_size), b.activation_dtype),)
    return b.shared(HIDDEN_ROWS, lambda: b.cache(Cache("blocks", entry)))
