"""What the launches of every subject share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lockstep.kernels.cuda import sizes
from lockstep.kernels.cuda.driver import can_overlap
from lockstep.kernels.cuda.sizes import ceil_div, power_of_two
from lockstep.kernels.latent import LatentCache
from lockstep.kernels.layouts import Axes, Extent, KvCache
from lockstep.kernels.ops import Ops

COLUMN_BLOCK = 1024
ROPE_VECTORS = 32
NO_WINDOW = 2**30
FP8_MANTISSAS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


class Launcher(Ops):
    skips_padding = False

    def __init__(
        self,
        device: torch.device | str,
        dtype: torch.dtype,
        capability: tuple[int, int] = (9, 0),
        multiprocessors: int = 132,
    ) -> None:
        self.device = torch.device(device)
        self.activation_dtype = dtype
        if self.device.type == "cuda":
            gpu = torch.cuda.get_device_properties(self.device)
            capability, multiprocessors = (gpu.major, gpu.minor), gpu.multi_processor_count
        self._capability, self._multiprocessors = capability, multiprocessors
        # Which multiplications the compiler would fuse with additions may differ between two builds of one formula.
        self._options = {"enable_fp_fusion": False, "launch_pdl": can_overlap(self.device, capability)}

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def reserve(self, extent: Extent) -> None:
        self._extent = extent
        self._scratch = {name: self.empty(*buffer) for name, buffer in sizes.scratch_layout(extent).items()}
        self._scratch["tickets"].zero_()

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """The same calls must have run once before: a capture can neither load a kernel nor connect NCCL."""
        if self.device.type != "cuda":
            return step
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call by any other thread, such as NCCL's watchdog, would fail the capture.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            step()
        return graph.replay

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        kernel[grid](*arguments, **options, **self._options)

    def _by_column_blocks(self, kernel: Any, out: Tensor, *arguments: Any) -> None:
        self.launch(kernel, (len(out), ceil_div(out.shape[1], COLUMN_BLOCK)), *arguments, BLOCK=COLUMN_BLOCK)

    def _writable(self, cache: KvCache | LatentCache) -> tuple[Tensor, dict[str, Any]]:
        """Its data as a kernel writes it, and the constants that describe its type."""
        dtype = cache.data.dtype
        readable = min(torch.finfo(each).max for each in (self.activation_dtype, dtype) if each not in FP8_MANTISSAS)
        constants = {"LIMIT": torch.finfo(dtype).max, "RANGE": readable, "FP8_MANTISSA": FP8_MANTISSAS.get(dtype)}
        return cache.data.view(torch.uint8) if dtype in FP8_MANTISSAS else cache.data, constants

    def _readable(self, cache: KvCache | LatentCache) -> Tensor:
        """sm_80 has no e4m3 type."""
        as_bytes = cache.data.dtype == torch.float8_e4m3fn and self._capability < (8, 9)
        return cache.data.view(torch.uint8) if as_bytes else cache.data


def row_options(width: int) -> dict[str, Any]:
    block = power_of_two(width)
    return {"BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


def axis_options(axes: Axes) -> dict[str, Any]:
    return {
        "shifts": axes.shifts,
        "of_pairs": axes.of_pairs,
        "AXES": 0 if axes.shifts is None else axes.shifts.shape[1],
    }


def row_stride(x: Tensor) -> int:
    """Of a matrix, or of [tokens, k, n] seen as one. The stride of a dimension of size 1 means nothing."""
    return x.stride(1) if x.dim() == 3 and x.shape[1] > 1 else x.stride(0)
