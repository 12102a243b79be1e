"""Multi-token prediction: one more layer, which reads a token's embedding and the hidden row of the token before.

The model keeps each token's hidden row beside its keys and values. The head's own go there too, for its next draft.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lockstep.kernels.layouts import BLOCK_TOKENS
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.decoder import Decoder, LayerSpec
from lockstep.shard.model.parts import Cache
from lockstep.shard.model.spec import InputSpec, ModelSpec
from lockstep.shard.model.step import Step

HIDDEN_ROWS = "hidden rows"


def mtp_model(target: ModelSpec, layer: LayerSpec) -> ModelSpec:
    names, joined = replace(target.names, layers="mtp.layers", norm="mtp.norm"), JoinedSpec(target.input)
    return replace(target, input=joined, decoder=KeepingDecoder, layers=(layer,), names=names, extends_target=True)


@dataclass(frozen=True)
class JoinedSpec:
    tokens: InputSpec

    def build(self, model: ModelSpec, b: Builder, residual: Residual) -> "Joined":
        return Joined(self, model, b, residual)


class Joined:
    def __init__(self, spec: JoinedSpec, model: ModelSpec, b: Builder, residual: Residual) -> None:
        self.tokens, self.kept = spec.tokens.build(model, b, residual), _hidden_rows(b)
        self.embedding_norm, self.hidden_norm = b.norm("mtp.pre_fc_norm_embedding"), b.norm("mtp.pre_fc_norm_hidden")
        self.joined = b.scratch(2 * b.hidden_size)
        self.projection = b.linear("mtp.fc", 2 * b.hidden_size, residual.update)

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
