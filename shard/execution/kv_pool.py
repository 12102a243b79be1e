"""What each layer keeps of a sequence's past, and a rank's pools of it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.kernels.layouts import BLOCK_TOKENS, FP8_DTYPES, Heads, KvCache
from lockstep.kernels.ops import Ops
from lockstep.proto.shard_pb2 import Capacity
from lockstep.shard.model.partition import Partition


@dataclass(frozen=True)
class KvPool:
    layers: list[KvCache]
    slot_tokens: Tensor  # int32 [blocks, BLOCK_TOKENS]: the token ids, beside the main pool

    def clear(self) -> None:
        self.slot_tokens.zero_()
        for layer in self.layers:
            for tensor in vars(layer).values():
                if tensor is not None:
                    tensor.view(torch.uint8).zero_()


@dataclass(frozen=True)
class KvNeed:
    heads: Heads
    dtype: torch.dtype
    windowed: bool

    @property
    def entry_bytes(self) -> int:
        scale_bytes = 4 if self.dtype in FP8_DTYPES else 0
        return self.heads.kv * 2 * BLOCK_TOKENS * (self.heads.dim * self.dtype.itemsize + scale_bytes)

    def allocate(self, ops: Ops, layers: int, capacity: Capacity) -> Iterator[KvCache]:
        outer = (layers, capacity.window_blocks if self.windowed else capacity.num_blocks, self.heads.kv, 2)
        data = ops.empty((*outer, BLOCK_TOKENS * self.heads.dim), self.dtype)
        scales = ops.empty((*outer, BLOCK_TOKENS), torch.float32) if self.dtype in FP8_DTYPES else None
        return (KvCache(data[index], None if scales is None else scales[index]) for index in range(layers))


@dataclass(frozen=True)
class CacheShape:
    needs: tuple[KvNeed | int, ...]  # for each layer; a number is the earlier layer whose cache it reads
    window: int  # that all the windowed layers hold, or 0

    @property
    def block_bytes(self) -> int:
        return self._kv_bytes(windowed=False) + 4 * BLOCK_TOKENS

    @property
    def window_block_bytes(self) -> int:
        return self._kv_bytes(windowed=True)

    @property
    def slot_bytes(self) -> int:
        return 0

    def allocate(self, ops: Ops, capacity: Capacity) -> KvPool:
        """Nothing is written, so on the CPU an entry takes up memory only from its first use."""
        counts = Counter(need for need in self.needs if not isinstance(need, int))
        stocks = {need: need.allocate(ops, count, capacity) for need, count in counts.items()}
        layers: list[KvCache] = []
        for need in self.needs:
            layers.append(layers[need] if isinstance(need, int) else next(stocks[need]))
        return KvPool(layers, ops.empty((capacity.num_blocks, BLOCK_TOKENS), torch.int32))

    def _kv_bytes(self, windowed: bool) -> int:
        return sum(need.entry_bytes for need in self.needs if isinstance(need, KvNeed) and need.windowed == windowed)


def cache_shape(partition: Partition, dtype: torch.dtype, longest: int) -> CacheShape:
    """Windows get a pool only if a sequence of `longest` tokens outgrows them."""
    mixers = [layer.attention for layer in partition.config.layers]
    widest = max(mixer.window or 0 for mixer in mixers)
    window = widest if widest < longest else 0

    def need(index: int) -> KvNeed | int:
        mixer = mixers[index]
        if mixer.kv_from is not None:
            return mixer.kv_from
        return KvNeed(partition.layer_heads(index), dtype, windowed=bool(window and mixer.window))

    return CacheShape(tuple(map(need, range(len(mixers)))), window)
