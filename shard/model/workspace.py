"""Every buffer that the model's steps use, allocated once for the largest step and sized from the config alone."""

import math

import torch
from torch import Tensor

from lockstep.kernels.layouts import Extent, Heads
from lockstep.kernels.ops import Ops
from lockstep.shard.model.partition import Partition
from lockstep.shard.model.rope import fill_query_scales, fill_rotary_table
from lockstep.shard.model.spec import AttentionSpec, ModelSpec

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]


def step_extent(
    config: ModelSpec, partition: Partition, *, tokens: int, sequences: int, logit_rows: int, positions: int
) -> Extent:
    experts = config.experts
    widths = [config.hidden_size * (1 + config.is_mtp), _attended_width(config), config.layer_inputs_width]
    widths += [width for mlp in config.mlps for width in (mlp.width, mlp.num_experts or 0)]
    widths += [4 * config.delta.value_heads] if config.delta else []
    return Extent(
        tokens=tokens,
        sequences=sequences,
        logit_rows=logit_rows,
        positions=positions,
        heads=largest_heads(partition),
        features=max(widths),
        vocab_size=config.vocab_size,
        num_experts=(experts.num_experts or 0) if experts else 0,
        experts_per_token=experts.per_token if experts else 0,
    )


def gather_shapes(config: ModelSpec, extent: Extent) -> list[tuple[int, int]]:
    """The rows and width of the largest buffers that ranks gather: activations, and last the float32 logits."""
    rows = max(extent.tokens, extent.logit_rows)
    inner = [(rows * mlp.per_token, mlp.width) for mlp in config.mlps]
    widths = [_attended_width(config), config.layer_inputs_width]
    widths += [_whole_qkv_width(config, attention) for attention in config.attentions if attention.norms_rows]
    others = [(extent.tokens, width) for width in widths if width]
    return [(rows, config.hidden_size), *others, *inner, (extent.logit_rows, config.vocab_size)]


def workspace_bytes(config: ModelSpec, partition: Partition, extent: Extent, activation_dtype: torch.dtype) -> int:
    layout = _layout(config, partition, extent, activation_dtype)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())


class Workspace:
    def __init__(self, config: ModelSpec, partition: Partition, extent: Extent, ops: Ops) -> None:
        layout = _layout(config, partition, extent, ops.activation_dtype)
        self.buffers = buffers = {name: ops.empty(shape, dtype).zero_() for name, (shape, dtype) in layout.items()}
        self.rotary = {rope: buffers[f"rotary {index}"] for index, rope in enumerate(config.ropes)}
        for rope, table in self.rotary.items():
            fill_rotary_table(rope, table)
        self.query_scales = buffers["query_scales"]
        if config.query_growth:
            fill_query_scales(*config.query_growth, self.query_scales)
        self.slopes = None
        if config.slopes:
            self.slopes = buffers["slopes"].copy_(torch.tensor([config.slopes[head] for head in partition.query_heads]))
        self.logits = buffers["logits"]

        self.residual = buffers["residual"]
        self.layer_inputs = buffers["layer_inputs"]
        self._input_width = config.layer_inputs.width if config.layer_inputs else 0
        # These outlast `Decoder.forward`, and `Decoder.logits` picks its rows from each into the second.
        self.carried = [
            (self.residual, buffers["picked_residual"]),
            (self.attended(extent.tokens, buffers["picked_attended"].shape[1]), buffers["picked_attended"]),
            (self.layer_input(len(config.layers) - 1), buffers["picked_input"]),
        ]

        self.normed = buffers["normed"]
        self.update = buffers["update"]  # what the embedding, attention or the MLP adds to the residual

        self.delta_gates = buffers["delta_gates"]
        self.shared = buffers["shared"]  # the shared expert's output
        self.row_weights = buffers["row_weights"]
        self.router_logits = buffers["router_logits"]
        self.expert_ids = buffers["expert_ids"]
        self.shares = buffers["shares"]

    def layer_input(self, index: int) -> Tensor:
        """No columns wide, unless the model has per-layer embeddings."""
        return self.layer_inputs[:, index * self._input_width : (index + 1) * self._input_width]

    def attended(self, *shape: int) -> Tensor:
        return self.buffers["attended"][: math.prod(shape)].view(shape)

    def projected(self, *shape: int) -> Tensor:
        """Holds qkv, then the experts' outputs. Each is used up before the next is written."""
        return self.buffers["projected"][: math.prod(shape)].view(shape)

    def inner(self, *shape: int) -> Tensor:
        """The MLP's activation."""
        return self.buffers["inner"][: math.prod(shape)].view(shape)


