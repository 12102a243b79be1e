"""Declares attention through the KV cache."""

from typing import Annotated

from torch import Tensor

from lockstep.kernels.layouts import ONE_AXIS, PLAIN_SCORING, Axes, Batch, Heads, KvCache, Scoring
from lockstep.kernels.ops.base import Backend, op


class AttentionOps(Backend):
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
        cache: Annotated[KvCache, "cache.key_run == BLOCK_TOKENS"],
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
