"""A tower, as a list of stages. All that one stage leaves for the next is in the tower's own arena."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor

from lockstep.kernels.layouts import Extent
from lockstep.kernels.testing import images
from lockstep.kernels.testing.catalogue import accuracy
from lockstep.proto.source.images.processor import ImageProcessor
from lockstep.shard.model.arena import Buffer
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder, Needs, NormSpec
from lockstep.shard.model.decoder import Layer, LayerSpec
from lockstep.shard.model.partition import Partition
from lockstep.shard.model.parts import Normalization, Projection
from lockstep.shard.model.vision.unit import Grid, GridTable, Unit, grid_table
from lockstep.shard.weights.formats import Formats


class Stem(Protocol):
    def __call__(self, unit: Unit) -> Tensor:
        """The patches' embeddings, in `residual.update`."""


class StemSpec(Protocol):
    def build(self, tower: "TowerSpec", b: Builder, residual: Residual) -> Stem: ...


class Projector(Protocol):
    def __call__(self, x: Tensor, unit: Unit) -> object:
        """From the float32 residual, [patches, hidden], which it must not change, to all columns of its `out`."""


class ProjectorSpec(Protocol):
    def build(self, tower: "TowerSpec", b: Builder, out: Buffer) -> Projector:
        """A buffer whose length is "logit_rows", as `out` is, has a row for each of `Unit.rows`."""


@dataclass(frozen=True, kw_only=True)
class TowerSpec:
    processor: ImageProcessor = field(compare=False)  # the fingerprint names it on its own
    formats: Formats
    hidden_size: int
    output_size: int  # the decoder's hidden size
    norm: NormSpec  # of its layers
    merge: int  # this and the next: see `Grid`
    window: int | None = None
    stem: StemSpec
    stack: str = field(default="", compare=False)  # the module that holds the layers
    layers: tuple[LayerSpec, ...] = ()
    projector: ProjectorSpec
    taps: tuple[tuple[int, ProjectorSpec], ...] = ()  # each after some layer. They fill further columns of a stored row
    rope_axes: tuple[int, ...] = ()  # of each pair of the decoder's rope, if that reads `Extras.shifts`

    @property
    def stored_width(self) -> int:
        return self.output_size * (1 + len(self.taps))

    def grid(self, height: int, width: int) -> Grid:
        """Of a unit with that many pixels."""
        return Grid(height // self.processor.patch, width // self.processor.patch, self.merge, self.window)


class Tower:
    """One rank's blocks. Like a `Blueprint`, it follows from the config alone, and takes no memory."""

    def __init__(self, spec: TowerSpec, partition: Partition, activation_dtype: torch.dtype) -> None:
        self.spec, self.partition, self.needs = spec, partition, Needs()
        b = Builder(
            needs=self.needs,
            partition=partition,
            formats=spec.formats,
            activation_dtype=activation_dtype,
            kv_dtype=activation_dtype,
            hidden_size=spec.hidden_size,
            norm_spec=spec.norm,
            scopes=(self.needs.arena,),
            stack=spec.stack,
            integer_attention=spec.formats.integer,
        )
        self.numbers = grid_table(b, "numbers", Grid.numbers)
        self.residual = residual = Residual(b)
        # The projector's rows, and then each tap's.
        self.outputs = [b.scratch(partition.columns(spec.output_size), length="logit_rows") for _ in (0, *spec.taps)]

        self.stages: list[Callable[[Unit], object]] = [spec.stem.build(spec, b.within(), residual)]
        for index, each in enumerate(spec.layers):
            layer = each.build(replace(b.within(f"{spec.stack}.{index}"), layer=index), residual)
            self.stages += [partial(self._mix, layer), partial(self._finish, layer)]
            for (after, tap), out in zip(spec.taps, self.outputs[1:], strict=True):
                if after == index:
                    self.stages.append(partial(self._project, tap.build(spec, b.within(), out)))
        self.stages.append(partial(self._project, spec.projector.build(spec, b.within(), self.outputs[0])))

        self.needs.cases.append(accuracy(images.placed, spec.output_size))
        self.tables = [each for each in self.needs.shared.values() if isinstance(each, GridTable)]
        self.sources = self.needs.sources()
        # The most rows of each matmul.
        projections = (each for each in self.needs.parameters if isinstance(each, Projection))
        self.projections = {each.source: each.out.shape(self.extent)[0] for each in projections}

    @cached_property
    def extent(self) -> Extent:
        """Of the largest unit."""
        patches = self.spec.processor.max_patches
        return self.needs.extent(patches, patches, self.spec.processor.max_rows, patches + 1)

    def scratch_extents(self) -> list[Extent]:
        """Of its ops, only matmuls take scratch memory. The widest of them has few rows."""
        sizes = {(rows, source.stored_width) for source, rows in self.projections.items()}
        return [replace(self.needs.extent(rows, 1, 1, 1), features=width) for rows, width in sorted(sizes)]

    def _mix(self, layer: Layer, unit: Unit) -> None:
        layer.mix(self.residual.update(unit.patches), unit.patches)

    def _finish(self, layer: Layer, unit: Unit) -> None:
        layer.finish(layer.mixer.mixed(unit.patches), unit.patches)

    def _project(self, projector: Projector, unit: Unit) -> None:
        """The last update joins the residual here, so a layer that follows finds zeros in its place."""
        step, update = unit.patches, self.residual.update(unit.patches)
        self.residual.add_and_norm(update, Normalization(), step, first=not self.spec.layers)
        step.ops.rescale(update, 0.0, step.live)
        projector(self.residual(step), unit)
