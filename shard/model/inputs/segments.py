"""An encoder's embeddings: of the token, of its position, and of which text of a pair it is in."""

from dataclasses import dataclass, replace

from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.inputs.tokens import LearnedPositions, LearnedPositionsSpec, Tokens
from lockstep.shard.model.spec import ModelSpec
from lockstep.shard.model.step import Step
from lockstep.shard.weights.sources import MatrixSource


@dataclass(frozen=True)
class SegmentsSpec(LearnedPositionsSpec):
    num_types: int = 0
    types_module: str = "embeddings.token_type_embeddings"
    # RoBERTa counts positions from one past this id. A token with that id has it as its position, and is not counted.
    pad_id: int | None = None

    @property
    def first_position(self) -> int:
        return 0 if self.pad_id is None else self.pad_id + 1

    def build(self, model: ModelSpec, b: Builder, residual: Residual) -> Tokens:
        whole = replace(model, max_positions=self.first_position + model.max_positions)
        return (Segments if self.num_types else LearnedPositions)(self, whole, b, residual)


class Segments(LearnedPositions):
    def __init__(self, spec: SegmentsSpec, model: ModelSpec, b: Builder, residual: Residual) -> None:
        super().__init__(spec, model, b, residual)
        rows = b.rows(spec.types_module, spec.num_types)
        self.types = b.parameter(MatrixSource((rows,), b.hidden_size, residual.columns.own, b.formats.plain))

    def look_up(self, step: Step) -> None:
        super().look_up(step)
        assert step.extras.token_types is not None
        self._add(step.extras.token_types, self.types, step)
