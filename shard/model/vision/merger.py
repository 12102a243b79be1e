"""The usual projector: a norm, the patches of each square side by side, and linear layers."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from lockstep.kernels.layouts import Activation
from lockstep.shard.model.arena import Buffer
from lockstep.shard.model.builder import Builder, Name, NormSpec
from lockstep.shard.model.parts import Normalization
from lockstep.shard.model.step import Step
from lockstep.shard.model.vision.tower import TowerSpec
from lockstep.shard.model.vision.unit import Unit


@dataclass(frozen=True)
class LinearSpec:
    module: Name = field(compare=False)
    width: int | None = None  # of its output. None is the decoder's, for the last one
    bias: bool = False
    activation: Activation = Activation.NONE


@dataclass(frozen=True)
class MergerSpec:
    norm: str = field(compare=False)
    linears: tuple[LinearSpec, ...]
    norms_merged: bool = False  # the norm spans a whole square, and not each patch
    norm_spec: NormSpec | None = None  # if it is not the layers'

    def build(self, tower: TowerSpec, b: Builder, out: Buffer) -> "Merger":
        return Merger(self, tower, replace(b, norm_spec=self.norm_spec or b.norm_spec), out)


class Merger:
    def __init__(self, spec: MergerSpec, tower: TowerSpec, b: Builder, out: Buffer) -> None:
        self.norms_merged, width = spec.norms_merged, b.hidden_size * tower.merge**2
        self.norm = b.declare(Normalization(b.norm_source(spec.norm, (width,) if spec.norms_merged else ())))
        self.merged, self.linears = b.scratch(width, length="logit_rows"), []
        for each in spec.linears:
            target = b.scratch(b.partition.columns(each.width), length="logit_rows") if each.width else out
            self.linears.append(b.linear(each.module, width, target, each.bias, each.activation))
            width = target.row[-1]

    def __call__(self, x: Tensor, unit: Unit) -> None:
        step, merged = unit.rows if self.norms_merged else unit.patches, self.merged(unit.rows)
        step.ops.norm(x.view(step.rows, -1), self.norm.value, merged.view(step.rows, -1), step.live)
        self.project(merged, unit.rows)

    def project(self, merged: Tensor, step: Step) -> None:
        for linear in self.linears:
            merged = linear(merged, step)


@dataclass(frozen=True, kw_only=True)
class TwiceNormedMergerSpec(MergerSpec):
    """A second norm of the layers' kind spans each square."""

    second: str = field(compare=False)
    second_eps: float

    def build(self, tower: TowerSpec, b: Builder, out: Buffer) -> Merger:
        return TwiceNormedMerger(self, tower, b, out)


class TwiceNormedMerger(Merger):
    def __init__(self, spec: TwiceNormedMergerSpec, tower: TowerSpec, b: Builder, out: Buffer) -> None:
        super().__init__(spec, tower, b, out)
        source = replace(b.norm_source(spec.second, self.merged.row), eps=spec.second_eps)
        self.second = b.declare(Normalization(source))

    def project(self, merged: Tensor, step: Step) -> None:
        super().project(self.second(merged, step), step)
