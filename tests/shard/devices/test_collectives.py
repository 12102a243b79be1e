"""Ranks as threads of this process, over each transport."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from transformers import CONFIG_MAPPING  # noqa: F401 (threads that import it first, together, can fail)

from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.devices.collectives import join_ranks
from lockstep.shard.devices.shared_memory import share_memory
from lockstep.shard.model.partition import Split
from tests.shard.card import Card
from tests.shard.harness import Loaded, bits, settings_for
from tests.shard.traffic import random_steps


def on_every_rank(world_size, work):
    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(work, range(world_size)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_padded_gather_takes_even_uneven_and_empty_ranges(small_model, run_dir, dtype):
    whole = torch.randn(5, 12).to(dtype)
    # Rank 0 has the same range of the same width in the first two, and must not take one for the other.
    tilings = [(0, 4, 8, 12), (0, 4, 5, 12), (0, 7, 7, 12)]

    def gathered(rank):
        shard = Loaded(settings_for(small_model, run_dir, rank=rank, world_size=3), Card())
        planner = shard.planner
        arena, extent = planner.ranks[rank][0].needs.arena, planner.extents(rank, shard.capacity)[0]
        link = join_ranks(replace(shard.settings, device="card"), shard.device, [(arena, extent)])
        assert not link.capturable
        buffers = [torch.full_like(whole, torch.nan) for _ in tilings]
        for rows in (2, 5):
            for buffer, cuts in zip(buffers, tilings, strict=True):
                start, stop = list(pairwise(cuts))[rank]
                buffer[:rows, start:stop] = whole[:rows, start:stop]
                link.gather(buffer[:rows], Split(cuts, rank), torch.tensor([rows], dtype=torch.int32))
        return buffers

    assert all(torch.equal(buffer, whole) for buffers in on_every_rank(3, gathered) for buffer in buffers)


@pytest.mark.parametrize("world_size", [2, 4])
def test_every_rank_samples_what_one_shard_does(expert_model, run_dir, world_size):
    def answers(rank, world_size=world_size):
        runner = Loaded(settings_for(expert_model, run_dir, rank=rank, world_size=world_size)).runner()
        return [bits(runner.run(step)) for step in random_steps(0)]

    assert on_every_rank(world_size, answers) == [answers(0, world_size=1)] * world_size


@pytest.mark.parametrize("has_memfd", [True, False])
def test_shared_memory_needs_no_room_in_dev_shm_and_leaves_no_file(small_model, run_dir, monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    regions = on_every_rank(
        3, lambda rank: share_memory(settings_for(small_model, run_dir, rank=rank, world_size=3), 2 << 20)
    )
    assert not any(region.any() for region in regions)
    regions[1][-1] = 7
    assert [region[-1] for region in regions] == [7, 7, 7]
    maps = Path("/proc/self/maps").read_text().splitlines()
    (mapping,) = (line for line in maps if line.startswith(f"{regions[0].data_ptr():x}-"))
    assert "/dev/shm" not in mapping
    assert mapping.endswith("(deleted)")
    assert not os.listdir(run_dir)


def test_shared_memory_that_cannot_be_had_names_its_size(small_model, run_dir, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(StartupError, match=r"2,097,152 bytes.*No space left.*--max-batch-prefill-tokens"):
        share_memory(settings_for(small_model, run_dir, world_size=2), 2 << 20)
