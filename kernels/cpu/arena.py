"""Long-lived buffers on huge pages. With small ones, streaming the weights is bound by address translation."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
REGION_BYTES = 128 << 20
ALIGNMENT = 64


class Arena:
    """Lays buffers end to end in large regions, so that they share huge pages.

    A page takes memory only once it is touched, and a region is unmapped when its last buffer is gone.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(shape, dtype=dtype)
        if size > REGION_BYTES // 4:
            memory = _map(size)
        else:
            if size > len(self._free):
                self._free = _map(REGION_BYTES)
            memory, self._free = self._free, self._free[size + -size % ALIGNMENT :]
        return memory[:size].view(dtype).view(shape)


def _map(size: int) -> Tensor:
    region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        region.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    return memory[-memory.data_ptr() % HUGE_PAGE :][:size]
