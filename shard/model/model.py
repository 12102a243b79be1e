"""A rank's part of a model: its input, decoder and head, first as declarations and then with their tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep.kernels.layouts import Batch, Extent
from lockstep.kernels.ops import Ops
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder, Needs, covering
from lockstep.shard.model.lora import Lora
from lockstep.shard.model.partition import Gather, Partition
from lockstep.shard.model.parts import Projection
from lockstep.shard.model.spec import ModelSpec
from lockstep.shard.model.step import Extras, Step
from lockstep.shard.model.weights import ModelWeights
from lockstep.shard.weights.checkpoint import Checkpoint
from lockstep.shard.weights.sources import Source


class Blueprint:
    """The blocks and what they need. It follows from the config alone, and takes no memory."""

    def __init__(
        self,
        config: ModelSpec,
        partition: Partition = Partition(),  # noqa: B008 (it is frozen)
        activation_dtype: torch.dtype = torch.float32,
        kv_dtype: torch.dtype = torch.float32,
        target: "Blueprint | None" = None,
    ) -> None:
        """With a `target`, this one declares only what that lacks."""
        self.config, self.partition = config, partition
        self.needs: Needs = Needs(shared=dict(target.needs.shared) if target else {})
        b = Builder(
            needs=self.needs,
            partition=partition,
            formats=config.formats,
            activation_dtype=activation_dtype,
            kv_dtype=kv_dtype,
            hidden_size=config.hidden_size,
            norm_spec=config.norm,
            scopes=(self.needs.arena,),
        )
        residual, names, parameters = Residual(b), config.names, self.needs.parameters
        self.input = config.input.build(config, b.within(), residual)
        self.head = config.head.build(config, b)
        first = len(parameters)
        stack = replace(b, stack=names.layers, transposed=names.transposed)
        self.decoder = config.decoder(config.layers, names.norm, stack, residual)
        self.layer_projections = [each.source for each in parameters[first:] if isinstance(each, Projection)]

        known = set(target.sources if target else ())
        self.sources: list[Source] = [each for each in self.needs.sources() if each not in known]

    def extent(self, tokens: int, sequences: int, logit_rows: int, positions: int) -> Extent:
        vocab_size = self.config.vocab_size if self.config.task.kind == "generate" else 1
        return self.needs.extent(tokens, sequences, logit_rows, positions, vocab_size)


@dataclass
class Model:
    """Gives a blueprint its weights and scratch, so each needs its own. The pools fill in its caches."""

    blueprint: Blueprint
    weights: ModelWeights
    extent: Extent
    ops: Ops
    gather: Gather | None = None
    lora: Lora | None = None
    on_update: Callable[[Checkpoint], None] | None = None  # is given the open files of new weights, to close

    def __post_init__(self) -> None:
        self.config = self.blueprint.config
        provide(self.blueprint.needs, self.weights, self.extent, self.ops)

    def forward(self, batch: Batch, extras: Extras) -> None:
        step = self._step(batch, extras)
        self.blueprint.decoder.start(self.blueprint.input(step), step)

    def logits(self, batch: Batch, extras: Extras, token_rows: Tensor, count: Tensor) -> Tensor:
        """The head's float32 rows at the given tokens of the last `forward`. The next call overwrites them."""
        head, tokens = self.blueprint.head, self._step(batch, extras)
        picked = tokens.pick(token_rows, count)
        return head(self.blueprint.decoder.finish(tokens if head.reads_every_token else picked), picked)

    def _step(self, batch: Batch, extras: Extras) -> Step:
        gather = self.gather if self.blueprint.partition.world_size > 1 else None
        return Step(self.ops, gather, self.lora, batch, extras, batch.num_tokens)


def provide(needs: Needs, weights: ModelWeights, extent: Extent, ops: Ops) -> None:
    """Gives blocks the scratch and the weights that they declared."""
    needs.arena.allocate(extent, ops)
    for parameter in needs.parameters:
        if parameter.source:
            parameter.value = weights.by_source[parameter.source]


def widest(*extents: Extent) -> Extent:
    """One whose scratch memory serves them all."""
    sizes = {name: max(vars(each)[name] for each in extents) for name in vars(extents[0]) if name != "heads"}
    return Extent(heads=covering({each.heads for each in extents}), **sizes)
