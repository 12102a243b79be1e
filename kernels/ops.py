"""The op interface: all that a model needs from a device.

One rule binds every backend: the schedule may follow the batch, but the order in which one output is summed may not.
A row's result depends on that row's inputs alone, and a column's not on which other columns the weight holds.

Ops write into buffers that the caller owns and read per-step values from tensors, so a captured step can be replayed.
`live` is an int32 tensor of one element: rows from that index on are padding. Padding may hold anything, NaN too; an
op may skip it or write garbage to the same rows of `out`, and touches nothing else on its behalf.

Index tensors are int32. Matrices of activations may be column slices: only their last dimension is contiguous.
Activations have the backend's `activation_dtype`; residuals, logits, biases, scales and norm weights are float32.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from lockstep.kernels.layouts import Batch, Choices, Extent, Heads, KvCache, LogitRows, Weight


class Ops(Protocol):
    device: torch.device
    activation_dtype: torch.dtype
    skips_padding: bool  # padding costs nothing, so one capture at the largest size serves every step

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate a long-lived buffer in the way that suits the device. Never called during a step."""

    def reserve(self, extent: Extent) -> None:
        """Allocate the backend's scratch memory, once, before any op runs. See its `scratch_bytes(extent)`."""

    def pack(self, matrix: Tensor, scales: Tensor | None = None, scale_block: int | None = None) -> Weight:
        """Copy a host matrix, [out, in] or [experts, out, in], to the device in the backend's layout.

        It is float32, float16, bfloat16, float8_e4m3fn or int8. The last two come with float32 `scales`, shaped
        [..., out, ceil(in / scale_block)]; a `scale_block` of None means one scale a row.
        """

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Record the ops that `step` calls and return a function that replays them. Recording need not run them."""

    def load_tokens(self, batch: Batch, last_sampled: Tensor, slot_tokens: Tensor) -> None:
        """Replace each id `-1 - i` in the batch with `last_sampled[i]`, then store every id in `slot_tokens`.

        `slot_tokens` is [blocks, BLOCK_TOKENS]: penalties read a sequence's history from it, through the block table.
        """

    def embed(self, token_ids: Tensor, table: Weight, out: Tensor, live: Tensor) -> None:
        """out[t] = table[token_ids[t]]. The table is not quantized, and may be the head's own weight."""

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, out: Tensor, live: Tensor, first: bool = False
    ) -> None:
        """residual += x (or residual = x, if `first`), then out = rms_norm(residual) * weight."""

    def matmul(self, x: Tensor, weight: Weight, out: Tensor, live: Tensor, bias: Tensor | None = None) -> None:
        """out = x @ weight.T + bias. `out` is of the activation type or float32."""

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
        """Rotate the queries in place, and write the rotated keys and the values to their slots.

        A row of `qkv` is the query heads, the key heads, then the value heads. `rotary` is float32 [positions, dim]:
        cosines, then sines, for the hub's half-split layout. `qk_norm` is [2, dim]: weights of an RMS norm applied
        first to each query head and each key head. Values too large for the cache's type saturate.
        """

    def attention(
        self, q: Tensor, heads: Heads, batch: Batch, cache: KvCache, out: Tensor, window: int | None = None
    ) -> None:
        """Causal attention through the cache, scaled by dim ** -0.5, over at most the last `window` positions.

        `q` and `out` are [tokens, heads.query * dim]. Slots that a row does not attend to may hold NaN.
        """

    def silu_mul(self, gate_up: Tensor, out: Tensor, live: Tensor) -> None:
        """out = silu(first half) * second half, along the last dimension: [tokens, 2n] or [tokens, k, 2n]."""

    def route(self, logits: Tensor, normalize: bool, expert_ids: Tensor, shares: Tensor, live: Tensor) -> None:
        """Softmax, then each token's k best experts, best first, ties to the lower index. Outputs are [tokens, k].

        With `normalize`, a token's float32 shares are divided by their sum.
        """

    def expert_matmul(self, x: Tensor, weight: Weight, expert_ids: Tensor, out: Tensor, live: Tensor) -> None:
        """out[t, j] = x[t] @ weight[expert_ids[t, j]].T, grouped by expert; with x[t, j] if `x` has three dimensions.

        In a [tokens, k, n] activation, stride(0) equals k * stride(1).
        """

    def combine_experts(self, x: Tensor, shares: Tensor, out: Tensor, live: Tensor) -> None:
        """out[t] = the sum of x[t, j] * shares[t, j], in the order of j."""

    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor, live: Tensor) -> None:
        """out[i] = x[rows[i]], for activations or residuals."""

    def sample(
        self, logits: Tensor, rows: LogitRows, batch: Batch, slot_tokens: Tensor, last_sampled: Tensor, out: Choices
    ) -> None:
        """Choose or score one token a row of `logits`, which it may overwrite. `kernels/sampling.py` has the rules.

        A sample at the last token of the batch's sequence i is also written to `last_sampled[i]`.
        """
