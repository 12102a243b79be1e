"""A rank's KV cache, and the token id of each slot beside it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.kernels.layouts import BLOCK_TOKENS, FP8_DTYPES, Heads, KvCache
from lockstep.kernels.ops import Ops


@dataclass(frozen=True)
class KvPool:
    layers: list[KvCache]
    slot_tokens: Tensor  # int32 [blocks, BLOCK_TOKENS]

    def clear(self) -> None:
        self.slot_tokens.zero_()
        for layer in self.layers:
            layer.data.view(torch.uint8).zero_()
            if layer.scales is not None:
                layer.scales.zero_()


@dataclass(frozen=True)
class KvShape:
    num_layers: int
    heads: Heads
    dtype: torch.dtype

    @property
    def block_bytes(self) -> int:
        scale_bytes = 4 if self.dtype in FP8_DTYPES else 0
        vectors = math.prod((self.num_layers, self.heads.kv, 2, BLOCK_TOKENS))
        return vectors * (self.heads.dim * self.dtype.itemsize + scale_bytes) + 4 * BLOCK_TOKENS

    def allocate(self, ops: Ops, num_blocks: int) -> KvPool:
        """Nothing is written, so on the CPU a block takes up memory only from its first use."""
        outer = (self.num_layers, num_blocks, self.heads.kv, 2)
        data = ops.empty((*outer, BLOCK_TOKENS * self.heads.dim), self.dtype)
        scales = ops.empty((*outer, BLOCK_TOKENS), torch.float32) if self.dtype in FP8_DTYPES else None
        layers = [KvCache(data[index], None if scales is None else scales[index]) for index in range(self.num_layers)]
        return KvPool(layers, ops.empty((num_blocks, BLOCK_TOKENS), torch.int32))
