"""Declares ops that embed the n-grams which end at each token."""

from dataclasses import dataclass
from typing import Annotated

from torch import Tensor

from lockstep.kernels.layouts import Batch, Count
from lockstep.kernels.ops.base import Backend, op


@dataclass(frozen=True, eq=False)
class NgramTable:
    """Hashed embeddings, in host memory on every backend. Their rows lie in `data` in parts, with gaps between.

    An n-gram's hash is the exclusive or of its tokens, each times the multiplier of how far back it lies, in int64.
    The heads are dealt evenly to the lengths from 2 up. A head's row is the hash modulo its size, plus its first row.
    """

    data: Tensor  # floats or e4m3, in one dimension
    scale: Tensor  # float32 [1]: multiplies every value
    parts: Tensor  # int64 [parts, 2]: the first row, which starts at 0 and rises, and its place in `data` in bytes
    multipliers: Tensor  # int64 [longest n-gram]
    heads: Tensor  # int64 [heads, 2]: the size, and the first row


class NgramOps(Backend):
    @op
    def recent_tokens(
        self,
        batch: Batch,
        cache: Annotated[Tensor, "i32[_, BLOCK_TOKENS]"],
        boundary: int,
        out: Annotated[Tensor, "i32[T, G]"],
    ) -> None:
        """Store each token in its slot of `cache`. out[t, j] is the token j positions before t.

        That is `boundary` where it would lie before the sequence's start, or before an earlier `boundary` token.
        """

    @op
    def embed_ngrams(
        self,
        tokens: Annotated[Tensor, "i32[T, G]"],
        table: Annotated[NgramTable, "len(table.multipliers) == G > 1 and len(table.heads) % (G - 1) == 0"],
        out: Annotated[Tensor, "act[T, N]", "N % len(table.heads) == 0"],
        live: Count,
    ) -> None:
        """out[t] = each head's row, end to end, for tokens[t] as `recent_tokens` gives them."""
