"""How ranks exchange columns. They gather and never reduce, so no transport can change a bit.

`gather(buffer, start, stop, live)`: this rank has written columns start:stop of a contiguous buffer, [tokens, width]
or [tokens, k, width], and afterwards every rank holds all columns. The ranks' ranges tile the width in rank order, and
may be uneven or empty.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lockstep.kernels.layouts import Extent
from lockstep.kernels.ops import Ops
from lockstep.proto.settings import ShardSettings
from lockstep.shard.devices.device import AllGather, Device
from lockstep.shard.devices.shared_memory import share_memory
from lockstep.shard.model.partition import Gather, Partition
from lockstep.shard.model.workspace import gather_shapes

if TYPE_CHECKING:
    from torch.distributed import Store


@dataclass(frozen=True)
class Link:
    gather: Gather | None
    capturable: bool


def link_bytes(settings: ShardSettings, partitions: Sequence[Partition], extent: Extent, dtype: torch.dtype) -> int:
    """What a rank's gathers take beside the workspace, with activations of `dtype`."""
    if settings.world_size == 1:
        return 0
    if _shares_memory(settings):
        return -(-_region_bytes(partitions[0], extent) // settings.world_size)
    return (1 + settings.world_size) * _part_bytes(partitions, extent, dtype)


def join_ranks(settings: ShardSettings, device: Device, partitions: Sequence[Partition], extent: Extent) -> Link:
    """Every rank calls this at about the same time, with the same extent but for its heads."""
    if settings.world_size == 1:
        return Link(None, capturable=True)
    if _shares_memory(settings):
        from lockstep.kernels.cpu.gather import SharedGather

        region = share_memory(settings, _region_bytes(partitions[0], extent))
        return Link(SharedGather(device.ops, region, settings.rank, settings.world_size), capturable=True)  # type: ignore[arg-type]
    store = _open_store(settings)
    own_transport = device.connect(store)
    part_bytes = _part_bytes(partitions, extent, device.ops.activation_dtype)
    gather = PaddedGather(own_transport or _gloo(settings, store), device.ops, settings.world_size, part_bytes)
    return Link(gather, capturable=own_transport is not None)


class PaddedGather:
    """A gather through an all-gather of equal parts. It moves padding rows too, so a graph can hold it."""

    def __init__(self, all_gather: AllGather, ops: Ops, world_size: int, part_bytes: int) -> None:
        self._all_gather = all_gather
        self._world_size = world_size
        self._part = ops.empty((part_bytes,), torch.uint8).zero_()
        self._parts = ops.empty((world_size * part_bytes,), torch.uint8).zero_()
        self._cuts: dict[tuple[int, int], list[int]] = {}

    def __call__(self, buffer: Tensor, start: int, stop: int, live: Tensor) -> None:
        buffer = buffer.flatten(0, -2)
        rows, width = buffer.shape
        cuts = self._cuts_of(buffer, stop)
        widest = max(right - left for left, right in pairwise(cuts))
        part, parts = self._views(buffer.dtype, rows, widest)
        part[:, : stop - start].copy_(buffer[:, start:stop])
        # As bytes, since gloo knows fewer types than torch.
        self._all_gather(self._parts[: parts.nbytes], self._part[: part.nbytes])
        if widest * self._world_size == width:
            buffer.view(rows, self._world_size, widest).copy_(parts.transpose(0, 1))
        else:
            for theirs, (left, right) in zip(parts, pairwise(cuts), strict=True):
                buffer[:, left:right].copy_(theirs[:, : right - left])

    def _cuts_of(self, buffer: Tensor, stop: int) -> list[int]:
        """Where the ranks' ranges meet. They are asked at a buffer's first gather, which is never in a capture."""
        key = (buffer.data_ptr(), buffer.shape[1])
        if key not in self._cuts:
            part, parts = self._views(torch.int32, 1, 1)
            part.fill_(stop)
            self._all_gather(self._parts[: parts.nbytes], self._part[: part.nbytes])
            self._cuts[key] = [0, *parts.flatten().tolist()]
        return self._cuts[key]

    def _views(self, dtype: torch.dtype, rows: int, width: int) -> tuple[Tensor, Tensor]:
        size = rows * width * dtype.itemsize
        part, parts = self._part[:size], self._parts[: self._world_size * size]
        return part.view(dtype).view(rows, width), parts.view(dtype).view(self._world_size, rows, width)


def _shares_memory(settings: ShardSettings) -> bool:
    return settings.device == "cpu" and settings.rendezvous is None


def _region_bytes(partition: Partition, extent: Extent) -> int:
    from lockstep.kernels.cpu.gather import region_bytes

    return max(region_bytes(rows, width) for rows, width in gather_shapes(partition.config, extent))


def _part_bytes(partitions: Sequence[Partition], extent: Extent, dtype: torch.dtype) -> int:
    *activations, logits = gather_shapes(partitions[0].config, extent)
    # Attention's output is cut between heads, and everything else between columns.
    own = (partition.attended_columns(each.attention) for partition in partitions for each in partition.config.layers)
    sizes = [extent.tokens * len(columns) * dtype.itemsize for columns in own]
    for (rows, width), itemsize in [*((shape, dtype.itemsize) for shape in activations), (logits, 4)]:
        sizes += [rows * len(partition.columns(width)) * itemsize for partition in partitions]
    return max(sizes)


def _open_store(settings: ShardSettings) -> Store:
    from torch import distributed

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
    from torch.distributed import ProcessGroupGloo

    host = (settings.bind_host or settings.rendezvous.host) if settings.rendezvous else "127.0.0.1"
    options = ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [ProcessGroupGloo.create_device(hostname=host)]
    options._timeout = timedelta(seconds=settings.startup_timeout_s)
    options._threads = 1
    group: Any = ProcessGroupGloo(store, settings.rank, settings.world_size, options)

    def all_gather(out: Tensor, part: Tensor) -> None:
        group.allgather([list(out.chunk(settings.world_size))], [part]).wait()

    return all_gather
