"""Runs a tower's stages, eagerly and at each unit's own size, and keeps the store of the rows that it gives."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.layouts import Batch
from lockstep.proto.shard_pb2 import Encode
from lockstep.shard.devices.device import Device
from lockstep.shard.execution.inputs import ALIGN_WORDS, MalformedStep, largest
from lockstep.shard.execution.uploads import Uploader
from lockstep.shard.model.model import Model, provide
from lockstep.shard.model.step import Extras, Step
from lockstep.shard.model.vision.tower import Tower, TowerSpec
from lockstep.shard.model.vision.unit import Grid, Unit

_COUNTS = 5  # a 1, and then for the patches and for the rows, the bounds of their run and their number


def buffer_bytes(spec: TowerSpec) -> int:
    """What a runner allocates beside the tower's arena and the store."""
    most = spec.processor
    return most.max_unit_bytes + 4 * (most.max_rows + most.max_patches + _COUNTS * ALIGN_WORDS)


@dataclass(frozen=True)
class _Progress:
    grid: Grid
    next_stage: int


class TowerRunner:
    def __init__(self, tower: Tower, model: Model, device: Device, stored_rows: int) -> None:
        spec, ops = tower.spec, model.ops
        provide(tower.needs, model.weights, tower.extent, ops)
        self.tower, self._model = tower, model
        self._store = ops.empty((stored_rows, len(tower.outputs), spec.output_size), ops.activation_dtype)
        self.store = self._store[1:]  # as `Extras` has it
        self._pixels = ops.empty((spec.processor.max_unit_bytes,), torch.uint8)
        self._targets = ops.empty((spec.processor.max_rows,), torch.int32)
        self._adapters = ops.empty((spec.processor.max_patches, 1), torch.int32)
        self._counts = ops.empty((_COUNTS, ALIGN_WORDS), torch.int32)
        tables = (table.buffer.tensor for table in tower.tables)
        self._unit_uploads = Uploader(device, [self._pixels, self._counts, self._adapters, *tables])
        self._row_uploads = Uploader(device, [self._targets])
        self._progress: _Progress | None = None
        self._unit: Unit

    def run(self, encodes: Sequence[Encode]) -> None:
        progress = self._progress
        for each in encodes:
            progress = self._check(each, progress)
        for each in encodes:
            if each.first_stage == 0:
                self._unit = self._load(each)
            for stage in self.tower.stages[each.first_stage : each.stop_stage]:
                stage(self._unit)
            if each.stop_stage == len(self.tower.stages):
                self._keep(each, self._unit)
        self._progress = progress

    def _check(self, encode: Encode, before: _Progress | None) -> _Progress:
        first, stop, stages = encode.first_stage, encode.stop_stage, len(self.tower.stages)
        if not first < stop <= stages:
            raise MalformedStep(f"stages {first} to {stop} are not among the tower's {stages}")
        if encode.adapter >= (slots := self._model.lora.slots if self._model.lora else 1):
            raise MalformedStep(f"the adapter is outside the pool of {slots}")
        if first == 0:
            grid = self._checked_grid(encode)
        elif before and before.next_stage == first:
            grid = before.grid
        else:
            raise MalformedStep(f"no unit has stopped at stage {first}")
        if stop == stages and (len(encode.rows) != 4 * grid.num_rows or largest(encode.rows) >= len(self._store)):
            raise MalformedStep(f"rows must have {grid.num_rows} entries, in the store of {len(self._store)}")
        return _Progress(grid, stop)

    def _checked_grid(self, encode: Encode) -> Grid:
        spec, size = self.tower.spec, f"{encode.width} x {encode.height} pixels"
        grid, most = spec.grid(encode.height, encode.width), spec.processor
        if len(encode.pixels) != 3 * encode.height * encode.width:
            raise MalformedStep(f"{len(encode.pixels)} bytes are not {size}")
        if grid.height % spec.merge or grid.width % spec.merge:
            raise MalformedStep(f"{size} are not whole squares of {spec.merge} patches")
        if not (0 < grid.num_patches <= most.max_patches and grid.num_rows <= most.max_rows):
            raise MalformedStep(f"{size} are not from 1 to {most.max_patches} patches")
        return grid

    def _load(self, encode: Encode) -> Unit:
        grid, patch = self.tower.spec.grid(encode.height, encode.width), self.tower.spec.processor.patch
        given = np.frombuffer(encode.pixels, np.uint8).reshape(encode.height, encode.width, 3)
        # As a convolution does, it leaves out what is less than a patch at the edges.
        whole = torch.tensor(given[: grid.height * patch, : grid.width * patch])
        pixels, sizes = self._pixels[: whole.numel()].view_as(whole), (grid.num_patches, grid.num_rows)
        counts = torch.zeros(self._counts.shape, dtype=torch.int32)
        counts[0, 0] = 1
        counts[1::2, 1] = counts[2::2, 0] = torch.tensor(sizes, dtype=torch.int32)
        adapters = torch.full(self._adapters.shape, encode.adapter), self._adapters
        tables = (table.prepare(grid) for table in self.tower.tables)
        self._unit_uploads.send([(whole, pixels), (counts, self._counts), adapters, *tables])
        passes = zip(sizes, self._counts[1::2, :2], self._counts[2::2, :1], strict=True)
        return Unit(grid, pixels, *(self._step(*each, adapted=encode.adapter > 0) for each in passes))

    def _step(self, rows: int, bounds: Tensor, live: Tensor, adapted: bool) -> Step:
        """Of one run, with no cache."""
        model, numbers = self._model, self.tower.numbers.value[:rows]
        batch = Batch(
            **dict.fromkeys(("token_ids", "positions", "sequences"), numbers),
            **dict.fromkeys(("block_tables", "table_starts"), numbers[:0]),
            query_starts=bounds,
            num_tokens=live,
            num_sequences=self._counts[0, :1],
        )
        extras = Extras(adapters=self._adapters[:rows] if adapted else None)
        return Step(model.ops, model.gather, model.lora, batch, extras, live)

    def _keep(self, encode: Encode, unit: Unit) -> None:
        targets = self._targets[: unit.grid.num_rows]
        self._row_uploads.send([(torch.tensor(np.frombuffer(encode.rows, np.int32))[unit.grid.rows()], targets)])
        for tap, out in enumerate(self.tower.outputs):
            unit.rows.ops.put_rows(out(unit.rows), targets, self._store[:, tap], unit.rows.live)
