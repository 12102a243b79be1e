"""Every buffer that the model's steps use, allocated once for the largest step and sized from the config alone."""

import math

import torch
from torch import Tensor

from lockstep.kernels.layouts import Extent
from lockstep.kernels.ops import Ops
from lockstep.shard.model.partition import Partition
from lockstep.shard.model.rope import fill_rotary_table
from lockstep.shard.model.spec import ModelSpec

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]


def step_extent(
    config: ModelSpec, partition: Partition, *, tokens: int, sequences: int, logit_rows: int, positions: int
) -> Extent:
    experts = config.experts
    widths = [config.hidden_size, config.num_heads * config.head_dim, _qkv_width(partition)]
    for mlp in config.mlps:
        widths += [mlp.width, config.hidden_size + 2 * len(partition.columns(mlp.width)), mlp.num_experts or 0]
    return Extent(
        tokens=tokens,
        sequences=sequences,
        logit_rows=logit_rows,
        positions=positions,
        heads=partition.heads,
        features=max(widths),
        vocab_size=config.vocab_size,
        num_experts=(experts.num_experts or 0) if experts else 0,
        experts_per_token=experts.per_token if experts else 0,
    )


def gather_shapes(config: ModelSpec, extent: Extent) -> list[tuple[int, int]]:
    """The rows and width of the largest buffers that ranks gather: activations, and last the float32 logits."""
    rows = max(extent.tokens, extent.logit_rows)
    inner = [(rows * mlp.per_token, mlp.width) for mlp in config.mlps]
    attended = (extent.tokens, config.num_heads * config.head_dim)
    return [(rows, config.hidden_size), attended, *inner, (extent.logit_rows, config.vocab_size)]


def workspace_bytes(config: ModelSpec, partition: Partition, extent: Extent, activation_dtype: torch.dtype) -> int:
    layout = _layout(config, partition, extent, activation_dtype)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())


class Workspace:
    def __init__(self, config: ModelSpec, partition: Partition, extent: Extent, ops: Ops) -> None:
        layout = _layout(config, partition, extent, ops.activation_dtype)
        self.buffers = buffers = {name: ops.empty(shape, dtype).zero_() for name, (shape, dtype) in layout.items()}
        self.rotary = dict(zip(config.ropes, buffers["rotary"], strict=True))
        for rope, table in self.rotary.items():
            fill_rotary_table(rope, table)
        self.logits = buffers["logits"]

        # These two outlast `Decoder.forward`, and `Decoder.logits` picks its rows from them.
        self.residual = buffers["residual"]
        self.attended = buffers["attended"]
        self.picked_residual = buffers["picked_residual"]
        self.picked_attended = buffers["picked_attended"]

        self.normed = buffers["normed"]
        self.update = buffers["update"]  # what the embedding, attention or the MLP adds to the residual

        self.router_logits = buffers["router_logits"]
        self.expert_ids = buffers["expert_ids"]
        self.shares = buffers["shares"]

    def projected(self, *shape: int) -> Tensor:
        """Holds qkv, then the experts' outputs. Each is used up before the next is written."""
        return self.buffers["projected"][: math.prod(shape)].view(shape)

    def inner(self, *shape: int) -> Tensor:
        """The MLP's activation."""
        return self.buffers["inner"][: math.prod(shape)].view(shape)


def _layout(config: ModelSpec, partition: Partition, extent: Extent, activation: torch.dtype) -> Layout:
    rows, picked = max(extent.tokens, extent.logit_rows), extent.logit_rows
    hidden, query, chosen = config.hidden_size, config.num_heads * config.head_dim, extent.experts_per_token
    inner = max(mlp.per_token * mlp.width for mlp in config.mlps)
    routed = rows if config.experts else 0
    return {
        "rotary": ((len(config.ropes), extent.positions, config.head_dim), torch.float32),
        "logits": ((picked, config.vocab_size), torch.float32),
        "residual": ((extent.tokens, hidden), torch.float32),
        "attended": ((extent.tokens, query), activation),
        "picked_residual": ((picked, hidden), torch.float32),
        "picked_attended": ((picked, query), activation),
        "normed": ((rows, hidden), activation),
        "update": ((rows, hidden), activation),
        "projected": ((rows * max(_qkv_width(partition), chosen * len(partition.hidden)),), activation),
        "inner": ((rows * inner,), activation),
        "router_logits": ((routed, extent.num_experts), torch.float32),
        "expert_ids": ((routed, chosen), torch.int32),
        "shares": ((routed, chosen), torch.float32),
    }


def _qkv_width(partition: Partition) -> int:
    return len(partition.query) + 2 * len(partition.kv)
