"""Declares what encoders need: attention without a cache, and pooling."""

from typing import Annotated

from torch import Tensor

from lockstep.kernels.layouts import ONE_AXIS, Axes, Count, Heads, Pooling, Runs
from lockstep.kernels.ops.base import Backend, Rows, op


class EncoderOps(Backend):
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
    def normalize(self, x: Annotated[Tensor, "f32[T, N] strided"], live: Count) -> None:
        """Divide each row by its Euclidean length, or by LEAST_LENGTH if that is more."""
