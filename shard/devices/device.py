"""What a shard needs from its device beyond the ops. `cpu.py` and `cuda/backend.py` are each a `Backend`."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.distributed import Store

from lockstep.kernels.layouts import Extent, WeightFormat
from lockstep.kernels.ops import Ops
from lockstep.proto.settings import ShardSettings

AllGather = Callable[[Tensor, Tensor], None]  # (out, part), both flat: `out` gets every rank's part, in rank order


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What the memory plan must know of a backend. It never depends on what other processes hold at the moment."""

    device_type: Literal["cpu", "cuda"]
    total_bytes: int  # of the GPU, or of the machine or its cgroup
    runtime_bytes: Mapping[str, int]  # one rank's fixed costs, by their row in the table: "context", "NCCL"
    graph_bytes: int = 0  # for each captured step
    activation_dtype: torch.dtype
    kv_dtype: torch.dtype  # unless --kv-cache-dtype says otherwise
    packed_bytes: Callable[[int, int, WeightFormat], int]  # of a matrix with these rows and columns
    scratch_bytes: Callable[[Extent], int]


class Device(Protocol):
    ops: Ops
    name: str  # for people: "cpu (avx512)", "NVIDIA H100"
    backend: str  # equal wherever the bits are: "cpu", "cuda sm_90"
    # Ops work on host memory and are done when they return. Then `pinned` and `fence` are never called.
    synchronous: bool

    def bind_thread(self) -> None:
        """Called first in every thread that will launch ops or wait for them."""

    def pinned(self, num_bytes: int) -> Tensor:
        """A uint8 host buffer that `copy` reads and writes without waiting."""

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Queue a copy between the device and pinned memory, in order with the ops."""

    def fence(self) -> Callable[[], None]:
        """A function that waits, in any thread and without the GIL, for everything that is queued by now."""

    def connect(self, store: Store) -> AllGather | None:
        """Join the other ranks on the device's own transport, which graphs can capture. None leaves it to gloo."""

    def self_test(self, check: Callable[[Ops], None]) -> None:
        """Called last in warm-up, by every rank at once. A device that needs checking calls `check` with new ops."""


class Backend(Protocol):
    """`dtype` is the model's: --dtype, or else the checkpoint's."""

    def footprint(self, settings: ShardSettings, dtype: torch.dtype) -> Footprint:
        """Given `settings.memory.device_bytes`, this needs neither the device nor its compiler."""

    def open_device(self, settings: ShardSettings, dtype: torch.dtype, planned_bytes: int) -> Device:
        """Claim this rank's share of the device and make its ops. Called once, before any weight is read."""


def find_backend(device: str) -> Backend:
    """Anything but "cpu" is Triton's: "cuda:N", or "interpreter" for its kernels on host tensors, in tests."""
    return importlib.import_module(
        "lockstep.shard.devices.cpu" if device == "cpu" else "lockstep.shard.devices.cuda.backend"
    )
