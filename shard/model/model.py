"""A rank's part of a model: its input, decoder and head, first as declarations and then with their tensors."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lockstep.kernels.layouts import Batch, Extent, Heads
from lockstep.kernels.ops import Ops
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder, Needs
from lockstep.shard.model.lora import Lora
from lockstep.shard.model.partition import Gather, Partition
from lockstep.shard.model.parts import Projection
from lockstep.shard.model.spec import ModelSpec
from lockstep.shard.model.step import Extras, Step
from lockstep.shard.model.weights import ModelWeights
from lockstep.shard.weights.checkpoint import Checkpoint
from lockstep.shard.weights.sources import MatrixSource, Source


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
        self.sources: list[Source] = [
            each for each in dict.fromkeys(each.source for each in parameters) if each and each not in known
        ]

    def extent(self, tokens: int, sequences: int, logit_rows: int, positions: int) -> Extent:
        matrices = [each.source for each in self.needs.parameters if isinstance(each.source, MatrixSource)]
        num_experts = max(each.num_experts or 0 for each in matrices)
        return Extent(
            tokens=tokens,
            sequences=sequences,
            logit_rows=logit_rows,
            positions=positions,
            heads=covering(self.needs.heads or [Heads(1, 1, 2, 1)]),  # an encoder's attention takes no scratch
            features=max(num_experts, *self.needs.features, *(each.stored_width for each in matrices)),
            vocab_size=self.config.vocab_size if self.config.task.kind == "generate" else 1,
            num_experts=num_experts,
            experts_per_token=max(self.needs.experts_per_token, default=0),
        )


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
        self.blueprint.needs.arena.allocate(self.extent, self.ops)
        for parameter in self.blueprint.needs.parameters:
            if parameter.source:
                parameter.value = self.weights.by_source[parameter.source]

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


def widest(*extents: Extent) -> Extent:
    """One whose scratch memory serves them all."""
    sizes = {name: max(vars(each)[name] for each in extents) for name in vars(extents[0]) if name != "heads"}
    return Extent(heads=covering({each.heads for each in extents}), **sizes)


def covering(every: Collection[Heads]) -> Heads:
    """Heads that need as much scratch memory as any of these."""
    query = max(heads.query for heads in every)
    return Heads(query, query, max(heads.dim for heads in every), group=1) if len(every) > 1 else next(iter(every))
