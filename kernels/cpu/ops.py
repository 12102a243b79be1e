"""`Ops` on the CPU. Every declared op goes through `call` to the library, which checks it and does the work."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.kernels.cpu.arena import Arena
from lockstep.kernels.cpu.calls import Program
from lockstep.kernels.cpu.library import Runtime, available_isas
from lockstep.kernels.cpu.streams import StreamOps
from lockstep.kernels.integer import SCHEMES
from lockstep.kernels.layouts import Activation, Extent, Matrix, Weight, WeightFormat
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
    """How many elements and how many float32 scales one packed matrix holds."""
    columns = _round_up(rows, _PANEL)
    if scheme := SCHEMES.get(format.codes):
        return columns * _round_up(in_features, scheme.step), columns * -(-in_features // scheme.block)
    if format.blocks:
        form = format.blocks.type.form
        factors = form.two_level * form.size // form.group * (1 + form.offsets)  # a byte each
        block_bytes = form.size * form.bits // 8 + 2 * (1 + form.offsets) + factors if factors else form.bytes
        return columns * in_features // form.size * block_bytes, 0
    length = format.row_length(_round_up(in_features, _DEPTH_STEP)) + format.group_bytes_per_row(in_features)
    return columns * length, columns * format.scales_per_row(in_features)


def packed_bytes(rows: int, in_features: int, format: WeightFormat) -> int:
    elements, scales = _packed_sizes(rows, in_features, format)
    return elements * (format.codes or format.dtype).itemsize + 4 * scales


def scratch_bytes(extent: Extent, threads: int) -> int:
    """Ops run one at a time, so they share the scratch memory and the hungriest decides its size."""
    rows = max(extent.tokens, extent.logit_rows) * max(extent.experts_per_token, 1)
    # A row has its packed inputs, at worst a block of its own, and its place in the order by expert.
    product = 4 * (rows * (_round_up(max(extent.features, 256), _DEPTH_STEP) + 4 + 1) + extent.num_experts)
    sampling = 4 * threads * 3 * _round_up(extent.vocab_size, 16)
    attention = 8 * extent.tokens + (4 << 20)  # splits are computed apart only when their results fit
    sparse = 8 * extent.tokens + 4 * threads * 256 * 2 * (extent.heads.dim + 1)  # each thread copies a split
    return max(product, sampling, attention, sparse) + 1024


class CpuOps(StreamOps, Ops):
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

    def pack(self, matrix: Matrix, activation: Activation = Activation.NONE, into: Weight | None = None) -> Weight:
        weight = into or self._blank(matrix, activation)
        for kept, given in ((weight.equalizers, matrix.equalizers), (weight.order, matrix.order)):
            if kept is not None and given is not None:
                kept.copy_(given)
        parts = matrix.values, matrix.scales, matrix.group_scales, matrix.zeros
        values, scales, *groups = (None if part is None else part.contiguous() for part in parts)
        if matrix.format.codes:
            self.call("quantize", values, weight)
        elif matrix.format.blocks:
            self.call("pack_blocks", values, weight)
        elif matrix.format.groups:
            self.call("pack_groups", values, scales, *groups, weight)
        else:
            self.call("pack", values, scales, weight)
        return weight

    def _blank(self, matrix: Matrix, activation: Activation) -> Weight:
        format, experts = matrix.format, matrix.num_experts or 1
        elements, scales = _packed_sizes(matrix.rows, matrix.in_features, format)
        given = {"equalizers": matrix.equalizers, "order": matrix.order}
        tensors = {name: self.empty(each.shape, each.dtype) for name, each in given.items() if each is not None}
        if format.scaled or format.codes:
            tensors["scales"] = self.empty((experts, scales), torch.float32)
        return Weight.holding(
            matrix, activation, self.empty((experts, elements), format.codes or format.dtype), **tensors
        )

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
