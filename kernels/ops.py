"""The op interface: all that a model needs from a device.

One rule binds every backend: the schedule may follow the batch, but the order in which one output is summed may not.
A row's result depends on that row's inputs alone, and a column's not on which other columns the weight holds.

Ops write into buffers that the caller owns and read per-step values from tensors, so a captured step can be replayed.
`live` is an int32 tensor of one element: rows from that index on are padding. Padding may hold anything, NaN too; an
op may skip it or write garbage to the same rows of `out`, and touches nothing else on its behalf.

Each op is declared here once. `testing/checked.py` enforces the annotations, and the C++ op of the same name gets the
arguments in this order, with each bundle of `layouts.py` spread into its fields. An annotation is:

- A tensor's type and shape, such as `f32[T, N]`, or several joined by `|`. `act` is the backend's `activation_dtype`.
  A capital letter is one size throughout a call, `_` is any size, and anything else is an expression. A tensor is
  contiguous, except that in an `act` or a `strided` one only the last dimension must be.
- Or a condition on the arguments, which must hold unless this one is None.
"""

import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast

import torch
from torch import Tensor

from lockstep.kernels.layouts import (
    ONE_AXIS,
    PLAIN_SCORING,
    Activation,
    Axes,
    Batch,
    Choices,
    Count,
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

Declaration = TypeVar("Declaration", bound=Callable[..., None])
Rows = Annotated[Tensor, "act[T, N] | f32[T, N] strided"]
SlotTokens = Annotated[Tensor, "i32[_, BLOCK_TOKENS]"]


def op(declaration: Declaration) -> Declaration:
    """A backend that does not override the op gets it as `call(name, *arguments)`, defaults filled in."""
    signature = inspect.signature(declaration)

    @functools.wraps(declaration)
    def forward(self: "Ops", *arguments: Any, **keywords: Any) -> None:
        bound = signature.bind(self, *arguments, **keywords)
        bound.apply_defaults()
        self.call(declaration.__name__, *bound.args[1:])

    return cast(Declaration, forward)


class Ops:
    device: torch.device
    activation_dtype: torch.dtype
    skips_padding: bool  # padding costs nothing, so one capture at the largest size serves every step

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocate a long-lived buffer in the way that suits the device. Never called during a step."""

    @abstractmethod
    def reserve(self, extent: Extent) -> None:
        """Allocate the backend's scratch memory, once, before any op runs. See its `scratch_bytes(extent)`."""

    @abstractmethod
    def pack(self, matrix: Matrix, activation: Activation = Activation.NONE, into: Weight | None = None) -> Weight:
        """Copy a matrix to the device in the backend's layout. Its matmuls end in `activation`.

        `into` is an earlier weight of the same shape and format. It is overwritten, so captured steps stay valid.
        """

    @abstractmethod
    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Record the ops that `step` calls and return a function that replays them. Recording need not run them."""

    def call(self, op: str, *arguments: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} has no {op}")

    @op
    def load_tokens(self, batch: Batch, last_sampled: Annotated[Tensor, "i32[_]"], slot_tokens: SlotTokens) -> None:
        """Replace each id `-1 - i` in the batch with `last_sampled[i]`, then store every id in `slot_tokens`.

        Penalties read a sequence's history from `slot_tokens`, through the block table.
        """

    @op
    def embed(
        self,
        token_ids: Annotated[Tensor, "i32[T]"],
        table: Annotated[
            Weight, "table.data.itemsize > 1 or (table.block_type and table.order is None)", "table.num_experts is None"
        ],
        out: Annotated[Tensor, "act[T, table.in_features]"],
        live: Count,
    ) -> None:
        """out[t] = table[token_ids[t]]. The table may be the head's own weight."""

    @op
    def add_norm(
        self,
        x: Annotated[Tensor, "act[T, N]"],
        residual: Annotated[Tensor, "f32[T, N] strided"],
        norm: Norm,
        out: Annotated[Tensor, "act[T, N]"],
        live: Count,
        first: bool = False,
        post: bool = False,
    ) -> None:
        """residual += x (or residual = x, if `first`), then out = norm(residual).

        With `post`, the residual then becomes the normed row, unrounded, and a float32 `out` may be the residual.
        """

    @op
    def norm(
        self,
        x: Rows,
        norm: Norm,
        out: Annotated[Tensor, "act[T, N]"],
        live: Count,
        group: Annotated[int | None, "group > 0 and N % group == 0"] = None,
    ) -> None:
        """out = norm(x), over each `group` columns on their own or else over the row. `out` may be `x`."""

    @op
    def add(self, x: Rows, y: Rows, live: Count, scale: float = 1.0) -> None:
        """x = x * scale + y."""

    @op
    def multiply(
        self, x: Rows, y: Annotated[Tensor, "act[T, N] | f32[T, 1] strided"], live: Count, sigmoid: bool = False
    ) -> None:
        """x *= y, or x *= sigmoid(y)."""

    @op
    def rescale(
        self, x: Rows, scale: float, live: Count, cap: Annotated[float | None, "cap > 0"] = None, hard: bool = False
    ) -> None:
        """x *= scale. Then, with a cap, x = cap * tanh(x / cap), or x is clamped to it if it is `hard`."""

    @op
    def clamp(
        self,
        x: Annotated[Tensor, "act[T, N]"],
        bounds: Annotated[Tensor, "f32[2, N]"],
        out: Annotated[Tensor, "act[T, N]"],
        live: Count,
    ) -> None:
        """out = x, each column kept from bounds[0] to bounds[1]. A NaN stays one, and `out` may be `x`."""

    @op
    def activate(
        self,
        x: Annotated[Tensor, "act[T, N]"],
        activation: Annotated[Activation, "activation.gated == (up is not None)"],
        live: Count,
        up: Annotated[Tensor | None, "act[T, N]"] = None,
    ) -> None:
        """x = activation(x), for where something comes between it and the matmul. Beside `up`, x is the gate."""

    @op
    def normalize(self, x: Annotated[Tensor, "f32[T, N] strided"], live: Count) -> None:
        """Divide each row by its Euclidean length, or by LEAST_LENGTH if that is more."""

    @op
    def matmul(
        self,
        x: Annotated[Tensor, "act[T, weight.in_features]"],
        weight: Annotated[Weight, "weight.num_experts is None"],
        out: Annotated[
            Tensor,
            "act[T, weight.out_features] | f32[T, weight.out_features] strided",
            "not weight.activation or out.dtype == x.dtype",
        ],
        live: Count,
        bias: Annotated[Tensor | None, "f32[weight.rows]"] = None,
        addend: Annotated[Tensor | None, "act[T, weight.rows]"] = None,
    ) -> None:
        """out = x @ weight.T + bias + addend, and then the weight's activation."""

    @op
    def rope_and_store(
        self,
        qkv: Annotated[Tensor, "act[T, (heads.query + 2 * heads.kv * store) * heads.dim]"],
        rotary: Annotated[Tensor | None, "f32[_, R]", "R % 2 == 0 and 0 < R <= heads.dim"],
        heads: Heads,
        batch: Batch,
        cache: KvCache,
        qk_norm: Annotated[Tensor | None, "f32[2, heads.dim]"] = None,
        eps: float = 0.0,
        interleaved: bool = False,
        store: bool = True,
        axes: Annotated[Axes, "rotary is not None or axes.shifts is None"] = ONE_AXIS,
    ) -> None:
        """Rotate the queries in place, and write the rotated keys and the values to their slots.

        A row of `qkv` is the query heads and then, with `store`, the key heads and the value heads, which are not kept.
        A row of `rotary` is a position's cosines, then sines. They turn a head's first R dimensions, whose pairs are
        neighbours if `interleaved`, and else R / 2 apart. `qk_norm` holds the weights of an RMS norm that is applied
        first to each query head and each key head.

        Nothing saturates. If a head's key or value is not finite, or would not be when read back, the key is stored as
        NaN and the value as something finite. So exactly the rows that attend to that slot become NaN, however the
        tokens are cut into steps, and its block is as fit for the prefix cache as any other.
        """

    @op
    def attention(
        self,
        q: Annotated[Tensor, "act[T, heads.query * heads.dim]"],
        heads: Heads,
        batch: Batch,
        cache: KvCache,
        out: Annotated[Tensor, "act[T, heads.query * heads.dim]"],
        window: Annotated[int | None, "window > 0"] = None,
        scoring: Scoring = PLAIN_SCORING,
        ahead: Annotated[Tensor | None, "i32[T]", "scoring.slopes is None"] = None,
    ) -> None:
        """Causal attention through the cache, over at most the last `window` positions.

        Token t also sees the `ahead[t]` positions after its own, whatever the window. They lie in the batch, and no
        token of a sequence sees further than a later one. Zeros give the bits of causal attention.

        Slots that a row does not attend to may hold NaN.
        """

    @op
    def rope(
        self,
        x: Annotated[Tensor, "act[T, N]"],
        dim: Annotated[int, "0 < dim <= MAX_HEAD_DIM and N % dim == 0"],
        rotary: Annotated[Tensor, "f32[_, R]", "R % 2 == 0 and 0 < R <= dim"],
        positions: Annotated[Tensor | None, "i32[T]"],
        live: Count,
        interleaved: bool = False,
        axes: Axes = ONE_AXIS,
        parts: Annotated[int, "parts > 0 and R % (2 * parts) == 0"] = 1,
    ) -> None:
        """Rotate each head of x[t] in place by rotary[positions[t]], as `rope_and_store` does its queries.

        Absent positions are zeros, so that the shifts of `axes` are the positions. The R dimensions are `parts` equal
        stretches, each of which holds both halves of its share of the pairs.
        """

    @op
    def bidirectional_attention(
        self,
        qkv: Annotated[Tensor, "act[T, (heads.query + 2 * heads.kv) * heads.dim]"],
        heads: Heads,
        runs: Runs,
        out: Annotated[Tensor, "act[T, heads.query * heads.dim]"],
        scale: Annotated[float | None, "scale > 0"] = None,
        reach: Annotated[int | None, "reach >= 0"] = None,
        bias: Annotated[Tensor | None, "f32[heads.query, D]", "D % 2 == 1"] = None,
        integer: bool = False,
    ) -> None:
        """Each row attends to the rows of its run, or to those at most `reach` away. There is no cache.

        A row of `qkv` is the query heads, the key heads, then the value heads. The default scale is dim ** -0.5.
        A scaled score gains bias[head, D // 2 + key's row - query's row], with that index clamped to the table.

        `integer` lets the CPU multiply int16 codes, which is faster and about as exact as float16. It does so for
        heads of up to 128, without a reach or a bias.
        """

    @op
    def pool(
        self,
        x: Rows,
        runs: Runs,
        pooling: Pooling,
        out: Annotated[Tensor, "f32[len(runs.starts) - 1, N] strided"],
        skips: Annotated[Tensor | None, "i32[len(out)]"] = None,
    ) -> None:
        """out[i] pools the rows of run i but its first `skips[i]`, in order. It is zero if none is left."""

    @op
    def convolve(
        self,
        x: Annotated[Tensor, "act[T, N]"],
        weight: Annotated[Tensor, "f32[K, N]", "1 < K <= MAX_TAPS"],
        batch: Batch,
        slots: StateSlots,
        history: Annotated[Tensor, "f32[_, K - 1, N]"],
        out: Annotated[Tensor, "act[T, N]"],
        silu: bool = True,
    ) -> None:
        """out[t] = the sum of x[t - K + 1 + j] * weight[j], or its silu. A sequence's state is its last rows."""

    @op
    def delta_rule(
        self,
        qkv: Annotated[Tensor, "act[T, heads.channels]"],
        gates: Annotated[Tensor, "f32[T, 2 * heads.value] strided"],
        rates: Annotated[Tensor, "f32[2, heads.value]"],
        heads: DeltaHeads,
        batch: Batch,
        slots: StateSlots,
        states: Annotated[Tensor, "f32[_, heads.value, heads.key_dim * heads.value_dim]"],
        out: Annotated[Tensor, "act[T, heads.value * heads.value_dim]"],
    ) -> None:
        """The gated delta rule, a token at a time. The order within a head's state S is the backend's.

        A row of `gates` is b, then a. With q and k scaled to unit length:

            S *= exp(-exp(rates[0]) * softplus(a + rates[1]))
            S += outer(k, sigmoid(b) * (v - k @ S))
            out = q @ S / sqrt(key_dim)
        """

    @op
    def route(
        self,
        logits: Annotated[Tensor, "f32[T, E] strided"],
        normalize: bool,
        expert_ids: Annotated[Tensor, "i32[T, K]", "0 < K <= E"],
        shares: Annotated[Tensor, "f32[T, K]"],
        live: Count,
        bias: Annotated[Tensor | None, "f32[E]"] = None,
        scales: Annotated[Tensor | None, "f32[E]"] = None,
    ) -> None:
        """Softmax, then each token's K best experts, best first, ties to the lower index.

        With a `bias`, a sigmoid takes the softmax's place, and the bias is added to it only to rank the experts.
        With `normalize`, a token's routing weights are divided by their sum. Last, its expert's scale multiplies each.
        """

    @op
    def expert_matmul(
        self,
        x: Annotated[Tensor, "act[T, weight.in_features] | act[T, K, weight.in_features]"],
        weight: Annotated[Weight, "weight.num_experts is not None"],
        expert_ids: Annotated[Tensor, "i32[T, K]"],
        out: Annotated[Tensor, "act[T, K, weight.out_features]"],
        live: Count,
        bias: Annotated[Tensor | None, "f32[weight.num_experts, weight.rows]"] = None,
    ) -> None:
        """out[t, j] is `matmul` with expert_ids[t, j] of x[t], or of x[t, j] if `x` has three dimensions.

        In a [T, K, N] activation, stride(0) equals K * stride(1).
        """

    @op
    def combine_experts(
        self,
        x: Annotated[Tensor, "act[T, K, N]"],
        shares: Annotated[Tensor, "f32[T, K]"],
        out: Annotated[Tensor, "act[T, N]"],
        live: Count,
    ) -> None:
        """out[t] = the sum of x[t, j] * shares[t, j], in the order of j."""

    @op
    def take_rows(
        self,
        x: Annotated[Tensor, "act[_, N] | f32[_, N] strided"],
        rows: Annotated[Tensor, "i32[R]"],
        out: Annotated[Tensor, "act[R, N] | f32[R, N] strided", "out.dtype == x.dtype"],
        live: Count,
    ) -> None:
        """out[i] = x[rows[i]], for activations or residuals."""

    @op
    def put_rows(
        self,
        x: Annotated[Tensor, "act[R, N]"],
        rows: Annotated[Tensor, "i32[R]"],
        out: Annotated[Tensor, "act[_, N]"],
        live: Count,
    ) -> None:
        """out[rows[i]] = x[i]."""

    @op
    def place_rows(
        self,
        store: Annotated[Tensor, "act[_, N] | f32[_, N] strided"],
        rows: Annotated[Tensor, "i32[T]"],
        out: Rows,
        live: Count,
        add: bool = False,
    ) -> None:
        """out[t] becomes store[rows[t] - 1], or with `add` gains it. Where rows[t] is 0, out[t] keeps its bits."""

    @op
    def mix_rows(
        self,
        x: Annotated[Tensor, "act[_, N] | f32[_, N] strided"],
        rows: Annotated[Tensor, "i32[T, K]"],
        weights: Annotated[Tensor, "f32[T, K]"],
        out: Rows,
        live: Count,
        add: bool = False,
    ) -> None:
        """out[t] becomes the sum of x[rows[t, j]] * weights[t, j] in the order of j, or with `add` gains it."""

    @op
    def patchify(
        self,
        pixels: Annotated[Tensor, "u8[H, W, 3]"],
        size: Annotated[int, "0 < size <= min(H, W)"],
        levels: Annotated[Tensor, "f32[3, 256]"],
        patches: Annotated[Tensor, "i32[T]"],
        out: Annotated[Tensor, "act[T, 3 * frames * size * size]"],
        live: Count,
        frames: Annotated[int, "frames > 0"] = 1,
        channels_last: bool = False,
    ) -> None:
        """out[t] = square number patches[t] of the picture, with byte b of channel c turned into levels[c, b].

        Squares are numbered by rows, W // size to a row, and repeated for each of a video's `frames`. A row of `out` is
        [channel, frame, y, x], as a convolution's weight is, or [frame, y, x, channel] if `channels_last`.
        """

    @op
    def sample(
        self,
        logits: Annotated[Tensor, "f32[R, V] strided"],
        rows: LogitRows,
        batch: Batch,
        slot_tokens: SlotTokens,
        last_sampled: Annotated[Tensor, "i32[_]"],
        out: Choices,
    ) -> None:
        """Choose or score one token a row of `logits`, which it may overwrite. `kernels/sampling.py` has the rules.

        A sample at the last token of the batch's sequence i is also written to `last_sampled[i]`.
        """
