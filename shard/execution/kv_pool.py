"""A rank's pools, which hold the caches that its blocks have declared."""

import ctypes
import mmap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.kernels.layouts import BLOCK_TOKENS
from lockstep.kernels.ops import Ops
from lockstep.proto.shard_pb2 import Capacity
from lockstep.shard.model.model import Blueprint
from lockstep.shard.model.parts import Cache, Entry

PREFAULT_TOKENS, PREFAULT_BYTES = 4096, 256 << 20  # whichever is less
MADV_POPULATE_WRITE = 23


@dataclass(frozen=True)
class KvPool:
    tensors: list[Tensor]
    slot_tokens: Tensor  # int32 [blocks, BLOCK_TOKENS]: the token ids, beside the main pool
    first_blocks: list[Tensor]  # the part of each cache that the first requests get

    def clear(self) -> None:
        for tensor in (*self.tensors, self.slot_tokens):
            tensor.view(torch.uint8).zero_()

    def prefault(self) -> None:
        """Maps the first blocks of a pool in host memory. No byte changes, so steps may run meanwhile.

        Linux before 5.14 refuses, and leaves it to their first use.
        """
        for part in self.first_blocks:
            start, before = part.data_ptr(), part.data_ptr() % mmap.PAGESIZE
            span = ctypes.c_void_p(start - before), ctypes.c_size_t(before + part.nbytes)
            ctypes.CDLL(None).madvise(*span, MADV_POPULATE_WRITE)


class CacheShape:
    def __init__(self, blueprints: Sequence[Blueprint], longest: int) -> None:
        """Windows get a pool only if a sequence of `longest` tokens outgrows them, and a draft model's never do."""
        own, caches = blueprints[0].needs.caches, [cache for each in blueprints for cache in each.needs.caches]
        widest = max((cache.window or 0 for cache in own), default=0)
        self.window = widest if widest < longest else 0  # that all the windowed layers hold
        self._windowed = [cache for cache in own if cache.window and self.window]
        self._main = [cache for cache in caches if cache.pool == "blocks" and cache not in self._windowed]
        self._states = [cache for cache in caches if cache.pool == "states"]
        self.block_bytes = sum(cache.entry_bytes for cache in self._main) + 4 * BLOCK_TOKENS
        self.window_block_bytes = sum(cache.entry_bytes for cache in self._windowed)
        self.slot_bytes = sum(cache.entry_bytes for cache in self._states)

    def allocate(self, ops: Ops, capacity: Capacity) -> KvPool:
        """Nothing is written, so on the CPU an entry takes up memory only from its first use."""
        tensors = [
            *_allocate(self._main, capacity.num_blocks, ops),
            *_allocate(self._windowed, capacity.window_blocks, ops),
            *_allocate(self._states, capacity.state_slots - 1, ops),
        ]
        count = min(PREFAULT_TOKENS // BLOCK_TOKENS, PREFAULT_BYTES // self.block_bytes)
        first_blocks = [tensor[:count] for cache in self._main for tensor in cache.tensors]
        return KvPool(tensors, ops.empty((capacity.num_blocks, BLOCK_TOKENS), torch.int32), first_blocks)


def _allocate(caches: Sequence[Cache], entries: int, ops: Ops) -> list[Tensor]:
    """Like caches share their allocations, since a device rounds each one up."""
    alike: dict[Entry, list[Cache]] = defaultdict(list)
    for cache in caches:
        alike[cache.entry].append(cache)
    tensors = []
    for entry, group in alike.items():
        stacks = [ops.empty((len(group), entries, *shape), dtype) for shape, dtype in entry]
        for index, cache in enumerate(group):
            cache.tensors = [stack[index] for stack in stacks]
        tensors += stacks
    return tensors
