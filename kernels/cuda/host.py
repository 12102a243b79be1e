"""Runs an op of the CPU library in a GPU's stream, between two kernels. A captured graph includes it.

The driver calls the library from a thread of its own, so neither Python nor its lock takes part.
"""

import ctypes
import os

import torch
from torch import Tensor

from lockstep.kernels.cpu.calls import Program
from lockstep.kernels.cpu.library import Runtime, available_isas

MAX_THREADS = 8


class HostCall:
    """It must outlive the graphs that include it. Its tensors are on the host, and pinned if the GPU uses them too."""

    def __init__(self, op: str, scratch_bytes: int, *values: object) -> None:
        self._runtime = Runtime(available_isas()[0], min(len(os.sched_getaffinity(0)), MAX_THREADS), spin_ns=0)
        self._program = Program(torch.empty(scratch_bytes, dtype=torch.uint8))
        self._program.add(self._runtime.op_numbers[op], *values)
        self._encoded = self._program.encode(), len(self._program.arguments)
        self._callback = self._runtime.callback(*self._encoded)

    def launch(self, device: torch.device) -> None:
        if device.type == "cpu":
            self._runtime.run(*self._encoded)
        elif device.type == "cuda":
            stream = ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)
            if status := ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(stream, *self._callback):
                raise RuntimeError(f"cuLaunchHostFunc failed with CUDA error {status}")


def host_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kernels of that device can read and write it in place."""
    return torch.zeros(shape, dtype=dtype, pin_memory=device.type == "cuda")
