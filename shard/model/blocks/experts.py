"""A mixture of experts. Each rank holds a slice of every expert, so the loads are equal whichever are chosen."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lockstep.kernels.layouts import Activation
from lockstep.kernels.routing import Routing
from lockstep.kernels.testing import experts, matmul
from lockstep.kernels.testing.catalogue import WIDE_INPUTS, accuracy
from lockstep.proto.source.interface import STACKED_EXPERTS
from lockstep.shard.model.arena import Buffer
from lockstep.shard.model.blocks.mlp import Mlp, MlpNames, MlpSpec
from lockstep.shard.model.blocks.residual import Block, FeedForwardSpec, Residual
from lockstep.shard.model.builder import Builder, Name
from lockstep.shard.model.partition import scaled
from lockstep.shard.model.parts import Normalization
from lockstep.shard.model.step import Step
from lockstep.shard.weights.sources import NormSource, Rows


@dataclass(frozen=True)
class ExpertNames:
    router: Name = "mlp.gate"
    gate_up: Name = "mlp.experts.gate_up_proj"  # these two hold all experts, in three dimensions
    down: Name = "mlp.experts.down_proj"
    apart: MlpNames | None = None  # where the family's own checkpoints store each `{expert}` instead
    transposed: bool = False  # matrices are [in, out], and the gate's outputs alternate with up's
    either_way: bool = False  # the two that hold all experts may be [in, out], which their shape tells
    ranking_bias: str = "mlp.gate.e_score_correction_bias"
    expert_scales: str = "router.per_expert_scale"


@dataclass(frozen=True)
class ExpertsSpec:
    num_experts: int
    per_token: int
    width: int
    activation: Activation
    bias: bool = False  # on the router too
    routing: Routing = field(default_factory=Routing)
    ranking_bias: bool = False  # a learned one helps to choose the experts
    expert_scales: bool = False  # a learned factor for each expert multiplies its routing weight
    names: ExpertNames = field(default=ExpertNames(), compare=False)

    def build(self, b: Builder, residual: Residual) -> "Experts":
        return Experts(self, b.within(), residual.update)


class Experts:
    def __init__(self, spec: ExpertsSpec, b: Builder, out: Buffer) -> None:
        """The router reads hidden rows. The experts read and write rows as wide as those of `out`."""
        names, count, chosen = spec.names, spec.num_experts, spec.per_token
        self.spec, self.out = spec, out
        self.router = b.projection(
            b.exact([b.rows(names.router, count)], spec.bias), b.scratch(count, dtype=torch.float32)
        )
        self.ranking_bias = b.parameter(b.vector(names.ranking_bias, (count,)) if spec.ranking_bias else None)
        self.expert_scales = b.parameter(b.vector(names.expert_scales, (count,)) if spec.expert_scales else None)
        self.ids, self.routing_weights = b.scratch(chosen, dtype=torch.int32), b.scratch(chosen, dtype=torch.float32)

        b = replace(b, hidden_size=out.row[-1])
        columns, own = b.partition.columns(spec.width, "MLP columns"), b.partition.columns(b.hidden_size).own
        *gate_up, down = _expert_rows(spec, replace(b, transposed=names.transposed), columns.own, own)
        first, *others = b.runs(gate_up)  # two, if gate and up differ in format
        fused = Activation.NONE if others else spec.activation
        self.gate_up = b.parameter(b.matrix(first, b.hidden_size, spec.bias, fused, count))
        self.up = b.parameter(b.matrix(others[0], b.hidden_size, spec.bias, experts=count) if others else None)
        self.ups = b.scratch(chosen, len(columns.own)) if others else None
        self.down = b.parameter(source := b.matrix([down], spec.width, spec.bias, experts=count))
        self.inner, self.outputs = b.scratch(chosen, columns), b.scratch(chosen, len(own))

        storage = matmul.Storage.of(source.format)
        b.needs.experts_per_token.add(chosen)
        b.needs.cases += [
            accuracy(experts.routing, count, chosen, spec.routing, spec.ranking_bias),
            accuracy(matmul.product, replace(storage, activation=spec.activation), 3, 64, WIDE_INPUTS),
            accuracy(matmul.expert_product, storage, 5, 4, 2, 64, 128),
            accuracy(experts.combination, chosen, 64),
        ]

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        self.route(x, step)
        return self.apply(x, step)

    def route(self, x: Tensor, step: Step) -> None:
        spec, weights, bias, scales = self.spec, self.routing_weights(step), self.ranking_bias, self.expert_scales
        logits = self.router(x, step)
        step.ops.route(logits, spec.routing, self.ids(step), weights, step.live, bias.value, scales.value)

    def apply(self, x: Tensor, step: Step) -> Tensor:
        ops, ids, gate_up, down = step.ops, self.ids(step), self.gate_up.value, self.down.value
        ops.expert_matmul(x, gate_up.weight, ids, self.inner.own(step), step.live, gate_up.bias)
        if self.ups:
            ops.expert_matmul(x, self.up.value.weight, ids, self.ups(step), step.live, self.up.value.bias)
            for gate, up in zip(self.inner.own(step).unbind(1), self.ups(step).unbind(1), strict=True):
                ops.activate(gate, self.spec.activation, step.live, up)
        ops.expert_matmul(self.inner.gather(step), down.weight, ids, self.outputs(step), step.live, down.bias)
        ops.combine_experts(self.outputs(step), self.routing_weights(step), self.out.own(step), step.live)
        return self.out.gather(step)


@dataclass(frozen=True)
class LatentExpertsSpec:
    """Nemotron's. The experts work on a narrower row than the router does."""

    experts: ExpertsSpec
    width: int
    bias: bool = False  # on the projections into that row and out of it

    def build(self, b: Builder, residual: Residual) -> Block:
        return LatentExperts(self, b.within(), residual)


