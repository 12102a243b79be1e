"""Rounds weights to 4 bits at load, for `--quantize int4` and the model's copy of itself."""

import os
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from lockstep.kernels.cpu.ops import CpuOps
from lockstep.shard.weights.formats import quantize_scales
from lockstep.shard.weights.modules import ROUNDED_VALUES, ModuleReader
from lockstep.shard.weights.sources import MatrixSource, Rows

ROUNDING_THREADS = 4


class Rounder:
    def __init__(self, modules: ModuleReader) -> None:
        self._modules = modules

    def fill(self, matrix: MatrixSource, part: Rows, expert: int, whole: Mapping[str, Tensor]) -> None:
        """`whole` has the part's rows of the tensors of `MatrixSource.host_layout`."""
        done = 0
        for chunk in self._modules.rows(matrix, part, expert, ROUNDED_VALUES):
            rows = slice(done, done := done + len(chunk))
            if blocks := matrix.format.blocks:
                self._ops.call("round_to_blocks", chunk, whole["values"][rows], int(blocks.type))
            else:
                scales = torch.empty(whole["zeros"][rows].shape)
                self._ops.call("round_to_groups", chunk, whole["values"][rows], scales, whole["zeros"][rows])
                quantize_scales(scales, whole["group_scales"][rows], whole["scales"][rows])

    @cached_property
    def _ops(self) -> CpuOps:
        return CpuOps(min(len(os.sched_getaffinity(0)), ROUNDING_THREADS))
