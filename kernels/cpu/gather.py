"""The all-gather between CPU ranks of one host. It is an op like any other, so a captured step includes it."""

from dataclasses import dataclass

from torch import Tensor

from lockstep.kernels.cpu.ops import CpuOps

_HEADER_BYTES = 4096


def region_bytes(rows: int, width: int) -> int:
    """The shared memory needed to gather any buffer of up to `rows * width` floats."""
    return _HEADER_BYTES + 2 * rows * width * 4


@dataclass(frozen=True)
class SharedGather:
    ops: CpuOps
    region: Tensor  # uint8, zeroed, and mapped by every rank
    rank: int
    world_size: int

    def __call__(self, buffer: Tensor, start: int, stop: int, live: Tensor) -> None:
        self.ops.call("gather", self.region, self.rank, self.world_size, buffer, start, stop, live)
