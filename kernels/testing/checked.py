"""Shape, type and stride checks in front of a backend, whose kernels trust what they are given.

Nothing here reads a tensor's values, so the checks are safe inside a capture and cost nothing at a replay.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.kernels.layouts import (
    BLOCK_TOKENS,
    FP8_DTYPES,
    Batch,
    Choices,
    Extent,
    Heads,
    KvCache,
    LogitRows,
    Weight,
)
from lockstep.kernels.ops import Ops
from lockstep.kernels.sampling import RECORD_WORDS

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
QUANTIZED = (torch.float8_e4m3fn, torch.int8)
MAX_HEAD_DIM = 256

Shape = tuple[int | None, ...]  # None: any size


class CheckedOps:
    """Raises ValueError for a call that breaks the contract of `kernels/ops.py`. On `meta`, ops only check."""

    def __init__(self, ops: Ops) -> None:
        self.backend = ops
        self.device = ops.device
        self.activation_dtype = ops.activation_dtype
        self.skips_padding = ops.skips_padding
        self._computes = ops.device.type != "meta"

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.backend.empty(shape, dtype)

    def reserve(self, extent: Extent) -> None:
        _check_heads(extent.heads)
        self.backend.reserve(extent)

    def pack(self, matrix: Tensor, scales: Tensor | None = None, scale_block: int | None = None) -> Weight:
        _require(matrix.dim() in (2, 3), f"a weight has 2 or 3 dimensions, not {matrix.dim()}")
        _require(matrix.dtype in FLOATS + QUANTIZED, f"a weight cannot be {matrix.dtype}")
        _require((scales is not None) == (matrix.dtype in QUANTIZED), "quantized weights, and no others, have scales")
        _require(scale_block is None or (scales is not None and scale_block > 0), f"bad scale block {scale_block}")
        if scales is not None:
            shape = (*matrix.shape[:-1], -(-matrix.shape[-1] // scale_block) if scale_block else 1)
            _require(scales.shape == shape, f"scales have shape {tuple(scales.shape)}, not {shape}")
            _require(scales.dtype == torch.float32, f"scales are {scales.dtype}, not float32")
        return self.backend.pack(matrix, scales, scale_block)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return self.backend.capture(step)

    def load_tokens(self, batch: Batch, last_sampled: Tensor, slot_tokens: Tensor) -> None:
        self._batch(batch)
        self._indices("last_sampled", last_sampled, None)
        self._indices("slot_tokens", slot_tokens, None, BLOCK_TOKENS)
        if self._computes:
            self.backend.load_tokens(batch, last_sampled, slot_tokens)

    def embed(self, token_ids: Tensor, table: Weight, out: Tensor, live: Tensor) -> None:
        _require(table.scales is None and table.num_experts is None, "an embedding table is one unquantized matrix")
        self._indices("token_ids", token_ids, None)
        self._tensor("out", out, (len(token_ids), table.in_features), self.activation_dtype)
        self._indices("live", live, 1)
        if self._computes:
            self.backend.embed(token_ids, table, out, live)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, out: Tensor, live: Tensor, first: bool = False
    ) -> None:
        self._tensor("x", x, (None, None), self.activation_dtype)
        self._tensor("residual", residual, x.shape, torch.float32)
        self._tensor("weight", weight, x.shape[1:], torch.float32)
        self._tensor("out", out, x.shape, self.activation_dtype)
        self._indices("live", live, 1)
        if self._computes:
            self.backend.add_rms_norm(x, residual, weight, eps, out, live, first)

    def matmul(self, x: Tensor, weight: Weight, out: Tensor, live: Tensor, bias: Tensor | None = None) -> None:
        _require(weight.num_experts is None, "a weight with experts needs expert_matmul")
        self._tensor("x", x, (None, weight.in_features), self.activation_dtype)
        self._tensor("out", out, (len(x), weight.out_features), self.activation_dtype, torch.float32)
        if bias is not None:
            self._tensor("bias", bias, (weight.out_features,), torch.float32)
        self._indices("live", live, 1)
        if self._computes:
            self.backend.matmul(x, weight, out, live, bias)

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
        self._cache(cache, heads)
        self._tensor("qkv", qkv, (self._batch(batch), (heads.query + 2 * heads.kv) * heads.dim), self.activation_dtype)
        self._dense("rotary", rotary, (None, heads.dim), torch.float32)
        if qk_norm is not None:
            self._dense("qk_norm", qk_norm, (2, heads.dim), torch.float32)
        if self._computes:
            self.backend.rope_and_store(qkv, rotary, heads, batch, cache, qk_norm, eps)

    def attention(
        self, q: Tensor, heads: Heads, batch: Batch, cache: KvCache, out: Tensor, window: int | None = None
    ) -> None:
        self._cache(cache, heads)
        self._tensor("q", q, (self._batch(batch), heads.query * heads.dim), self.activation_dtype)
        self._tensor("out", out, q.shape, self.activation_dtype)
        _require(window is None or window > 0, f"a window of {window} holds no position")
        if self._computes:
            self.backend.attention(q, heads, batch, cache, out, window)

    def silu_mul(self, gate_up: Tensor, out: Tensor, live: Tensor) -> None:
        self._tensor("out", out, (None,) * (3 if out.dim() == 3 else 2), self.activation_dtype)
        self._tensor("gate_up", gate_up, (*out.shape[:-1], 2 * out.shape[-1]), self.activation_dtype)
        self._indices("live", live, 1)
        if self._computes:
            self.backend.silu_mul(gate_up, out, live)

    def route(self, logits: Tensor, normalize: bool, expert_ids: Tensor, shares: Tensor, live: Tensor) -> None:
        self._tensor("logits", logits, (None, None), torch.float32)
        self._indices("expert_ids", expert_ids, len(logits), None)
        self._dense("shares", shares, expert_ids.shape, torch.float32)
        _require(0 < shares.shape[1] <= logits.shape[1], f"cannot take {shares.shape[1]} of {logits.shape[1]} experts")
        self._indices("live", live, 1)
        if self._computes:
            self.backend.route(logits, normalize, expert_ids, shares, live)

    def expert_matmul(self, x: Tensor, weight: Weight, expert_ids: Tensor, out: Tensor, live: Tensor) -> None:
        _require(weight.num_experts is not None, "a weight without experts needs matmul")
        self._indices("expert_ids", expert_ids, None, None)
        rows = expert_ids.shape if x.dim() == 3 else expert_ids.shape[:1]
        self._tensor("x", x, (*rows, weight.in_features), self.activation_dtype)
        self._tensor("out", out, (*expert_ids.shape, weight.out_features), self.activation_dtype)
        self._indices("live", live, 1)
        if self._computes:
            self.backend.expert_matmul(x, weight, expert_ids, out, live)

    def combine_experts(self, x: Tensor, shares: Tensor, out: Tensor, live: Tensor) -> None:
        self._tensor("x", x, (None, None, None), self.activation_dtype)
        self._dense("shares", shares, x.shape[:2], torch.float32)
        self._tensor("out", out, (len(x), x.shape[2]), self.activation_dtype)
        self._indices("live", live, 1)
        if self._computes:
            self.backend.combine_experts(x, shares, out, live)

    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor, live: Tensor) -> None:
        self._tensor("x", x, (None, None), self.activation_dtype, torch.float32)
        self._indices("rows", rows, None)
        self._tensor("out", out, (len(rows), x.shape[1]), x.dtype)
        self._indices("live", live, 1)
        if self._computes:
            self.backend.take_rows(x, rows, out, live)

    def sample(
        self, logits: Tensor, rows: LogitRows, batch: Batch, slot_tokens: Tensor, last_sampled: Tensor, out: Choices
    ) -> None:
        self._batch(batch)
        self._tensor("logits", logits, (None, None), torch.float32)
        count, vocab_size = logits.shape
        self._indices("rows.count", rows.count, 1)
        self._indices("rows.tokens", rows.tokens, count)
        self._indices("rows.targets", rows.targets, count)
        self._indices("rows.masked", rows.masked, count)
        self._indices("rows.masks", rows.masks, count, -(-vocab_size // 32))
        self._indices("rows.records", rows.records, None, RECORD_WORDS)
        self._indices("rows.bias_starts", rows.bias_starts, len(rows.records) + 1)
        self._indices("rows.bias_ids", rows.bias_ids, None)
        self._dense("rows.bias_values", rows.bias_values, rows.bias_ids.shape, torch.float32)
        self._indices("slot_tokens", slot_tokens, None, BLOCK_TOKENS)
        self._indices("last_sampled", last_sampled, None)
        self._indices("out.token_ids", out.token_ids, count)
        self._dense("out.logprobs", out.logprobs, (count,), torch.float32)
        self._indices("out.top_ids", out.top_ids, count, None)
        self._dense("out.top_logprobs", out.top_logprobs, out.top_ids.shape, torch.float32)
        if self._computes:
            self.backend.sample(logits, rows, batch, slot_tokens, last_sampled, out)

    def _tensor(self, name: str, tensor: Tensor, shape: Shape, *dtypes: torch.dtype) -> None:
        sizes = tuple(tensor.shape)
        if len(sizes) != len(shape) or any(want not in (None, size) for want, size in zip(shape, sizes, strict=True)):
            raise ValueError(f"{name} has shape {sizes}, not {tuple(shape)}".replace("None", "any"))
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}, not {self.device}")
        if not tensor.numel():
            return
        if sizes[-1] > 1 and tensor.stride(-1) != 1:
            raise ValueError(f"the last dimension of {name} is not contiguous")
        if len(sizes) == 3 and min(sizes[:2]) > 1 and tensor.stride(0) != sizes[1] * tensor.stride(1):
            raise ValueError(f"the rows of {name} are not evenly spaced")

    def _dense(self, name: str, tensor: Tensor, shape: Shape, *dtypes: torch.dtype) -> None:
        self._tensor(name, tensor, shape, *dtypes)
        _require(tensor.is_contiguous(), f"{name} is not contiguous")

    def _indices(self, name: str, tensor: Tensor, *shape: int | None) -> None:
        self._dense(name, tensor, shape, torch.int32)

    def _batch(self, batch: Batch) -> int:
        """Returns the batch's rows, padding included."""
        self._indices("batch.num_tokens", batch.num_tokens, 1)
        self._indices("batch.num_sequences", batch.num_sequences, 1)
        self._indices("batch.token_ids", batch.token_ids, None)
        self._indices("batch.positions", batch.positions, len(batch.token_ids))
        self._indices("batch.sequences", batch.sequences, len(batch.token_ids))
        self._tensor("batch.block_tables", batch.block_tables, (None, None), torch.int32)
        self._indices("batch.query_starts", batch.query_starts, len(batch.block_tables) + 1)
        return len(batch.token_ids)

    def _cache(self, cache: KvCache, heads: Heads) -> None:
        _check_heads(heads)
        self._dense("cache.data", cache.data, (None, heads.kv, 2, BLOCK_TOKENS * heads.dim), *FLOATS, *FP8_DTYPES)
        _require((cache.scales is not None) == (cache.data.dtype in FP8_DTYPES), "only an fp8 cache has scales, always")
        if cache.scales is not None:
            self._dense("cache.scales", cache.scales, (len(cache.data), heads.kv, 2, BLOCK_TOKENS), torch.float32)


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _check_heads(heads: Heads) -> None:
    if heads.dim % 2 or not 0 < heads.dim <= MAX_HEAD_DIM:
        raise ValueError(f"a head's size is even and at most {MAX_HEAD_DIM}, not {heads.dim}")
    if not 0 <= heads.offset < heads.group or (heads.query - 1 + heads.offset) // heads.group != heads.kv - 1:
        raise ValueError(f"the query heads of {heads} do not span its KV heads")
