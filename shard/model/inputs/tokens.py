"""Token embeddings. Each rank looks up its own columns of the table."""

from dataclasses import dataclass, replace

from torch import Tensor

from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.partition import columns_of
from lockstep.shard.model.parts import Parameter
from lockstep.shard.model.spec import ModelSpec
from lockstep.shard.model.step import Step
from lockstep.shard.weights.loader import Linear
from lockstep.shard.weights.sources import MatrixSource, Rows


@dataclass(frozen=True, kw_only=True)
class TokensSpec:
    scale: float = 1.0
    norm: str | None = None  # the module of a norm on them

    def build(self, model: ModelSpec, b: Builder, residual: Residual) -> "Tokens":
        return Tokens(self, model, b, residual)


class Tokens:
    def __init__(self, spec: TokensSpec, model: ModelSpec, b: Builder, residual: Residual) -> None:
        source = b.lookup_table(table_rows(model, b), b.hidden_size, residual.columns.own, model.tied)
        self.table, self.held = b.parameter(source), source.columns
        self.out, self.norm = residual.update, b.norm(spec.norm, spec.scale)

    def __call__(self, step: Step) -> Tensor:
        self.look_up(step)
        return step.place_stored(self.norm(self.out.gather(step), step))

    def look_up(self, step: Step) -> None:
        step.ops.embed(step.batch.token_ids, self.table.value.weight, columns_of(self.out(step), self.held), step.live)


@dataclass(frozen=True)
class LearnedPositionsSpec(TokensSpec):
    """Adds a row of a second table for each position."""

    module: str
    first_row: int = 0

    def build(self, model: ModelSpec, b: Builder, residual: Residual) -> Tokens:
        return LearnedPositions(self, model, b, residual)


class LearnedPositions(Tokens):
    def __init__(self, spec: LearnedPositionsSpec, model: ModelSpec, b: Builder, residual: Residual) -> None:
        super().__init__(spec, model, b, residual)
        rows = b.rows(spec.module, end := spec.first_row + model.max_positions, range(spec.first_row, end))
        self.positions = b.parameter(MatrixSource((rows,), b.hidden_size, residual.columns.own, b.formats.plain))
        self.looked_up = b.scratch(len(residual.columns.own))

    def look_up(self, step: Step) -> None:
        super().look_up(step)
        self._add(step.batch.positions, self.positions, step)

    def _add(self, ids: Tensor, table: Parameter[Linear], step: Step) -> None:
        step.ops.embed(ids, table.value.weight, self.looked_up(step), step.live)
        step.ops.add(self.out.own(step), self.looked_up(step), step.live)


def table_rows(model: ModelSpec, b: Builder) -> Rows:
    """Of two tied tensors, safetensors' own `save_model` keeps the head."""
    table, head = b.rows(model.names.embedding, model.vocab_size), b.rows(model.names.head, model.vocab_size)
    return replace(table, fallbacks=(head,), tied=model.names.head) if model.tied else table
