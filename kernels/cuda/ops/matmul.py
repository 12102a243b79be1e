"""Launches ops that read a packed weight."""

import math

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lockstep.kernels.cuda import blocks, matmul, packing, tiles
from lockstep.kernels.cuda.ops.base import COLUMN_BLOCK, Launcher, row_stride
from lockstep.kernels.cuda.sizes import BlockLayout, ceil_div, power_of_two
from lockstep.kernels.layouts import Activation, Matrix, Weight

LEAD_BYTES = 12 * 2**20  # of a weight, fetched into L2 while the kernels before its matmul run


class MatmulOps(Launcher):
    def pack(self, matrix: Matrix, activation: Activation = Activation.NONE, into: Weight | None = None) -> Weight:
        return packing.pack(self.device, self.activation_dtype, matrix, activation, into)

    def embed(self, token_ids: Tensor, table: Weight, out: Tensor, live: Tensor) -> None:
        if not table.block_type:
            self.take_rows(table.data, token_ids, out, live)
            return
        sizes = table.data.stride(0), out.stride(0), out.shape[1], len(table.data), BlockLayout.of(table.block_type)
        self._by_column_blocks(blocks.embed, out, table.data, table.groups, table.scales, token_ids, out, live, *sizes)

    def matmul(
        self,
        x: Tensor,
        weight: Weight,
        out: Tensor,
        live: Tensor,
        bias: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> None:
        self._multiply(x, weight, out, live, bias, addend)

    def expert_matmul(
        self, x: Tensor, weight: Weight, expert_ids: Tensor, out: Tensor, live: Tensor, bias: Tensor | None = None
    ) -> None:
        members, counts = self._scratch["expert_members"], self._scratch["expert_counts"]
        self.launch(
            matmul.group_by_expert, (weight.num_experts or 0,),
            expert_ids, live, members, counts, expert_ids.shape[1], members.stride(0), BLOCK=COLUMN_BLOCK,
        )  # fmt: skip
        self._multiply(x, weight, out, live, bias)

    def head_matmul(self, x: Tensor, weight: Weight, out: Tensor, live: Tensor) -> None:
        self._multiply(x, weight, out, live, None, head_stride=x.shape[1] // (weight.num_experts or 1))

    def _multiply(
        self,
        x: Tensor,
        weight: Weight,
        out: Tensor,
        live: Tensor,
        bias: Tensor | None,
        addend: Tensor | None = None,
        head_stride: int = 0,
    ) -> None:
        if not weight.out_features:
            return
        experts, out_rows, scale_block = weight.num_experts or 1, math.prod(out.shape[:-1]), weight.scale_block or 0
        if head_stride:
            out_rows *= experts
        layout, group_size = (
            weight.block_type and BlockLayout.of(weight.block_type),
            scale_block or weight.group_size or 0,
        )
        table = tiles.matmul_tiles(self._capability, x.dtype, torch.uint8 if layout else weight.data.dtype, group_size)
        tile = tiles.fastest_tile(table, out_rows, weight.rows, experts, self._multiprocessors)
        row_tiles = min(out_rows // tile.rows + experts, out_rows) if experts > 1 else ceil_div(out_rows, tile.rows)
        programs = min(row_tiles * ceil_div(weight.rows, tile.columns), tile.resident * self._multiprocessors)

        stored, depth, codes, per_word = weight.data, tile.depth, None, 1
        if layout:
            per_word = 32 // layout.bits
        elif weight.group_size:
            stored, codes, per_word = stored.view(torch.uint16), "fp4" if weight.fp4 else "int4", 4
        elif weight.scales is not None:
            stored, codes, per_word = stored.view(torch.uint16), _name(stored.dtype), 2
        scales, factors = (None, weight.scales) if scale_block or layout else (weight.scales, weight.groups)
        high_bits = weight.groups if layout else None
        members, counts, lead_bytes = self._scratch["expert_members"], self._scratch["expert_counts"], 0
        if weight.num_experts is None and row_tiles == 1:
            lead_bytes = min(LEAD_BYTES // (programs * tile.columns) // 128 * 128, stored[0].nbytes)
        gathers = weight.num_experts or weight.order is not None
        self.launch(
            matmul.matmul, (programs,),
            x if gathers else self._tiled(x, tile.rows, depth), self._tiled(stored, tile.columns, depth // per_word),
            stored, scales, factors, high_bits, weight.order, bias, addend, out, live, members, counts,
            0 if addend is None else addend.stride(0),
            row_stride(x), stored.stride(0), row_stride(out), weight.out_features, weight.in_features,
            len(stored) // experts, experts, members.stride(0), out.shape[1] if x.dim() < out.dim() else 1, lead_bytes,
            DTYPE=getattr(tl, _name(x.dtype)), CODES=codes, PER_WORD=per_word, GRAIN=math.gcd(group_size, depth),
            GATED=weight.gated, GROUP=group_size, BLOCKS=layout,
            ACTIVATION=weight.activation.name, HEAD_STRIDE=head_stride,
            EXPERTS=max(32, power_of_two(experts)) if weight.num_experts and not head_stride else 0,
            TILE_ROWS=tile.rows, TILE_COLUMNS=tile.columns, TILE_DEPTH=depth,
            PIECES=ceil_div(tile.rows * tile.columns, 1024 * tile.warps), FLATTEN=tile.flatten and experts == 1,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    def _tiled(self, matrix: Tensor, rows: int, columns: int) -> Tensor | TensorDescriptor:
        """A descriptor, where the tensor memory accelerator can read the matrix."""
        if not tiles.has_deep_memory(self._capability) or (matrix.data_ptr() | matrix.stride(0) * matrix.itemsize) % 16:
            return matrix
        return TensorDescriptor.from_tensor(matrix, [rows, columns])


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
