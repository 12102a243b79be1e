"""The op interface on Triton. Sizes here come from shapes; what changes from step to step, kernels read from tensors.

Triton compiles a kernel anew when an integer becomes 1 or a multiple of 16, or a pointer's alignment changes. Every
integer that follows the batch is therefore exempted in its kernel's `do_not_specialize`.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lockstep.kernels.cuda import attention, products, rowwise, sampling, sizes
from lockstep.kernels.cuda.sizes import PANEL, ceil_div, power_of_two
from lockstep.kernels.cuda.tiles import attention_tile, product_tiles
from lockstep.kernels.layouts import Batch, Choices, Extent, Heads, KvCache, LogitRows, Weight
from lockstep.kernels.ops import Ops

COLUMN_BLOCK = 1024
TOKEN_BLOCK = 128
ROPE_VECTORS = 32
MERGE_HEADS = 4
MIN_LANES = 4
NO_WINDOW = 2**30
UPLOAD_BYTES = 32 * 2**20
FP8_MANTISSAS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}
# Which multiplications the compiler would fuse with additions may differ between two builds of one formula.
COMPILER_OPTIONS = {"enable_fp_fusion": False}


class CudaOps(Ops):
    """`kernels/ops.py` documents each op. Kernels run on the calling thread's current device and stream.

    Host tensors need Triton's interpreter. Off a card, `capability` and `multiprocessors` say which one to act as.
    """

    skips_padding = False

    def __init__(
        self,
        device: torch.device | str,
        dtype: torch.dtype,
        capability: tuple[int, int] = (9, 0),
        multiprocessors: int = 132,
    ) -> None:
        self.device = torch.device(device)
        self.activation_dtype = dtype
        if self.device.type == "cuda":
            card = torch.cuda.get_device_properties(self.device)
            capability, multiprocessors = (card.major, card.minor), card.multi_processor_count
            self._graph_pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # a pool cannot be used again once its last graph is gone
        self._has_e4m3 = capability >= (8, 9)
        self._multiprocessors = multiprocessors
        self._compiled_weights = WeakIdKeyDictionary()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def reserve(self, extent: Extent) -> None:
        self._scratch = {name: self.empty(*buffer) for name, buffer in sizes.scratch_layout(extent).items()}
        self._scratch["product_tickets"].zero_()
        self._spread_tokens = sizes.spread_tokens(extent)
        self._max_splits = sizes.attention_splits(extent)

    def pack(
        self, matrix: Tensor, scales: Tensor | None = None, scale_block: int | None = None, gated: bool = False
    ) -> Weight:
        *experts, outputs, inputs = matrix.shape
        panels = ceil_div(inputs, PANEL)
        data = self.empty((math.prod(experts), ceil_div(outputs, PANEL), panels, PANEL, PANEL), matrix.dtype)
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[matrix.element_size()]
        # A few panels at a time, so that the card never holds a second copy of a matrix.
        step = max(1, UPLOAD_BYTES // (panels * PANEL**2 * matrix.element_size()))
        for source, target in zip(matrix.view(bits).reshape(len(data), outputs, inputs), data.view(bits), strict=True):
            for start in range(0, len(target), step):
                part = source[start * PANEL : (start + step) * PANEL].to(self.device)
                part = torch.nn.functional.pad(part, (0, -inputs % PANEL, 0, -len(part) % PANEL))
                target[start : start + step] = part.reshape(-1, PANEL, panels, PANEL).transpose(1, 2)
        if scales is not None:
            scales = self.empty(scales.shape, torch.float32).copy_(scales)
        stack = experts[0] if experts else None
        return Weight(self._readable(data), scales, outputs // (1 + gated), inputs, scale_block, stack, gated)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """The same calls must have run once before: a capture can neither load a kernel nor connect NCCL."""
        if self.device.type != "cuda":
            return step
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call by any other thread, such as NCCL's watchdog, would fail the capture.
        with torch.cuda.graph(graph, pool=self._graph_pool, capture_error_mode="thread_local"):
            step()
        self._graphs.append(graph)
        return graph.replay

    def load_tokens(self, batch: Batch, last_sampled: Tensor, slot_tokens: Tensor) -> None:
        _launch(
            rowwise.load_tokens, (ceil_div(len(batch.token_ids), TOKEN_BLOCK),),
            batch.token_ids, batch.positions, batch.sequences, batch.block_tables, batch.num_tokens, last_sampled,
            slot_tokens, batch.block_tables.stride(0), BLOCK=TOKEN_BLOCK,
        )  # fmt: skip

    def embed(self, token_ids: Tensor, table: Weight, out: Tensor, live: Tensor) -> None:
        _by_column_blocks(products.embed, out, token_ids, table.data, out, live, out.stride(0), out.shape[1])

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, out: Tensor, live: Tensor, first: bool = False
    ) -> None:
        block = power_of_two(x.shape[1])
        _launch(
            rowwise.add_rms_norm, (len(x),),
            x, residual, weight, out, live, x.stride(0), residual.stride(0), out.stride(0), x.shape[1], float(eps),
            int(first), BLOCK=block, num_warps=min(max(block // 512, 1), 16),
        )  # fmt: skip

    def matmul(self, x: Tensor, weight: Weight, out: Tensor, live: Tensor, bias: Tensor | None = None) -> None:
        self._multiply(x, weight, out, live, bias)

    def rope_and_store(
        self,
        qkv: Tensor,
        rotary: Tensor,
        heads: Heads,
        batch: Batch,
        cache: KvCache,
        qk_norm: Tensor | None = None,
        eps: float = 0.0,
    ) -> None:
        dtype = cache.data.dtype
        _launch(
            attention.rope_and_store, (ceil_div(len(qkv) * (heads.query + 2 * heads.kv), ROPE_VECTORS),),
            qkv, rotary, qk_norm, cache.data.view(torch.uint8) if dtype in FP8_MANTISSAS else cache.data, cache.scales,
            batch.positions, batch.sequences, batch.block_tables, batch.num_tokens,
            qkv.stride(0), batch.block_tables.stride(0), heads.query, heads.kv, float(eps),
            DIM=heads.dim, HALF_BLOCK=power_of_two(heads.dim // 2), VECTORS=ROPE_VECTORS, LIMIT=torch.finfo(dtype).max,
            FP8_MANTISSA=FP8_MANTISSAS.get(dtype), num_warps=8,
        )  # fmt: skip

    def attention(
        self, q: Tensor, heads: Heads, batch: Batch, cache: KvCache, out: Tensor, window: int | None = None
    ) -> None:
        tile = attention_tile(q.dtype, cache.data.dtype, heads.dim)
        tile_rows = max(tile.rows, power_of_two(heads.group))
        tile_tokens, sequences = tile_rows // heads.group, len(batch.block_tables)
        tiles = len(q) // tile_tokens + sequences
        spread_tokens = min(len(q), self._spread_tokens)
        spread_tiles = spread_tokens // tile_tokens + min(sequences, spread_tokens)
        lanes = min(max(4 * self._multiprocessors // (spread_tiles * heads.kv), MIN_LANES), self._max_splits)
        sums, stats = self._scratch["attention_sums"], self._scratch["attention_stats"]
        window = min(window or NO_WINDOW, NO_WINDOW)
        _launch(
            attention.attend, ((tiles + spread_tiles * (lanes - 1)) * heads.kv,),
            q, self._readable(cache.data), cache.scales, out, sums, stats,
            batch.positions, batch.query_starts, batch.block_tables, batch.num_sequences,
            q.stride(0), out.stride(0), batch.block_tables.stride(0), heads.query, heads.kv, heads.offset, window,
            heads.dim**-0.5 * math.log2(math.e), tiles, spread_tiles, spread_tokens, lanes, self._max_splits,
            GROUP=heads.group, DIM=heads.dim, DIM_BLOCK=tile.dim, TILE_ROWS=tile_rows, TILE_KEYS=tile.keys,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        _launch(
            attention.merge_splits, (spread_tokens, ceil_div(heads.query, MERGE_HEADS)),
            sums, stats, out, batch.positions, batch.sequences, batch.query_starts, batch.num_tokens,
            out.stride(0), heads.query, window, spread_tokens, self._max_splits,
            DIM=heads.dim, DIM_BLOCK=tile.dim, HEADS=MERGE_HEADS,
        )  # fmt: skip

    def route(self, logits: Tensor, normalize: bool, expert_ids: Tensor, shares: Tensor, live: Tensor) -> None:
        _launch(
            rowwise.route, (len(logits),),
            logits, expert_ids, shares, live, logits.stride(0), logits.shape[1], shares.shape[1], int(normalize),
            BLOCK=max(32, power_of_two(logits.shape[1])), num_warps=1,
        )  # fmt: skip

    def expert_matmul(self, x: Tensor, weight: Weight, expert_ids: Tensor, out: Tensor, live: Tensor) -> None:
        members, counts = self._scratch["expert_members"], self._scratch["expert_counts"]
        _launch(
            products.group_by_expert, (weight.num_experts or 0,),
            expert_ids, live, members, counts, expert_ids.shape[1], members.stride(0), BLOCK=COLUMN_BLOCK,
        )  # fmt: skip
        self._multiply(x, weight, out, live, None)

    def combine_experts(self, x: Tensor, shares: Tensor, out: Tensor, live: Tensor) -> None:
        strides = _row_stride(x), out.stride(0)
        _by_column_blocks(rowwise.combine_experts, out, x, shares, out, live, *strides, out.shape[1], x.shape[1])

    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor, live: Tensor) -> None:
        _by_column_blocks(rowwise.take_rows, out, x, rows, out, live, x.stride(0), out.stride(0), out.shape[1])

    def sample(
        self, logits: Tensor, rows: LogitRows, batch: Batch, slot_tokens: Tensor, last_sampled: Tensor, out: Choices
    ) -> None:
        scratch = self._scratch["sampler_rows"]
        _launch(
            sampling.sample, (min(len(logits), len(scratch)),),
            logits, scratch, rows.count, rows.tokens, rows.targets, rows.masked, rows.masks, rows.records,
            rows.bias_starts, rows.bias_ids, rows.bias_values,
            batch.token_ids, batch.positions, batch.sequences, batch.query_starts, batch.block_tables,
            slot_tokens, last_sampled, out.token_ids, out.logprobs, out.top_ids, out.top_logprobs,
            logits.stride(0), batch.block_tables.stride(0), rows.masks.stride(0), logits.shape[1], out.top_ids.shape[1],
            num_warps=sampling.WARPS, num_stages=1,
        )  # fmt: skip

    def _multiply(self, x: Tensor, weight: Weight, out: Tensor, live: Tensor, bias: Tensor | None) -> None:
        if not weight.out_features:
            return
        if weight.gated:
            shape = (*out.shape[:-1], weight.rows)
            gate_up = self._scratch["gate_up"].view(out.dtype)[: math.prod(shape)].view(shape)
            self._multiply(x, replace(weight, out_features=weight.rows, gated=False), gate_up, live, bias)
            layout = _row_stride(gate_up), _row_stride(out), out.shape[-1], math.prod(out.shape[1:-1])
            return _by_column_blocks(rowwise.silu_mul, out, gate_up, out, live, *layout)
        scratch, experts, out_rows = self._scratch, weight.num_experts or 0, math.prod(out.shape[:-1])
        members, counts = (scratch["expert_members"], scratch["expert_counts"]) if experts else (None, None)
        shapes = product_tiles(x.dtype, weight)
        chosen = next(tile for tile in shapes if out_rows <= tile.most_rows * max(experts, 1))
        # A weight's first product launches the other tiles on an empty grid, so that no later step has to compile.
        is_new = weight.data not in self._compiled_weights
        self._compiled_weights[weight.data] = True
        for tile in shapes if is_new else (chosen,):
            row_tiles = min(out_rows // tile.rows + experts, out_rows) if experts else ceil_div(out_rows, tile.rows)
            tiles = row_tiles * ceil_div(weight.out_features, tile.columns) if tile is chosen else 0
            splits = ceil_div(weight.in_features, sizes.PRODUCT_SPLIT)
            fits = tiles * splits * tile.rows * tile.columns <= sizes.PRODUCT_PARTIALS
            idles = 4 * tiles <= 3 * min(self._multiprocessors, sizes.PRODUCT_TICKETS)
            _launch(
                products.matmul, (tiles, splits if idles and fits else 1),
                x, weight.data, weight.scales, bias, out, live, scratch["product_partials"], scratch["product_tickets"],
                members, counts, _row_stride(x), _row_stride(out), weight.out_features, weight.in_features, row_tiles,
                experts, scratch["expert_members"].stride(0), out.shape[1] if x.dim() < out.dim() else 1,
                SCALE_BLOCK=weight.scale_block or 0, EXPERTS=max(32, power_of_two(experts)) if experts else 0,
                TILE_ROWS=tile.rows, TILE_COLUMNS=tile.columns, num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip

    def _readable(self, stored: Tensor) -> Tensor:
        return stored.view(torch.uint8) if stored.dtype == torch.float8_e4m3fn and not self._has_e4m3 else stored


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    kernel[grid](*arguments, **options, **COMPILER_OPTIONS)


def _by_column_blocks(kernel: Any, out: Tensor, *arguments: Any) -> None:
    grid = (math.prod(out.shape[:-1]), ceil_div(out.shape[-1], COLUMN_BLOCK))
    _launch(kernel, grid, *arguments, BLOCK=COLUMN_BLOCK)


def _row_stride(x: Tensor) -> int:
    """Of a matrix, or of [tokens, k, n] seen as one. The stride of a dimension of size 1 means nothing."""
    return x.stride(1) if x.dim() == 3 and x.shape[1] > 1 else x.stride(0)
