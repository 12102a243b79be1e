"""Cases for the indexer and sparse attention.

Rounding can change a selection, so the reference is given only choices whose arithmetic is exact.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from lockstep.kernels.layouts import BLOCK_TOKENS, INDEX_AXES, Indexer
from lockstep.kernels.testing.attention import AttentionShape, Scene
from lockstep.kernels.testing.pages import Run
from lockstep.kernels.testing.rig import Mismatch, Results, Rig, require_same_bits

SCORE_ROWS = 19  # so few that a step takes several passes


class SparseScene(Scene):
    """With `exact`, the indexer's queries and keys are small whole numbers, so that many scores tie."""

    def __init__(
        self, rig: Rig, layer: AttentionShape, indexer: Indexer, lengths: Sequence[int], exact: bool = False
    ) -> None:
        self.indexer, self.exact = indexer, exact
        super().__init__(rig, layer, lengths)
        shapes = [(length, (indexer.num_heads + 1) * indexer.dim) for length in lengths]
        self.index = [rig.integers(3, *shape) - 1.0 if exact else rig.normal(*shape) for shape in shapes]
        self.gains = rig.put(1 + rig.normal(2, indexer.dim) / 4)

    def reset(self) -> None:
        super().reset()
        ops, groups = self.rig.ops, (self.pages.num_blocks, BLOCK_TOKENS // self.indexer.ratio)
        self.cache = replace(self.cache, key_run=self.indexer.ratio)
        self.keys = ops.empty((*groups, self.indexer.dim), ops.activation_dtype).fill_(torch.nan)
        self.first_shifts = ops.empty((*groups, INDEX_AXES), torch.int32).fill_(2**30)

    def store_index(self, runs: Sequence[Run], padding: int = 0) -> Tensor:
        """Returns the indexer's queries."""
        rig, indexer, batch = self.rig, self.indexer, self.pages.batch(runs, padding)
        rows = rig.matrix(torch.cat([self.index[run.sequence][run.start : run.stop] for run in runs]), padding)
        q, pooled = rows.tensor_split([indexer.num_heads * indexer.dim], dim=1)
        if self.exact:
            for sequence, _, stop in runs:
                ends = torch.arange(stop)[indexer.ratio - 1 :: indexer.ratio]
                places = self.pages.tables[sequence, ends // BLOCK_TOKENS], ends % BLOCK_TOKENS // indexer.ratio
                self.keys[places] = self.index[sequence][ends, -indexer.dim :].to(self.keys)
        else:
            assert self.rotary is not None
            caches, axes = (self.keys, self.first_shifts), self.axes(runs, padding)
            rig.ops.rope_and_store_index(indexer, q, pooled, self.gains, 1e-6, self.rotary, batch, *caches, axes)
        return q

    def select(self, runs: Sequence[Run], padding: int = 0) -> Tensor:
        rig, indexer, q = self.rig, self.indexer, self.store_index(runs, padding)
        scores = rig.put(torch.full((SCORE_ROWS, max(self.lengths) // indexer.ratio), torch.nan))
        selection = rig.put(torch.full((len(q), indexer.top_k + 1), 2**30, dtype=torch.int32))
        rig.ops.select_groups(indexer, q, self.pages.batch(runs, padding), self.keys, scores, selection)
        return selection

    def fill(self, runs: Sequence[Run]) -> None:
        """Stores what comes before these runs."""
        earlier = [Run(run.sequence, 0, run.start) for run in runs if run.start]
        self.store(earlier)
        self.store_index(earlier)

    def step(self, runs: Sequence[Run], padding: int = 0) -> Tensor:
        q, selection = self.store(runs, padding), self.select(runs, padding)
        out, batch = self.rig.blank(*q.shape), self.pages.batch(runs, padding)
        self.rig.ops.sparse_attention(self.indexer, q, self.layer.heads, batch, self.cache, selection, out)
        return out[: len(out) - padding]


def _mixed_runs(indexer: Indexer, context: int) -> list[Run]:
    """A decode and drafts past the budget, a first token, and a chunk that reaches the budget."""
    edge = indexer.dense_positions
    return [Run(0, context - 1, context), Run(1, 0, 1), Run(2, edge - 3, edge + 6), Run(3, edge + 14, edge + 17)]


def index_keys(rig: Rig, layer: AttentionShape, indexer: Indexer) -> Results:
    """Steps end inside groups, and a rejected draft's group is stored again."""
    scene = SparseScene(rig, layer, indexer, [21, 9])
    scene.store_index([Run(0, 0, 1), Run(1, 0, 8)])
    scene.index[1].neg_()
    queries = scene.store_index([Run(1, 7, 9), Run(0, 1, 21)], padding=2)
    return {"queries": queries[:-2], "stored": scene.keys.isfinite().int(), "keys": scene.keys.nan_to_num(0)}


def selected(rig: Rig, layer: AttentionShape, indexer: Indexer, context: int) -> Results:
    """One token's scores all tie, one's are NaN, and one's are infinite."""
    runs = [*_mixed_runs(indexer, context), Run(4, context - 25, context)]
    scene = SparseScene(rig, layer, indexer, [run.stop for run in runs], exact=True)
    scene.index[4][-3:, : -indexer.dim] = 0
    scene.index[4][-2, 0], scene.index[4][-1, 0] = torch.nan, torch.inf
    return {"selection": scene.select(runs, padding=2)}


def selected_from_many(rig: Rig, layer: AttentionShape, indexer: Indexer, context: int) -> Results:
    """A decode, with more groups than a backend takes at once. The last one is the best."""
    scene = SparseScene(rig, layer, indexer, [context], exact=True)
    scene.index[0][-1] = 2
    return {"selection": scene.select([Run(0, context - 1, context)])}


def sparse_step(rig: Rig, layer: AttentionShape, indexer: Indexer, context: int) -> Results:
    runs = _mixed_runs(indexer, context)
    scene = SparseScene(rig, layer, indexer, [run.stop for run in runs], exact=True)
    scene.fill(runs)
    return {"attended": scene.step(runs, padding=3)}


def sparse_by_chunks(rig: Rig, layer: AttentionShape, indexer: Indexer) -> Results:
    """Chunks, decodes and a neighbour change no bit, and within the budget the bits are dense attention's."""
    edge = indexer.dense_positions
    first, context = edge - 2, edge + 3 * indexer.ratio + 2
    whole_run, neighbour = Run(0, first, context), Run(1, edge + 20, edge + 23)
    scene = SparseScene(rig, layer, indexer, [context, neighbour.stop])
    scene.fill([whole_run])
    whole = scene.step([whole_run])
    scene.reset()
    scene.fill([whole_run, neighbour])
    cuts = pairwise((first, first + 1, edge + 2, context - 2, context - 1, context))
    require_same_bits("chunking", torch.cat([scene.step([Run(0, *cut)]) for cut in cuts]), whole)
    require_same_bits("a neighbour", scene.step([neighbour, whole_run], padding=1)[3:], whole)
    scene.cache = replace(scene.cache, key_run=BLOCK_TOKENS)
    scene.store([Run(0, 0, first)])
    require_same_bits("having an indexer", whole[:2], Scene.step(scene, [Run(0, first, edge)]))
    return {"attended": whole}


def sparse_overflow(rig: Rig, layer: AttentionShape, indexer: Indexer) -> Results:
    """A value that is not finite makes NaN of exactly the rows that attend to it."""
    at = indexer.dense_positions + 1 + 2 * indexer.ratio
    run, heads = Run(0, at - 2, at + 3 * indexer.ratio), layer.heads
    scene = SparseScene(rig, layer, indexer, [run.stop], exact=True)
    scene.qkv[0][at, heads.query + heads.kv :] = torch.inf
    scene.fill([run])
    attended, selection = scene.step([run]).cpu(), scene.select([run]).cpu()
    slot = scene.pages.tables[0, at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS
    spoiled = (selection[:, :-1] == slot).any(1)
    spoiled[2 : 1 + indexer.ratio] = True  # while its group is open
    if not torch.equal(attended.isnan(), spoiled[:, None].expand_as(attended)):
        raise Mismatch("an overflow did not make NaN of exactly the rows that attend to it")
    return {"attended": attended[~spoiled]}


def sparse_by_heads(rig: Rig, layer: AttentionShape, indexer: Indexer, start: int, stop: int) -> Results:
    """A rank that holds query heads `start` to `stop` gives the bits of one that holds them all."""
    runs = [Run(0, indexer.dense_positions + 9, indexer.dense_positions + 12)]
    scene = SparseScene(rig, layer, indexer, [runs[0].stop])
    scene.fill(runs)
    whole = scene.step(runs)
    scene.keep_heads(start, stop)
    scene.fill(runs)
    require_same_bits(
        "splitting the heads", scene.step(runs), whole[:, start * layer.heads.dim : stop * layer.heads.dim]
    )
    return {"attended": whole}