class LatentExperts:
    def __init__(self, spec: LatentExpertsSpec, b: Builder, residual: Residual) -> None:
        columns = b.partition.columns(spec.width, "latent columns")
        self.input = b.linear("mixer.fc1_latent_proj", b.hidden_size, b.scratch(columns), spec.bias)
        self.experts = Experts(spec.experts, b, b.scratch(columns))
        self.output = b.linear("mixer.fc2_latent_proj", spec.width, residual.update, spec.bias)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        self.experts.route(x, step)
        return self.output(self.experts.apply(self.input(x, step), step), step)


@dataclass(frozen=True)
class SharedExpertSpec:
    """Routed experts, plus one that every token passes through."""

    routed: FeedForwardSpec
    shared: MlpSpec
    gated: bool = False  # it has a routing weight of its own

    def build(self, b: Builder, residual: Residual) -> Block:
        return SharedExpert(self, b.within(), residual)


class SharedExpert:
    def __init__(self, spec: SharedExpertSpec, b: Builder, residual: Residual) -> None:
        self.spec = spec
        self.shared, self.routed = Mlp(spec.shared, b, b.scratch(residual.columns)), spec.routed.build(b, residual)
        if spec.gated:
            gate = b.exact([b.rows("mlp.shared_expert_gate", 1)])
            self.gate = b.projection(gate, b.scratch(1, dtype=torch.float32))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        shared = self.shared(x, step)
        if self.spec.gated:
            step.ops.multiply(shared, self.gate(x, step), step.live, sigmoid=True)
        step.ops.add(out := self.routed(x, step), shared, step.live)
        return out


class NormedExpertsSpec(SharedExpertSpec):
    """Gemma 4's. The router and the routed experts each normalize the residual, and each branch has a post-norm."""

    def build(self, b: Builder, residual: Residual) -> Block:
        return NormedExperts(self, b.within(), residual)


class NormedExperts(SharedExpert):
    routed: Experts

    def __init__(self, spec: SharedExpertSpec, b: Builder, residual: Residual) -> None:
        super().__init__(spec, b, residual)
        gains = replace(b.vector("router.scale", (b.hidden_size,)), scale=1 / math.sqrt(b.hidden_size))
        self.router_norm = b.declare(Normalization(NormSource(b.norm_spec.kind, b.norm_spec.eps, gains)))
        self.residual, self.routed_norm = residual, b.norm("pre_feedforward_layernorm_2")
        self.shared_post_norm, self.routed_post_norm = (b.norm(f"post_feedforward_layernorm_{i}") for i in (1, 2))

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        shared = self.shared_post_norm(self.shared(x, step), step)
        self.routed.route(self.residual.norm(self.router_norm, step), step)
        out = self.routed.apply(self.residual.norm(self.routed_norm, step), step)
        step.ops.add(self.routed_post_norm(out, step), shared, step.live)
        return out


def _expert_rows(spec: ExpertsSpec, b: Builder, inner: range, hidden: range) -> list[Rows]:
    """Of any gate, up and down, each in every layout that a checkpoint may have."""
    names, plain = spec.names, replace(b, transposed=False)

    def fused(b: Builder, gate_up: Name, down: Name) -> list[Rows]:
        if not spec.activation.gated:
            return [b.rows(gate_up, spec.width, inner), b.rows(down, b.hidden_size, hidden)]
        halves = [scaled(inner, 1, first) for first in (0, spec.width)]
        if b.transposed:
            halves = [range(2 * inner.start + half, 2 * inner.stop, 2) for half in (0, 1)]
        return [*(b.rows(gate_up, 2 * spec.width, half) for half in halves), b.rows(down, b.hidden_size, hidden)]

    def apart(mlp: MlpNames) -> list[Rows]:
        parts = [(mlp.gate, spec.width, inner), (mlp.up, spec.width, inner), (mlp.down, b.hidden_size, hidden)]
        parts = parts if spec.activation.gated else parts[1:]
        return [plain.rows(f"{mlp.module}.{name}", total, taken) for name, total, taken in parts]

    together = [replace(rows, either_way=names.either_way) for rows in fused(b, names.gate_up, names.down)]
    layouts = [apart(names.apart), together] if names.apart else [together]
    # Quantizers work on linear layers, so they give each expert its own, in any family.
    stacks = [each.module.removeprefix(b.prefix).rpartition(".")[0] for each in together[0].choices]
    for module in (f"{stack}.{{expert}}" for stack in (*stacks, "moe.experts") if stack.endswith("experts")):
        layouts.append(apart(MlpNames(module)))
        if spec.activation.gated and not names.transposed:
            layouts.append(fused(plain, f"{module}.gate_up_proj", f"{module}.down_proj"))
    layouts.append(apart(MlpNames(STACKED_EXPERTS)))
    choices = ([each for rows in part for each in rows.choices] for part in zip(*layouts, strict=True))
    return [replace(first, fallbacks=tuple(others)) for first, *others in choices]