def _layout(config: ModelSpec, partition: Partition, extent: Extent, activation: torch.dtype) -> Layout:
    rows, picked = max(extent.tokens, extent.logit_rows), extent.logit_rows
    hidden, chosen, inputs = config.hidden_size, extent.experts_per_token, config.layer_inputs_width
    last_query, delta = (
        config.attended_width(config.layers[-1].attention),
        config.delta and partition.delta_heads(config.delta),
    )
    inner = [mlp.per_token * mlp.width for mlp in config.mlps] + [inputs // len(config.layers)]
    inner += [delta.channels if delta else 0, 2 * hidden * config.is_mtp]
    inner += [_whole_qkv_width(config, attention) for attention in config.attentions if attention.norms_rows]
    routed, shared = rows if config.experts else 0, rows if config.experts and config.experts.shared else 0
    rotary = ((extent.positions, rope.dim or config.head_dim) for rope in config.ropes)
    return {
        **{f"rotary {index}": (shape, torch.float32) for index, shape in enumerate(rotary)},
        "query_scales": ((extent.positions if config.query_growth else 0, 1), torch.float32),
        "slopes": ((len(partition.query_heads) if config.slopes else 0,), torch.float32),
        "logits": ((picked, config.vocab_size), torch.float32),
        "residual": ((extent.tokens, hidden), torch.float32),
        "attended": ((extent.tokens * _attended_width(config),), activation),
        "layer_inputs": ((extent.tokens, inputs), activation),
        "picked_residual": ((picked, hidden), torch.float32),
        "picked_attended": ((picked, last_query), activation),
        "picked_input": ((picked, inputs // len(config.layers)), activation),
        "normed": ((rows, hidden), activation),
        "update": ((rows, hidden), activation),
        "projected": ((rows * max(_projected_width(partition), chosen * len(partition.hidden)),), activation),
        "inner": ((rows * max(inner),), activation),
        "delta_gates": ((extent.tokens, 2 * delta.value if delta else 0), torch.float32),
        "shared": ((shared, hidden), activation),
        "row_weights": ((rows if config.query_growth else shared, 1), torch.float32),
        "router_logits": ((routed, (config.experts.num_experts or 0) if config.experts else 0), torch.float32),
        "expert_ids": ((routed, chosen), torch.int32),
        "shares": ((routed, chosen), torch.float32),
    }


def _attended_width(config: ModelSpec) -> int:
    return max(config.attended_width(layer.attention) for layer in config.layers)


def _whole_qkv_width(config: ModelSpec, attention: AttentionSpec) -> int:
    num_kv_heads, dim = config.kv_shape(attention)
    return (config.num_heads + 2 * num_kv_heads) * dim


def _projected_width(partition: Partition) -> int:
    config = partition.config
    widths = [len(partition.columns(config.layer_inputs_width))] if config.layer_inputs else []
    if config.delta:
        widths.append(partition.delta_heads(config.delta).channels + len(partition.attended_columns(config.delta)))
    for attention in config.attentions:
        heads = partition.heads_of(attention)
        own = ((1 + attention.gated) * heads.query + 2 * heads.kv) * heads.dim
        widths.append(_whole_qkv_width(config, attention) if attention.norms_rows else own)
    return max(widths)


def largest_heads(partition: Partition) -> Heads:
    return _covering(set(map(partition.heads_of, partition.config.attentions)))


def widest(*extents: Extent) -> Extent:
    """One whose scratch memory serves them all."""
    sizes = {name: max(vars(each)[name] for each in extents) for name in vars(extents[0]) if name != "heads"}
    return Extent(heads=_covering({each.heads for each in extents}), **sizes)


def _covering(every: set[Heads]) -> Heads:
    """Heads that need as much scratch memory as any of these."""
    query = max(heads.query for heads in every)
    return Heads(query, query, max(heads.dim for heads in every), group=1) if len(every) > 1 else next(iter(every))
