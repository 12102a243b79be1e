"""Cases for the ops that read weights."""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from lockstep.kernels.blocks import BlockType, split_blocks
from lockstep.kernels.layouts import Activation, Blocking, Grouping, Matrix, Weight, WeightFormat
from lockstep.kernels.testing.rig import Results, Rig, require_same_bits

GROUPED_TOLERANCE = 2e-2  # the CPU rounds the activations to int8


@dataclass(frozen=True)
class Storage:
    dtype: torch.dtype
    scale_block: int | None = None
    activation: Activation = Activation.NONE
    groups: Grouping | None = None
    blocks: Blocking | None = None

    @classmethod
    def of(cls, format: WeightFormat) -> "Storage":
        return cls(format.dtype, format.scale_block, groups=format.groups, blocks=format.blocks)

    @property
    def gated(self) -> bool:
        return self.activation.gated

    def whole(self, inputs: int) -> int:
        """About that many inputs, in whole blocks."""
        size = self.blocks.type.form.size if self.blocks else 1
        return max(inputs // size, 1) * size

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.") + (f"/{self.scale_block}" if self.scale_block else "")
        if groups := self.groups:
            name = f"{'fp4' if groups.fp4 else 'int4'}/{groups.size}" + " reordered" * groups.reordered
        if blocks := self.blocks:
            name = blocks.type.name + " reordered" * blocks.reordered
        return name + f" {self.activation.name.lower()}" * bool(self.activation)


def random_blocks(rig: Rig, type: BlockType, rows: tuple[int, ...], inputs: int) -> Tensor:
    """Any codes and factors, under scales of either sign that give a row about unit length."""
    form = type.form
    blocks = rig.integers(256, *rows, inputs // form.size, form.bytes).to(torch.uint8)
    if type == BlockType.MXFP4:
        blocks[..., 0] = blocks[..., 0] % 3 + 124 - inputs.bit_length() // 2
        return blocks.flatten(-2)
    start, count = form.bytes - 2 if type == BlockType.Q6_K else 0, 1 + form.offsets
    halves = blocks[..., start : start + 2 * count]
    halves.copy_(torch.ones(count, dtype=torch.float16).view(torch.uint8))
    size = split_blocks(blocks.flatten(0, -2)[:64], type).weights().square().mean().sqrt() * inputs**0.5
    halves.copy_((rig.normal(*blocks.shape[:-1], count).clamp(-1, 1) / size).half().view(torch.uint8))
    return blocks.flatten(-2)


class RandomWeight:
    """A host matrix, [out, in] or [experts, out, in], whose products with unit inputs are of unit size."""

    def __init__(self, rig: Rig, storage: Storage, *shape: int) -> None:
        self._rig, self._storage = rig, storage
        *experts, outputs, inputs = shape
        rows, size = (*experts, outputs * (1 + storage.gated)), inputs**-0.5
        if blocks := storage.blocks:
            values = random_blocks(rig, blocks.type, rows, inputs)
            order = rig.normal(*experts, inputs).argsort(stable=True).int() if blocks.reordered else None
            self.matrix = Matrix(values, WeightFormat(storage.dtype, blocks=blocks), order=order)
            return
        format = WeightFormat(storage.dtype, storage.dtype.itemsize == 1, storage.scale_block, groups=storage.groups)
        if not format.scaled:
            self.matrix = Matrix((rig.normal(*rows, inputs) * size).to(rig.precision).to(storage.dtype), format)
            return
        codes = rig.integers(256, *rows, format.row_length(inputs)).to(torch.uint8)
        codes[codes % 128 == 127] = 0  # NaN in fp8; every other code occurs, subnormals too
        scales = (rig.normal(*rows, format.scales_per_row(inputs)).abs() + 0.5) * size / 100
        self.matrix = Matrix(codes.view(storage.dtype), format, scales)
        if groups := storage.groups:
            grid = (*rows, format.groups_per_row(inputs))
            self.matrix = replace(
                self.matrix,
                group_scales=(rig.normal(*grid) * 10).half(),
                zeros=None if groups.fp4 else rig.integers(17, *grid).to(torch.uint8),
                order=rig.normal(*experts, inputs).argsort(stable=True).int() if groups.reordered else None,
            )

    def pack(self, columns: slice = slice(None), into: Weight | None = None) -> Weight:
        rows = torch.arange(self.matrix.rows).view(1 + self._storage.gated, -1)[:, columns].flatten()
        by_row = {name: getattr(self.matrix, name) for name in ("values", "scales", "group_scales", "zeros")}
        kept = {name: tensor[..., rows, :] for name, tensor in by_row.items() if tensor is not None}
        return self._rig.ops.pack(replace(self.matrix, **kept), self._storage.activation, into)


def product(rig: Rig, storage: Storage, rows: int, outputs: int, inputs: int, extras: bool = False) -> Results:
    """`extras` adds a bias and, unless the weight has an activation, asks for a float32 result."""
    inputs = storage.whole(inputs)
    weight = RandomWeight(rig, storage, outputs, inputs).pack()
    out = rig.blank(rows + 2, outputs, dtype=torch.float32 if extras and not storage.activation else None)
    bias = rig.put(rig.normal(weight.rows)) if extras else None
    if bias is not None and storage.activation:
        bias[0] = -1024  # the activation's exp overflows
    rig.ops.matmul(rig.matrix(rig.normal(rows, inputs), padding=2), weight, out, rig.live(rows), bias)
    return {"product": out[:rows]}


def product_plus_addend(rig: Rig, storage: Storage, rows: int, outputs: int, inputs: int) -> Results:
    """With a weight that was packed over another."""
    earlier = RandomWeight(rig, storage, outputs, inputs).pack()
    RandomWeight(rig, storage, outputs, inputs).pack(into=earlier)
    x, addend = (rig.matrix(rig.normal(rows, width), padding=2) for width in (inputs, earlier.rows))
    out = rig.blank(rows + 2, outputs)
    rig.ops.matmul(x, earlier, out, rig.live(rows), rig.put(rig.normal(earlier.rows)), addend)
    return {"product": out[:rows]}


def product_by_rows(rig: Rig, storage: Storage, counts: tuple[int, ...], outputs: int, inputs: int) -> Results:
    """The last rows of a matrix give the same bits however many come before them."""
    weight = RandomWeight(rig, storage, outputs, inputs).pack()
    x = rig.normal(max(counts), inputs)

    def multiply(count: int) -> Tensor:
        out = rig.blank(count, outputs)
        rig.ops.matmul(rig.matrix(x[-count:]), weight, out, rig.live(count))
        return out

    whole = multiply(len(x))
    for count in sorted(counts)[:-1]:
        require_same_bits(f"multiplying {count} rows instead of {len(x)}", multiply(count), whole[-count:])
    return {"product": whole}


def product_by_columns(rig: Rig, storage: Storage, rows: int, edges: tuple[int, ...], inputs: int) -> Results:
    """Ranks that each hold the columns between two edges give the bits of one that holds them all."""
    weight = RandomWeight(rig, storage, edges[-1], inputs)
    x, live = rig.matrix(rig.normal(rows, inputs)), rig.live(rows)
    whole, pieced = rig.blank(rows, edges[-1]), rig.blank(rows, edges[-1])
    rig.ops.matmul(x, weight.pack(), whole, live)
    for start, stop in reversed(list(pairwise(edges))):  # backwards, so that a write past `stop` would show
        rig.ops.matmul(x, weight.pack(slice(start, stop)), pieced[:, start:stop], live)
    require_same_bits(f"splitting the columns at {edges}", pieced, whole)
    return {"product": whole}


def embedding(rig: Rig, storage: Storage, vocab_size: int, width: int) -> Results:
    ids = [0, vocab_size - 1, *rig.integers(vocab_size, 5).tolist()]
    out = rig.blank(len(ids) + 2, width)
    table = RandomWeight(rig, storage, vocab_size, width).pack()
    rig.ops.embed(rig.indices(ids, padding=2), table, out, rig.live(len(ids)))
    return {"rows": out[: len(ids)]}


def biased_experts(rig: Rig, storage: Storage, outputs: int) -> Results:
    """The biases are large enough to reach an activation's clamps. One expert is replaced after packing."""
    weight, out = RandomWeight(rig, storage, 3, outputs, 40).pack(), rig.blank(4, 2, outputs)
    RandomWeight(rig, storage, 1, outputs, 40).pack(into=weight.of_expert(1))
    ids, bias = rig.indices(torch.tensor([[2, 0], [0, 1], [1, 2], [2, 1]])), rig.put(rig.normal(3, weight.rows) * 4)
    rig.ops.expert_matmul(rig.matrix(rig.normal(4, 40)), weight, ids, out, rig.live(4), bias)
    return {"product": out}


def expert_product(rig: Rig, storage: Storage, rows: int, experts: int, k: int, outputs: int, inputs: int) -> Results:
    """Both forms of input, with one expert idle; then the last token alone, on a rank's share of the columns."""
    inputs = storage.whole(inputs)
    weight = RandomWeight(rig, storage, experts, outputs, inputs)
    ids = torch.stack([(rig.shuffled(experts - 1)[:k] + 2) % experts for _ in range(rows)])
    share = slice(outputs // 2, outputs)
    results = {}
    for name, x in {"shared input": rig.normal(rows, inputs), "own input": rig.normal(rows, k, inputs)}.items():
        out, alone = rig.blank(rows + 2, k, outputs), rig.blank(1, k, outputs - share.start)
        rig.ops.expert_matmul(rig.matrix(x, padding=2), weight.pack(), rig.indices(ids, 2), out, rig.live(rows))
        rig.ops.expert_matmul(rig.matrix(x[-1:]), weight.pack(share), rig.indices(ids[-1:]), alone, rig.live(1))
        require_same_bits("running one token on half of the columns", alone[0], out[rows - 1, :, share])
        results[name] = out[:rows]
    return results
