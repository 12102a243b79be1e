"""The op interface on Triton. Sizes here come from shapes; what changes from step to step, kernels read from tensors.

Triton compiles a kernel anew when an integer becomes 1 or a multiple of 16, or a pointer's alignment changes. Every
integer that follows the batch is therefore exempted in its kernel's `do_not_specialize`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lockstep.kernels.cuda import (
    attention,
    blocks,
    encoders,
    images,
    matmul,
    packing,
    processors,
    recurrent,
    rowwise,
    sampling,
    sizes,
    tiles,
)
from lockstep.kernels.cuda.driver import can_overlap
from lockstep.kernels.cuda.sizes import BlockLayout, ceil_div, power_of_two
from lockstep.kernels.layouts import (
    MAX_TAPS,
    ONE_AXIS,
    PLAIN_SCORING,
    Activation,
    Axes,
    Batch,
    Choices,
    DeltaHeads,
    Extent,
    Heads,
    KvCache,
    LogitRows,
    Matrix,
    Norm,
    Pooling,
    Runs,
    Scoring,
    StateSlots,
    Weight,
)
from lockstep.kernels.ops import Ops

COLUMN_BLOCK = 1024
TOKEN_BLOCK = 128
ROPE_VECTORS = 32
POOLED_COLUMNS = 128
ATTENTION_RESIDENT = 2  # programs on a multiprocessor
NO_WINDOW = 2**30
LEAD_BYTES = 12 * 2**20  # of a weight, fetched into L2 while the kernels before its matmul run
FP8_MANTISSAS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


class CudaOps(Ops):
    """`kernels/ops.py` documents each op. Kernels run on the calling thread's current device and stream.

    Host tensors need Triton's interpreter. Off a GPU, `capability` and `multiprocessors` say which one to act as.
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
            gpu = torch.cuda.get_device_properties(self.device)
            capability, multiprocessors = (gpu.major, gpu.minor), gpu.multi_processor_count
        self._capability, self._multiprocessors = capability, multiprocessors
        # Which multiplications the compiler would fuse with additions may differ between two builds of one formula.
        self._options = {"enable_fp_fusion": False, "launch_pdl": can_overlap(self.device, capability)}

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def reserve(self, extent: Extent) -> None:
        self._extent = extent
        self._scratch = {name: self.empty(*buffer) for name, buffer in sizes.scratch_layout(extent).items()}
        self._scratch["tickets"].zero_()

    def pack(self, matrix: Matrix, activation: Activation = Activation.NONE, into: Weight | None = None) -> Weight:
        return packing.pack(self.device, self.activation_dtype, matrix, activation, into)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """The same calls must have run once before: a capture can neither load a kernel nor connect NCCL."""
        if self.device.type != "cuda":
            return step
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call by any other thread, such as NCCL's watchdog, would fail the capture.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            step()
        return graph.replay

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        kernel[grid](*arguments, **options, **self._options)

    def load_tokens(self, batch: Batch, last_sampled: Tensor, slot_tokens: Tensor) -> None:
        self.launch(
            rowwise.load_tokens, (ceil_div(len(batch.token_ids), TOKEN_BLOCK),),
            batch.token_ids, batch.positions, batch.sequences, batch.block_tables, batch.table_starts, batch.num_tokens,
            last_sampled, slot_tokens, BLOCK=TOKEN_BLOCK,
        )  # fmt: skip

    def embed(self, token_ids: Tensor, table: Weight, out: Tensor, live: Tensor) -> None:
        if not table.block_type:
            self.take_rows(table.data, token_ids, out, live)
            return
        sizes = table.data.stride(0), out.stride(0), out.shape[1], len(table.data), BlockLayout.of(table.block_type)
        self._by_column_blocks(blocks.embed, out, table.data, table.groups, table.scales, token_ids, out, live, *sizes)

    def add_norm(
        self,
        x: Tensor,
        residual: Tensor,
        norm: Norm,
        out: Tensor,
        live: Tensor,
        first: bool = False,
        post: bool = False,
    ) -> None:
        self.launch(
            rowwise.add_norm, (len(x),),
            x, residual, norm.weight, norm.bias, out, live, x.stride(0), residual.stride(0), out.stride(0), x.shape[1],
            float(norm.eps), int(first), POST=post, KIND=norm.kind.name, **_row_options(x.shape[1]),
        )  # fmt: skip

    def norm(self, x: Tensor, norm: Norm, out: Tensor, live: Tensor, group: int | None = None) -> None:
        width = group or x.shape[1]
        self.launch(
            rowwise.norm, (len(x), x.shape[1] // width),
            x, norm.weight, norm.bias, out, live, x.stride(0), out.stride(0), width, float(norm.eps),
            KIND=norm.kind.name, **_row_options(width),
        )  # fmt: skip

    def add(self, x: Tensor, y: Tensor, live: Tensor, scale: float = 1.0) -> None:
        self._update("ADD", x, y, live, scale)

    def multiply(self, x: Tensor, y: Tensor, live: Tensor, sigmoid: bool = False) -> None:
        self._update("GATE" if sigmoid else "MULTIPLY", x, y, live)

    def rescale(self, x: Tensor, scale: float, live: Tensor, cap: float | None = None, hard: bool = False) -> None:
        self._update("SCALE" if cap is None else "CLAMP" if hard else "SOFT_CAP", x, None, live, scale, cap or 0.0)

    def clamp(self, x: Tensor, bounds: Tensor, out: Tensor, live: Tensor) -> None:
        self._by_column_blocks(rowwise.clamp, x, x, bounds, out, live, x.stride(0), out.stride(0), x.shape[1])

    def activate(self, x: Tensor, activation: Activation, live: Tensor, up: Tensor | None = None) -> None:
        self._update("ACTIVATE" if up is None else "ACTIVATE_GATED", x, up, live, activation=activation)

    def normalize(self, x: Tensor, live: Tensor) -> None:
        self.launch(encoders.normalize, (len(x),), x, live, x.stride(0), x.shape[1], **_row_options(x.shape[1]))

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

    def rope_and_store(
        self,
        qkv: Tensor,
        rotary: Tensor | None,
        heads: Heads,
        batch: Batch,
        cache: KvCache,
        qk_norm: Tensor | None = None,
        eps: float = 0.0,
        interleaved: bool = False,
        store: bool = True,
        axes: Axes = ONE_AXIS,
    ) -> None:
        dtype, kv_heads = cache.data.dtype, heads.kv * store
        readable = min(torch.finfo(each).max for each in (qkv.dtype, dtype) if each not in FP8_MANTISSAS)
        self.launch(
            attention.rope_and_store, (ceil_div(len(qkv) * (heads.query + 2 * kv_heads), ROPE_VECTORS),),
            qkv, rotary, qk_norm, cache.data.view(torch.uint8) if dtype in FP8_MANTISSAS else cache.data, cache.scales,
            batch.positions, batch.sequences, batch.block_tables, batch.table_starts, batch.num_tokens,
            qkv.stride(0), heads.query, kv_heads, float(eps), **_axes(axes),
            DIM=heads.dim, HALF_BLOCK=power_of_two(heads.dim // 2), VECTORS=ROPE_VECTORS, LIMIT=torch.finfo(dtype).max,
            FP8_MANTISSA=FP8_MANTISSAS.get(dtype), TURNED=0 if rotary is None else rotary.shape[1] // 2,
            INTERLEAVED=interleaved, STORE=store, RANGE=readable, num_warps=8,
        )  # fmt: skip

    def attention(
        self,
        q: Tensor,
        heads: Heads,
        batch: Batch,
        cache: KvCache,
        out: Tensor,
        window: int | None = None,
        scoring: Scoring = PLAIN_SCORING,
        ahead: Tensor | None = None,
    ) -> None:
        tile, scratch = tiles.attention_tile(q.dtype, cache.data.dtype, heads.dim), self._scratch
        tile_rows, partials = max(tile.rows, power_of_two(heads.group)), len(scratch["attention_sums"])
        most_tiles = len(q) // (tile_rows // heads.group) + len(batch.table_starts)
        most_turns = most_tiles * heads.kv * ceil_div(self._extent.positions, sizes.ATTENTION_SPLIT)
        scale = scoring.scale or heads.dim**-0.5
        # sm_80 has no e4m3 type.
        as_bytes = cache.data.dtype == torch.float8_e4m3fn and self._capability < (8, 9)
        self.launch(
            attention.attend, (min(most_turns, ATTENTION_RESIDENT * self._multiprocessors),),
            q, cache.data.view(torch.uint8) if as_bytes else cache.data, cache.scales, out,
            scratch["attention_sums"], scratch["attention_stats"], scratch["tickets"],
            batch.positions, batch.query_starts, batch.block_tables, batch.table_starts, batch.num_sequences,
            q.stride(0), out.stride(0), heads.query, heads.kv, heads.offset, min(window or NO_WINDOW, NO_WINDOW),
            scale * math.log2(math.e), partials, scoring.slopes, scoring.sinks, ahead,
            CAP=scoring.cap and scoring.cap / scale,
            GROUP=heads.group, DIM=heads.dim, DIM_BLOCK=tile.dim, TILE_ROWS=tile_rows, TILE_KEYS=tile.keys,
            SEQUENCES=power_of_two(max(self._extent.sequences, 128)), num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    def rope(
        self,
        x: Tensor,
        dim: int,
        rotary: Tensor,
        positions: Tensor | None,
        live: Tensor,
        interleaved: bool = False,
        axes: Axes = ONE_AXIS,
        parts: int = 1,
    ) -> None:
        heads, turned = x.shape[1] // dim, rotary.shape[1] // 2
        self.launch(
            encoders.rope, (ceil_div(len(x) * heads, ROPE_VECTORS),),
            x, rotary, positions, live, x.stride(0), heads, **_axes(axes),
            DIM=dim, TURNED=turned, GAP=1 if interleaved else turned // parts, VECTORS=ROPE_VECTORS,
            BLOCK=power_of_two(turned),
        )  # fmt: skip

    def bidirectional_attention(
        self,
        qkv: Tensor,
        heads: Heads,
        runs: Runs,
        out: Tensor,
        scale: float | None = None,
        reach: int | None = None,
        bias: Tensor | None = None,
        integer: bool = False,
    ) -> None:
        tile = tiles.attention_tile(qkv.dtype, qkv.dtype, heads.dim)
        self.launch(
            encoders.attend_both_ways, (len(qkv) // tile.rows + len(runs.starts) - 1, heads.query),
            qkv, out, runs.starts, runs.count, bias, qkv.stride(0), out.stride(0),
            heads.query, heads.kv, heads.group, heads.offset, (scale or heads.dim**-0.5) * math.log2(math.e),
            NO_WINDOW if reach is None else min(reach, NO_WINDOW), 0 if bias is None else bias.shape[1],
            DIM=heads.dim, DIM_BLOCK=tile.dim, TILE_ROWS=tile.rows, TILE_KEYS=tile.keys,
            num_warps=tile.warps, num_stages=tile.stages if bias is None else min(tile.stages, 2),
        )  # fmt: skip

    def pool(self, x: Tensor, runs: Runs, pooling: Pooling, out: Tensor, skips: Tensor | None = None) -> None:
        self.launch(
            encoders.pool, (len(out), ceil_div(x.shape[1], POOLED_COLUMNS)),
            x, runs.starts, runs.count, skips, out, x.stride(0), out.stride(0), x.shape[1],
            KIND=pooling.name, BLOCK=POOLED_COLUMNS,
        )  # fmt: skip

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        batch: Batch,
        slots: StateSlots,
        history: Tensor,
        out: Tensor,
        silu: bool = True,
    ) -> None:
        tokens, columns = (128, 16) if len(x) > 2 * len(batch.table_starts) else (MAX_TAPS, 128)
        self.launch(
            recurrent.convolve, (len(batch.table_starts), ceil_div(x.shape[1], columns)),
            x, weight, batch.query_starts, batch.num_sequences, slots.sources, slots.targets, history, out,
            x.stride(0), out.stride(0), x.shape[1],
            TAPS=len(weight), SILU=silu, TOKENS=tokens, COLUMNS=columns, num_warps=4,
        )  # fmt: skip

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        rates: Tensor,
        heads: DeltaHeads,
        batch: Batch,
        slots: StateSlots,
        states: Tensor,
        out: Tensor,
    ) -> None:
        strips = ceil_div(heads.value_dim, sizes.STATE_COLUMNS)
        self.launch(
            recurrent.delta_rule, (strips, heads.value, len(batch.table_starts)),
            qkv, gates, rates, batch.query_starts, batch.num_sequences, slots.sources, slots.targets, states, out,
            qkv.stride(0), gates.stride(0), out.stride(0), heads.value, heads.key, heads.offset,
            GROUP=heads.group, KEY_DIM=heads.key_dim, VALUE_DIM=heads.value_dim, KEYS=power_of_two(heads.key_dim),
            VALUES=sizes.STATE_COLUMNS, num_warps=1,
        )  # fmt: skip

    def route(
        self,
        logits: Tensor,
        normalize: bool,
        expert_ids: Tensor,
        shares: Tensor,
        live: Tensor,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> None:
        self.launch(
            rowwise.route, (len(logits),),
            logits, expert_ids, shares, live, logits.stride(0), logits.shape[1], shares.shape[1], int(normalize),
            bias, scales, BLOCK=max(32, power_of_two(logits.shape[1])), num_warps=1,
        )  # fmt: skip

    def expert_matmul(
        self, x: Tensor, weight: Weight, expert_ids: Tensor, out: Tensor, live: Tensor, bias: Tensor | None = None
    ) -> None:
        members, counts = self._scratch["expert_members"], self._scratch["expert_counts"]
        self.launch(
            matmul.group_by_expert, (weight.num_experts or 0,),
            expert_ids, live, members, counts, expert_ids.shape[1], members.stride(0), BLOCK=COLUMN_BLOCK,
        )  # fmt: skip
        self._multiply(x, weight, out, live, bias)

    def combine_experts(self, x: Tensor, shares: Tensor, out: Tensor, live: Tensor) -> None:
        strides = _row_stride(x), out.stride(0)
        self._by_column_blocks(rowwise.combine_experts, out, x, shares, out, live, *strides, out.shape[1], x.shape[1])

    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor, live: Tensor) -> None:
        self._by_column_blocks(rowwise.take_rows, out, x, rows, out, live, x.stride(0), out.stride(0), out.shape[1])

    def put_rows(self, x: Tensor, rows: Tensor, out: Tensor, live: Tensor) -> None:
        self._by_column_blocks(rowwise.put_rows, x, x, rows, out, live, x.stride(0), out.stride(0), x.shape[1])

    def place_rows(self, store: Tensor, rows: Tensor, out: Tensor, live: Tensor, add: bool = False) -> None:
        sizes = store.stride(0), out.stride(0), out.shape[1]
        self._by_column_blocks(images.place_rows, out, store, rows, out, live, *sizes, add)

    def mix_rows(self, x: Tensor, rows: Tensor, weights: Tensor, out: Tensor, live: Tensor, add: bool = False) -> None:
        sizes = x.stride(0), out.stride(0), out.shape[1], rows.shape[1]
        self._by_column_blocks(images.mix_rows, out, x, rows, weights, out, live, *sizes, add)

    def patchify(
        self,
        pixels: Tensor,
        size: int,
        levels: Tensor,
        patches: Tensor,
        out: Tensor,
        live: Tensor,
        frames: int = 1,
        channels_last: bool = False,
    ) -> None:
        form = pixels.shape[1], out.stride(0), size, frames, channels_last
        self._by_column_blocks(images.patchify, out, pixels, levels, patches, out, live, *form)

    def sample(
        self, logits: Tensor, rows: LogitRows, batch: Batch, slot_tokens: Tensor, last_sampled: Tensor, out: Choices
    ) -> None:
        scores, peaks, summaries = (self._scratch[f"sampler_{name}"] for name in ("scores", "peaks", "summaries"))
        vocab_size, slices = logits.shape[1], ceil_div(logits.shape[1], sizes.VOCABULARY_SLICE)
        wanted = rows.count, rows.tokens, rows.targets
        self.launch(
            processors.adjust, (len(logits), slices),
            logits, scores, peaks, *wanted, rows.masked, rows.masks, rows.records,
            rows.bias_starts, rows.bias_ids, rows.bias_values,
            batch.token_ids, batch.positions, batch.sequences, batch.block_tables, batch.table_starts, slot_tokens,
            logits.stride(0), rows.masks.stride(0), vocab_size, SLICES=slices, num_warps=8,
        )  # fmt: skip
        self.launch(
            processors.truncate, (len(logits),),
            scores, peaks, *wanted, rows.records, batch.sequences, vocab_size,
            SLICES=slices, SLICES_BLOCK=power_of_two(slices), num_warps=16,
        )  # fmt: skip
        self.launch(
            sampling.choose, (len(logits), slices),
            logits, scores, peaks, summaries, self._scratch["tickets"], *wanted, rows.records,
            batch.positions, batch.sequences, batch.query_starts, last_sampled,
            out.token_ids, out.logprobs, out.top_ids, out.top_logprobs, logits.stride(0), vocab_size,
            out.top_ids.shape[1], SLICES=slices, SLICES_BLOCK=power_of_two(slices), num_warps=8,
        )  # fmt: skip

    def _multiply(
        self, x: Tensor, weight: Weight, out: Tensor, live: Tensor, bias: Tensor | None, addend: Tensor | None = None
    ) -> None:
        if not weight.out_features:
            return
        experts, out_rows, scale_block = weight.num_experts or 1, math.prod(out.shape[:-1]), weight.scale_block or 0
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
            _row_stride(x), stored.stride(0), _row_stride(out), weight.out_features, weight.in_features,
            len(stored) // experts, experts, members.stride(0), out.shape[1] if x.dim() < out.dim() else 1, lead_bytes,
            DTYPE=getattr(tl, _name(x.dtype)), CODES=codes, PER_WORD=per_word, GRAIN=math.gcd(group_size, depth),
            GATED=weight.gated, GROUP=group_size, BLOCKS=layout,
            ACTIVATION=weight.activation.name, EXPERTS=max(32, power_of_two(experts)) if weight.num_experts else 0,
            TILE_ROWS=tile.rows, TILE_COLUMNS=tile.columns, TILE_DEPTH=depth,
            PIECES=ceil_div(tile.rows * tile.columns, 1024 * tile.warps), FLATTEN=tile.flatten and experts == 1,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    def _update(
        self,
        kind: str,
        x: Tensor,
        y: Tensor | None,
        live: Tensor,
        scale: float = 1.0,
        cap: float = 0.0,
        activation: Activation = Activation.NONE,
    ) -> None:
        self.launch(
            rowwise.update, (len(x), ceil_div(x.shape[1], COLUMN_BLOCK)),
            x, y, live, x.stride(0), 0 if y is None else y.stride(0), x.shape[1], float(scale), float(cap),
            KIND=kind, ACTIVATION=activation.name, BY_ROW=y is not None and y.shape[1] == 1, BLOCK=COLUMN_BLOCK,
        )  # fmt: skip

    def _tiled(self, matrix: Tensor, rows: int, columns: int) -> Tensor | TensorDescriptor:
        """A descriptor, where the tensor memory accelerator can read the matrix."""
        if not tiles.has_deep_memory(self._capability) or (matrix.data_ptr() | matrix.stride(0) * matrix.itemsize) % 16:
            return matrix
        return TensorDescriptor.from_tensor(matrix, [rows, columns])

    def _by_column_blocks(self, kernel: Any, out: Tensor, *arguments: Any) -> None:
        self.launch(kernel, (len(out), ceil_div(out.shape[1], COLUMN_BLOCK)), *arguments, BLOCK=COLUMN_BLOCK)


def _row_options(width: int) -> dict[str, Any]:
    block = power_of_two(width)
    return {"BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


def _axes(axes: Axes) -> dict[str, Any]:
    return {
        "shifts": axes.shifts,
        "of_pairs": axes.of_pairs,
        "AXES": 0 if axes.shifts is None else axes.shifts.shape[1],
    }


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _row_stride(x: Tensor) -> int:
    """Of a matrix, or of [tokens, k, n] seen as one. The stride of a dimension of size 1 means nothing."""
    return x.stride(1) if x.dim() == 3 and x.shape[1] > 1 else x.stride(0)
