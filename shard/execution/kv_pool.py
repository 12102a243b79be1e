"""What each layer keeps of a sequence's past, and a rank's pools of it."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.kernels.layouts import BLOCK_TOKENS, KV_CODES, DeltaHeads, Heads, KvCache
from lockstep.kernels.ops import Ops
from lockstep.proto.shard_pb2 import Capacity
from lockstep.shard.model.decoder import RecurrentState
from lockstep.shard.model.partition import Partition
from lockstep.shard.model.spec import AttentionSpec, DeltaSpec


@dataclass(frozen=True)
class KvPool:
    layers: list[KvCache | RecurrentState]
    slot_tokens: Tensor  # int32 [blocks, BLOCK_TOKENS]: the token ids, beside the main pool
    final_states: Tensor  # [blocks * BLOCK_TOKENS, hidden], likewise; no columns wide unless an MTP head reads them

    def clear(self) -> None:
        for tensor in (
            self.slot_tokens,
            self.final_states,
            *(each for layer in self.layers for each in vars(layer).values()),
        ):
            if tensor is not None and tensor.numel():
                tensor.view(torch.uint8).zero_()


@dataclass(frozen=True)
class KvNeed:
    heads: Heads
    dtype: torch.dtype
    windowed: bool

    @property
    def entry_bytes(self) -> int:
        scale_bytes = 4 if self.dtype in KV_CODES else 0
        return self.heads.kv * 2 * BLOCK_TOKENS * (self.heads.dim * self.dtype.itemsize + scale_bytes)

    def allocate(self, ops: Ops, layers: int, capacity: Capacity) -> Iterator[KvCache]:
        outer = (layers, capacity.window_blocks if self.windowed else capacity.num_blocks, self.heads.kv, 2)
        data = ops.empty((*outer, BLOCK_TOKENS * self.heads.dim), self.dtype)
        scales = ops.empty((*outer, BLOCK_TOKENS), torch.float32) if self.dtype in KV_CODES else None
        return (KvCache(data[index], None if scales is None else scales[index]) for index in range(layers))


@dataclass(frozen=True)
class StateNeed:
    heads: DeltaHeads
    taps: int

    @property
    def shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return (self.taps - 1, self.heads.channels), (self.heads.value, self.heads.key_dim * self.heads.value_dim)

    @property
    def entry_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.shapes))

    def allocate(self, ops: Ops, layers: int, capacity: Capacity) -> Iterator[RecurrentState]:
        pools = [ops.empty((layers, capacity.state_slots - 1, *shape), torch.float32) for shape in self.shapes]
        return (RecurrentState(*(pool[index] for pool in pools)) for index in range(layers))


@dataclass(frozen=True)
class CacheShape:
    needs: tuple[KvNeed | StateNeed | int, ...]  # for each layer; a number is the earlier layer whose cache it reads
    window: int  # that all the windowed layers hold, or 0
    final_width: int = 0
    final_dtype: torch.dtype = torch.float32

    @property
    def block_bytes(self) -> int:
        return self._kv_bytes(windowed=False) + BLOCK_TOKENS * (4 + self.final_width * self.final_dtype.itemsize)

    @property
    def window_block_bytes(self) -> int:
        return self._kv_bytes(windowed=True)

    @property
    def slot_bytes(self) -> int:
        return sum(need.entry_bytes for need in self.needs if isinstance(need, StateNeed))

    def with_draft(self, draft: Partition, kv_dtype: torch.dtype, activation_dtype: torch.dtype) -> "CacheShape":
        """A draft model's layers follow, in the main pool, so its blocks are the model's own."""
        needs = (
            each + len(self.needs) if isinstance(each, int) else each for each in cache_shape(draft, kv_dtype, 0).needs
        )
        return CacheShape(
            (*self.needs, *needs), self.window, draft.config.hidden_size * draft.config.is_mtp, activation_dtype
        )

    def allocate(self, ops: Ops, capacity: Capacity) -> KvPool:
        """Nothing is written, so on the CPU an entry takes up memory only from its first use."""
        counts = Counter(need for need in self.needs if not isinstance(need, int))
        stocks: dict[object, Iterator[KvCache | RecurrentState]] = {
            need: need.allocate(ops, count, capacity) for need, count in counts.items()
        }
        layers: list[KvCache | RecurrentState] = []
        for need in self.needs:
            layers.append(layers[need] if isinstance(need, int) else next(stocks[need]))
        final_states = ops.empty((capacity.num_blocks * BLOCK_TOKENS, self.final_width), self.final_dtype)
        return KvPool(layers, ops.empty((capacity.num_blocks, BLOCK_TOKENS), torch.int32), final_states)

    def _kv_bytes(self, windowed: bool) -> int:
        return sum(need.entry_bytes for need in self.needs if isinstance(need, KvNeed) and need.windowed == windowed)


def cache_shape(partition: Partition, dtype: torch.dtype, longest: int) -> CacheShape:
    """Windows get a pool only if a sequence of `longest` tokens outgrows them."""
    widest = max(each.window or 0 for each in partition.config.attentions)
    window = widest if widest < longest else 0

    def need(attention: AttentionSpec | DeltaSpec) -> KvNeed | StateNeed | int:
        if isinstance(attention, DeltaSpec):
            return StateNeed(partition.delta_heads(attention), attention.taps)
        if attention.kv_from is not None:
            return attention.kv_from
        return KvNeed(partition.heads_of(attention), dtype, windowed=bool(window and attention.window))

    return CacheShape(tuple(need(layer.attention) for layer in partition.config.layers), window)
