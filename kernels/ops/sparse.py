"""Declares sparse attention: an indexer scores groups of earlier tokens, and a query attends to the best of them."""

from typing import Annotated

from torch import Tensor

from lockstep.kernels.layouts import ONE_AXIS, Axes, Batch, Heads, Indexer, KvCache
from lockstep.kernels.ops.base import Backend, op

IndexQueries = Annotated[Tensor, "act[T, indexer.num_heads * indexer.dim]"]
IndexKeys = Annotated[Tensor, "act[B, BLOCK_TOKENS // indexer.ratio, indexer.dim]", "keys.is_contiguous()"]
Selection = Annotated[Tensor, "i32[T, indexer.top_k + 1]"]


class SparseOps(Backend):
    @op
    def rope_and_store_index(
        self,
        indexer: Indexer,
        q: IndexQueries,
        pooled: Annotated[Tensor, "act[T, indexer.dim]"],
        qk_norm: Annotated[Tensor, "f32[2, indexer.dim]"],
        eps: float,
        rotary: Annotated[Tensor, "f32[_, R]", "R % 2 == 0 and 0 < R <= indexer.dim"],
        batch: Batch,
        keys: IndexKeys,
        first_shifts: Annotated[Tensor, "i32[B, BLOCK_TOKENS // indexer.ratio, INDEX_AXES]"],
        axes: Annotated[Axes, "axes.shifts is None or A == INDEX_AXES"] = ONE_AXIS,
    ) -> None:
        """Norm and rotate the queries in place, as `rope_and_store` does, and store the key of each group that ends.

        That key is the `pooled` row of the group's last token, normed, and rotated as the group's first token is.
        Since that one may have been in an earlier step, `first_shifts` keeps its shifts.
        """

    @op
    def select_groups(
        self,
        indexer: Indexer,
        q: IndexQueries,
        batch: Batch,
        keys: IndexKeys,
        scores: Annotated[Tensor, "f32[_, _]"],
        out: Selection,
    ) -> None:
        """Choose each token's `top_k` best groups, of the complete ones up to itself. Ties go to the earlier group.

        A group's score is the sum over the heads of relu(q . key), in which a NaN counts as zero. A row of `out` has
        the chosen groups in order of position, and then the token's own. Each is given by the slot of its first token.
        Rows at the indexer's `dense_positions` have no choice to make, and are not written.

        `scores` is room to work in: any number of rows, with a column for each group of the longest sequence.
        """

    @op
    def sparse_attention(
        self,
        indexer: Indexer,
        q: Annotated[Tensor, "act[T, heads.query * heads.dim]"],
        heads: Heads,
        batch: Batch,
        cache: Annotated[KvCache, "cache.key_run == indexer.ratio"],
        selection: Selection,
        out: Annotated[Tensor, "act[T, heads.query * heads.dim]"],
    ) -> None:
        """Attend to the groups that `select_groups` chose, then to the token's own so far, unless that is complete.

        Sums run in that order. Rows at the indexer's `dense_positions` have the bits of `attention`.
        """
