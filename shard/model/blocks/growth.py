"""Mistral's scaling of queries with their position."""

from functools import partial

import torch
from torch import Tensor

from lockstep.shard.model.builder import Builder
from lockstep.shard.model.rope import fill_query_scales
from lockstep.shard.model.step import Step


class QueryGrowth:
    """Multiplies a token's queries by 1 + beta * log(1 + position // period)."""

    def __init__(self, beta: float, period: int, b: Builder) -> None:
        self.table = b.table((beta, period), "positions", 1, partial(fill_query_scales, beta, period))
        self.factors = b.scratch(1, dtype=torch.float32)

    def __call__(self, q: Tensor, step: Step) -> None:
        step.ops.take_rows(self.table.tensor, step.batch.positions, self.factors(step), step.live)
        step.ops.multiply(q, self.factors(step), step.live)
