"""Mapping a pool's first blocks ahead of their use."""

import psutil
import torch

from lockstep.kernels.cpu.arena import Arena
from lockstep.shard.execution.kv_pool import KvPool

MIB = 1 << 20


def test_prefaulting_maps_only_the_first_blocks_and_changes_no_byte():
    cache = Arena().empty((256 * MIB,), torch.uint8)
    cache[:100] = 7
    before = psutil.Process().memory_info().rss
    KvPool([cache], torch.empty(0), first_blocks=[cache[64 : 64 * MIB]]).prefault()
    assert 56 * MIB < psutil.Process().memory_info().rss - before < 80 * MIB
    assert cache[:100].eq(7).all() and not cache[100 : 64 * MIB].any()
