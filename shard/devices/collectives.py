"""How ranks exchange columns. They gather and never reduce, so no transport can change a bit.

`gather(buffer, split, live)`: this rank has written its own columns of a contiguous buffer, [tokens, width] or
[tokens, k, width], and afterwards every rank holds all columns. The ranks' parts may be uneven or empty.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroupGloo, Store

from lockstep.kernels.cpu.gather import SharedGather, region_bytes
from lockstep.kernels.layouts import Extent
from lockstep.kernels.ops import Ops
from lockstep.proto.settings import ShardSettings
from lockstep.shard.devices.device import AllGather, Device
from lockstep.shard.devices.shared_memory import share_memory
from lockstep.shard.model.arena import Arena
from lockstep.shard.model.partition import Gather, Split, columns_of

Arenas = Sequence[tuple[Arena, Extent]]


@dataclass(frozen=True)
class Link:
    gather: Gather | None
    capturable: bool


def link_bytes(settings: ShardSettings, arenas: Arenas) -> int:
    """What a rank's gathers take beside the workspace."""
    if settings.world_size == 1:
        return 0
    if _shares_memory(settings):
        return -(-_region_bytes(arenas) // settings.world_size)
    return (1 + settings.world_size) * _part_bytes(arenas)


def join_ranks(settings: ShardSettings, device: Device, arenas: Arenas) -> Link:
    """Every rank calls this at about the same time, with the same buffers and extents."""
    if settings.world_size == 1:
        return Link(None, capturable=True)
    if _shares_memory(settings):
        region = share_memory(settings, _region_bytes(arenas))
        shared = SharedGather(device.ops, region, settings.rank, settings.world_size)  # type: ignore[arg-type]
        return Link(lambda buffer, split, live: shared(buffer, split.own.start, split.own.stop, live), capturable=True)
    store = _open_store(settings)
    own_transport = device.connect(store)
    part_bytes = _part_bytes(arenas)
    gather = PaddedGather(own_transport or _gloo(settings, store), device.ops, settings.world_size, part_bytes)
    return Link(gather, capturable=own_transport is not None)


class PaddedGather:
    """A gather through an all-gather of equal parts. It moves padding rows too, so a graph can hold it."""

    def __init__(self, all_gather: AllGather, ops: Ops, world_size: int, part_bytes: int) -> None:
        self._all_gather = all_gather
        self._world_size = world_size
        self._part = ops.empty((part_bytes,), torch.uint8).zero_()
        self._parts = ops.empty((world_size * part_bytes,), torch.uint8).zero_()

    def __call__(self, buffer: Tensor, split: Split, live: Tensor) -> None:
        buffer = buffer.flatten(0, -2)
        rows, width = buffer.shape
        part, parts = self._views(buffer.dtype, rows, split.widest)
        part[:, : len(split.own)].copy_(columns_of(buffer, split.own))
        # As bytes, since gloo knows fewer types than torch.
        self._all_gather(self._parts[: parts.nbytes], self._part[: part.nbytes])
        if split.widest * self._world_size == width:
            buffer.view(rows, self._world_size, split.widest).copy_(parts.transpose(0, 1))
        else:
            for theirs, (left, right) in zip(parts, pairwise(split.cuts), strict=True):
                buffer[:, left:right].copy_(theirs[:, : right - left])

    def _views(self, dtype: torch.dtype, rows: int, width: int) -> tuple[Tensor, Tensor]:
        size = rows * width * dtype.itemsize
        part, parts = self._part[:size], self._parts[: self._world_size * size]
        return part.view(dtype).view(rows, width), parts.view(dtype).view(self._world_size, rows, width)


def _shares_memory(settings: ShardSettings) -> bool:
    return settings.device == "cpu" and settings.rendezvous is None


def _gathered(arenas: Arenas) -> list[tuple[int, Split, torch.dtype]]:
    """The rows, columns and type of each buffer that is gathered."""
    buffers = ((buffer, extent) for arena, extent in arenas for buffer, _ in arena.layout(extent))
    return [(math.prod(each.shape(extent)[:-1]), each.split, each.dtype) for each, extent in buffers if each.split]


def _region_bytes(arenas: Arenas) -> int:
    return max(region_bytes(rows, split.total) for rows, split, _ in _gathered(arenas))


def _part_bytes(arenas: Arenas) -> int:
    return max(rows * split.widest * dtype.itemsize for rows, split, dtype in _gathered(arenas))


def _open_store(settings: ShardSettings) -> Store:
    store: Store
    timeout = timedelta(seconds=settings.startup_timeout_s)
    if (meeting := settings.rendezvous) is None:
        store = distributed.FileStore(str(Path(settings.run_dir, "store")), settings.world_size)
        store.set_timeout(timeout)
    else:
        store = distributed.TCPStore(
            meeting.host,
            meeting.port,
            settings.world_size,
            is_master=meeting.store_fd is not None,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=meeting.store_fd,
        )
    return distributed.PrefixStore(f"{settings.instance_id}/{settings.replica}", store)


def _gloo(settings: ShardSettings, store: Store) -> AllGather:
    """A group of our own making, since `init_process_group` would listen on whatever the host's name resolves to."""
    host = (settings.bind_host or settings.rendezvous.host) if settings.rendezvous else "127.0.0.1"
    options = ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [ProcessGroupGloo.create_device(hostname=host)]
    options._timeout = timedelta(seconds=settings.startup_timeout_s)
    options._threads = 1
    group: Any = ProcessGroupGloo(store, settings.rank, settings.world_size, options)

    def all_gather(out: Tensor, part: Tensor) -> None:
        group.allgather([list(out.chunk(settings.world_size))], [part]).wait()

    return all_gather
