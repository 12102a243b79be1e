"""LoRA adapters on a device. Each adapter is an expert, so `expert_matmul` serves many of them in one step."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from lockstep.kernels.layouts import Extent, Matrix, Weight, WeightFormat
from lockstep.kernels.ops import Ops
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import AdapterSettings
from lockstep.shard.model.weights import ModelWeights
from lockstep.shard.weights.checkpoint import is_vision, unwrapped
from lockstep.shard.weights.loader import Linear
from lockstep.shard.weights.peft import Adapter
from lockstep.shard.weights.sources import MatrixSource, PackedBytes, Rows

RANK_STEP = 16  # a GPU sums this many terms at once, so padding to it leaves an adapter's bits as they are


@dataclass(frozen=True)
class LoraShape:
    """What a rank has room for. Slot 0 is all zeros, for the tokens that have no adapter."""

    slots: int
    rank: int
    dtype: torch.dtype
    targets: dict[MatrixSource, list[str]]  # the modules of each matrix that may be adapted
    head: MatrixSource
    tower: dict[MatrixSource, int]  # the most rows of each matrix of a vision tower, if one is loaded

    def sizes(self, source: MatrixSource) -> tuple[tuple[int, int], tuple[int, int]]:
        """Of the two matrices. The second has a block for each module, and zeros elsewhere."""
        inner = self.rank * len(self.targets[source])
        return (inner, source.stored_width), (source.height, inner)

    def slot_bytes(self, packed_bytes: PackedBytes) -> int:
        return sum(
            packed_bytes(*size, WeightFormat(self.dtype)) for source in self.targets for size in self.sizes(source)
        )

    def buffer_sizes(self, extent: Extent) -> tuple[int, int]:
        others = {self.head: extent.logit_rows, **self.tower}
        rows = {source: others.get(source, extent.tokens) for source in self.targets}
        inner = max(extent.tokens, *rows.values()) * self._widest
        return inner, max(count * source.height for source, count in rows.items())

    def extent(self, model: Extent) -> Extent:
        return replace(model, features=self._widest, num_experts=self.slots, experts_per_token=1)

    @property
    def _widest(self) -> int:
        return self.rank * max(map(len, self.targets.values()))


def lora_shape(
    layers: Sequence[MatrixSource],
    head: MatrixSource,
    tower: dict[MatrixSource, int],
    dtype: torch.dtype,
    settings: AdapterSettings,
) -> LoraShape | None:
    """For the launch's adapters. If others may come, each dense projection of the layers and the tower has room."""
    if not settings.slots:
        return None
    layers = [*layers, *tower]
    modules = {source: list(dict.fromkeys(map(_module, source.parts))) for source in (*layers, head)}
    wanted = {module for source in layers for module in modules[source]} if settings.update_dir else set()
    rank = settings.max_rank or (RANK_STEP if settings.update_dir else 0)
    for path in settings.paths.values():
        with Adapter(Path(path), vision=bool(tower)) as adapter:
            _check_modules(adapter, {module for names in modules.values() for module in names})
            wanted, rank = wanted | adapter.ranks.keys(), max(rank, *adapter.ranks.values())
    targets = {
        source: found for source, names in modules.items() if (found := [each for each in names if each in wanted])
    }
    return LoraShape(settings.slots + 1, rank + -rank % RANK_STEP, dtype, targets, head, tower)


class Lora:
    def __init__(self, shape: LoraShape, weights: ModelWeights, extent: Extent, ops: Ops) -> None:
        self._shape, self._ops, self.slots = shape, ops, shape.slots
        self._linears: dict[MatrixSource, Linear] = {source: weights.by_source[source] for source in shape.targets}
        self._pairs: dict[Linear, list[Weight]] = {}
        for source, linear in self._linears.items():
            zeros = (torch.zeros(size, dtype=shape.dtype).expand(shape.slots, *size) for size in shape.sizes(source))
            self._pairs[linear] = [ops.pack(Matrix.of(each)) for each in zeros]
        self._inner, self._addend = (
            ops.empty((size,), ops.activation_dtype).zero_() for size in shape.buffer_sizes(extent)
        )
        self._picked = ops.empty((extent.logit_rows, 1), torch.int32).zero_()

    def pick(self, slots: Tensor, token_rows: Tensor, count: Tensor) -> Tensor:
        """The slots of some of the tokens."""
        picked = self._picked[: len(token_rows)]
        self._ops.take_rows(slots.view(torch.float32), token_rows, picked.view(torch.float32), count)
        return picked

    def addend(self, x: Tensor, linear: Linear, slots: Tensor, live: Tensor) -> Tensor | None:
        """What each row's adapter adds to its product with `linear`."""
        if linear not in self._pairs:
            return None
        for weight, buffer in zip(self._pairs[linear], (self._inner, self._addend), strict=True):
            out = buffer[: len(x) * weight.out_features].view(len(x), 1, weight.out_features)
            self._ops.expert_matmul(x, weight, slots, out, live)
            x = out[:, 0]
        return x

    def read(self, adapter: Adapter) -> Iterator[tuple[Matrix, Weight]]:
        """Reads and checks an adapter. Each matrix comes with the weight that has its slots."""
        shape = self._shape
        _check_modules(adapter, {module for names in shape.targets.values() for module in names})
        if (rank := max(adapter.ranks.values())) > shape.rank:
            raise StartupError(
                f"the adapter has rank {rank}, and there is room for {shape.rank}; launch with --max-lora-rank {rank}"
            )
        for source, linear in self._linears.items():
            for matrix, weight in zip(self._matrices(adapter, source), self._pairs[linear], strict=True):
                if not matrix.isfinite().all():
                    raise StartupError(
                        f"the adapter in {adapter.folder} overflows {shape.dtype}; pass --dtype bfloat16"
                    )
                yield Matrix.of(matrix[None]), weight

    def _matrices(self, adapter: Adapter, source: MatrixSource) -> list[Tensor]:
        down, up = (torch.zeros(size, dtype=self._shape.dtype) for size in self._shape.sizes(source))
        totals = {_module(part): part.total for part in source.parts}
        pairs = {
            name: adapter.read(name, total, source.stored_width)
            for name, total in totals.items()
            if name in adapter.ranks
        }
        row = 0
        for part in source.parts:
            rows = slice(row, row := row + len(part.taken))
            if pair := pairs.get(_module(part)):
                first = self._shape.rank * self._shape.targets[source].index(_module(part))
                inner = slice(first, first + len(pair[0]))
                down[inner], up[rows, inner] = pair[0], pair[1][part.rows]
        return [down, up]


def _module(part: Rows) -> str:
    """As an adapter names it. A tied head's rows are the embedding's."""
    names = [unwrapped(each.module) for each in (part, *part.fallbacks)]
    return "lm_head" if "lm_head" in names else names[0]


def _check_modules(adapter: Adapter, served: Collection[str]) -> None:
    if unserved := adapter.ranks.keys() - served:
        if absorbed := {module for module in unserved if module.endswith(".kv_b_proj")}:
            raise StartupError(
                f"the adapter in {adapter.folder} targets {min(absorbed)}, which latent attention absorbs into its "
                "heads, so it cannot be adapted; merge the adapter into the weights, or train one without kv_b_proj"
            )
        raise StartupError(
            f"the adapter in {adapter.folder} targets {min(unserved)}, which cannot be adapted here; it must be a "
            "linear layer of this model, not a routed expert, and the head only if one of --lora-adapters targets it"
            + ". Or pass --no-images, which leaves out the tower"
            * is_vision(min(unserved))
        )
