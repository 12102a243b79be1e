"""Gemma 4's per-layer embeddings: each layer ends by gating in a few values that follow from the token alone."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.kernels.layouts import Activation
from lockstep.shard.model.arena import Buffer
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.decoder import Layer, LayerSpec
from lockstep.shard.model.inputs.tokens import Tokens, TokensSpec
from lockstep.shard.model.partition import columns_of, scaled
from lockstep.shard.model.parts import Normalization
from lockstep.shard.model.spec import ModelSpec
from lockstep.shard.model.step import Step

INPUTS = "per-layer inputs"


@dataclass(frozen=True)
class PerLayerSpec(TokensSpec):
    width: int  # for each layer
    vocab_size: int
    pad_id: int = field(compare=False)  # an image's tokens take its row of the table

    def build(self, model: ModelSpec, b: Builder, residual: Residual) -> Tokens:
        return PerLayer(self, model, b, residual)


class PerLayer(Tokens):
    """A layer's input is a blend of a projection of the embedding and a row of a table.

    The projection reads the embedding before its scale, so a tower's rows are stored without that too.
    """

    def __init__(self, spec: PerLayerSpec, model: ModelSpec, b: Builder, residual: Residual) -> None:
        super().__init__(spec, model, b, residual)
        columns = b.partition.columns(len(model.layers) * spec.width, "inputs for its layers")
        self.width, self.inputs = spec.width, b.shared(INPUTS, lambda: b.result(columns))
        self.projection = b.linear("model.per_layer_model_projection", b.hidden_size, self.inputs)
        norm = b.norm_source("model.per_layer_projection_norm", (spec.width,), [range(spec.width)] * len(model.layers))
        self.inputs_norm = b.declare(Normalization(norm))
        rows = b.rows("model.embed_tokens_per_layer", spec.vocab_size)
        self.inputs_table = b.parameter(table := b.lookup_table(rows, columns.total, columns.own))
        self.looked_up, self.pad_row = b.scratch(len(table.columns)), b.scratch(len(table.columns), length=1)
        self.own_columns = scaled(columns.own, 1, -table.columns.start)
        lookup = torch.tensor([spec.pad_id, 1])  # the ids and their count
        self.pad_lookup = b.table("pad token", 1, 2, lambda table: table.view(torch.int32).copy_(lookup))

    def __call__(self, step: Step) -> Tensor:
        self.look_up(step)
        ops, x, looked_up = step.ops, step.place_stored(self.out.gather(step)), self.looked_up(step)
        self.inputs_norm(self.projection(x, step), step, self.width)
        ops.embed(step.batch.token_ids, self.inputs_table.value.weight, looked_up, step.live)
        self._pad_images(looked_up, step)
        ops.rescale(looked_up, math.sqrt(self.width / 2), step.live)
        ops.add(self.inputs.own(step), columns_of(looked_up, self.own_columns), step.live, math.sqrt(1 / 2))
        self.inputs.gather(step)
        return self.norm(x, step)

    def _pad_images(self, looked_up: Tensor, step: Step) -> None:
        if (store := step.extras.store) is not None and (rows := step.extras.stored_rows) is not None:
            ids, count = self.pad_lookup.tensor.view(torch.int32)[0].split(1)
            step.ops.embed(ids, self.inputs_table.value.weight, self.pad_row.tensor, count)
            step.ops.place_rows(self.pad_row.tensor.expand(len(store), -1), rows, looked_up, step.live)


@dataclass(frozen=True, kw_only=True)
class GatedLayerSpec(LayerSpec):
    """It then gates in its own input, if that has any width, and ends with a learned factor on the residual."""

    width: int
    activation: Activation

    def build(self, b: Builder, residual: Residual) -> Layer:
        return GatedLayer(self, b, residual)


class GatedLayer(Layer):
    def __init__(self, spec: GatedLayerSpec, b: Builder, residual: Residual) -> None:
        super().__init__(spec, b, residual)
        self.scalar, self.columns = (
            b.parameter(b.vector("layer_scalar", (1,))),
            scaled(range(b.layer, b.layer + 1), spec.width),
        )
        if spec.width:
            b, columns = b.within(), b.partition.columns(spec.width, "inputs for each layer")
            self.inputs: Buffer = b.needs.shared[INPUTS]
            self.gate = b.linear("per_layer_input_gate", b.hidden_size, b.scratch(columns), activation=spec.activation)
            self.picked = b.scratch(spec.width, length="logit_rows")
            self.output = b.linear("per_layer_projection", spec.width, residual.update)
            self.post_norm = b.norm("post_per_layer_input_norm")

    def finish(self, x: Tensor, step: Step) -> Tensor:
        x = super().finish(x, step)
        if self.columns:
            gate = self.gate(self.residual.add_and_norm(x, Normalization(), step), step)
            step.ops.multiply(gate, self.picked.pick(columns_of(self.inputs.tensor, self.columns), step), step.live)
            x = self.post_norm(self.output(gate, step), step)
        for term in (self.residual(step), x):
            step.ops.multiply(term, self.scalar.value.expand(step.rows, 1), step.live)
        return x
