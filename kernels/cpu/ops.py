"""`Ops` on the CPU. Every declared op goes through `call` to the library, which checks it and does the work."""

import os
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.kernels.cpu.arena import Arena
from lockstep.kernels.cpu.calls import Program
from lockstep.kernels.cpu.library import Runtime, available_isas
from lockstep.kernels.integer import SCHEMES
from lockstep.kernels.layouts import Activation, Extent, Weight, WeightFormat
from lockstep.kernels.ops import Ops

__all__ = ["CpuOps", "available_isas", "packed_bytes", "scratch_bytes"]

_PANEL = 32  # the widest instruction set's; the others' divide it
_DEPTH_STEP = 16
# How long a thread with nothing to do spins before it sleeps. On its own cores that outlasts the usual gap between
# two ops; on shared ones the core is better given to whoever is being waited for.
_OWN_CORES_SPIN_NS = 100_000
_SHARED_CORES_SPIN_NS = 10_000


def _round_up(count: int, step: int) -> int:
    return count + -count % step


def _packed_sizes(rows: int, in_features: int, format: WeightFormat) -> tuple[int, int]:
    """How many weights and how many scales one packed matrix holds."""
    columns = _round_up(rows, _PANEL)
    if scheme := SCHEMES.get(format.codes):
        return columns * _round_up(in_features, scheme.step), columns * -(-in_features // scheme.block)
    return columns * _round_up(in_features, _DEPTH_STEP), columns * format.scales_per_row(in_features)


def packed_bytes(rows: int, in_features: int, format: WeightFormat) -> int:
    weights, scales = _packed_sizes(rows, in_features, format)
    return weights * (format.codes or format.dtype).itemsize + 4 * (scales + (in_features if format.codes else 0))


def scratch_bytes(extent: Extent, threads: int) -> int:
    """Ops run one at a time, so they share the scratch memory and the hungriest decides its size."""
    rows = max(extent.tokens, extent.logit_rows) * max(extent.experts_per_token, 1)
    product = 4 * (rows * (_round_up(max(extent.features, 256), _DEPTH_STEP) + 4) + extent.num_experts)
    sampling = 4 * threads * 3 * _round_up(extent.vocab_size, 16)
    attention = 8 * extent.tokens + (4 << 20)  # splits are computed apart only when their results fit
    return max(product, sampling, attention) + 1024


class CpuOps(Ops):
    device = torch.device("cpu")
    activation_dtype = torch.float32
    skips_padding = True

    def __init__(self, threads: int = 1, cores: tuple[int, ...] = (), isa: str | None = None) -> None:
        """With `cores`, the calling thread and all that it starts from now on are confined to them."""
        available = available_isas()
        if isa is not None and isa not in available:
            raise ValueError(f"this processor cannot run {isa} kernels; it has {', '.join(available)}")
        if cores:
            os.sched_setaffinity(0, cores)
        self.isa = isa or available[0]
        self.threads = threads
        self._runtime = Runtime(self.isa, threads, _OWN_CORES_SPIN_NS if cores else _SHARED_CORES_SPIN_NS)
        self._arena = Arena()
        self._scratch: Tensor | None = None
        self._recording: Program | None = None

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._arena.empty(shape, dtype)

    def reserve(self, extent: Extent) -> None:
        self._scratch = self.empty((scratch_bytes(extent, self.threads),), torch.uint8).zero_()

    def pack(
        self,
        matrix: Tensor,
        scales: Tensor | None = None,
        scale_block: int | None = None,
        activation: Activation = Activation.NONE,
    ) -> Weight:
        weight = self._blank(matrix, WeightFormat(matrix.dtype, scales is not None, scale_block), activation)
        self.call("pack", matrix.contiguous(), None if scales is None else scales.contiguous(), weight)
        return weight

    def quantize(
        self, matrix: Tensor, codes: torch.dtype, equalizers: Tensor, activation: Activation = Activation.NONE
    ) -> Weight:
        format = WeightFormat(matrix.dtype, scale_block=SCHEMES[codes].block, codes=codes)
        kept = self.empty(equalizers.shape, torch.float32).copy_(equalizers)
        weight = replace(self._blank(matrix, format, activation), equalizers=kept)
        self.call("quantize", matrix.contiguous(), weight)
        return weight

    def _blank(self, matrix: Tensor, format: WeightFormat, activation: Activation) -> Weight:
        *stack, rows, in_features = matrix.shape
        experts = stack[0] if stack else None
        num_weights, num_scales = _packed_sizes(rows, in_features, format)
        data = self.empty((experts or 1, num_weights), format.codes or format.dtype)
        scales = self.empty((experts or 1, num_scales), torch.float32) if format.scaled or format.codes else None
        outputs = rows // (1 + activation.gated)
        return Weight(data, scales, outputs, in_features, format.scale_block, experts, activation)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        self._recording = program = Program(self._scratch)
        try:
            step()
        finally:
            self._recording = None
        return self._runnable(program)

    def call(self, op: str, *values: object) -> None:
        """Run an op of the library, or record it."""
        program = self._recording or Program(self._scratch)
        program.add(self._runtime.op_numbers[op], *values)
        if self._recording is None:
            self._runnable(program)()

    def _runnable(self, program: Program) -> Callable[[], None]:
        encoded = program.encode()
        return lambda: self._runtime.run(encoded, len(program.arguments))
