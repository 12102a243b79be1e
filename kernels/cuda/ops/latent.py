"""Launches latent attention. `matmul.py` has its products by heads."""

import math

from torch import Tensor

from lockstep.kernels.cuda import latent, sizes, tiles
from lockstep.kernels.cuda.ops.base import ROPE_VECTORS, Launcher
from lockstep.kernels.cuda.sizes import ceil_div, power_of_two
from lockstep.kernels.latent import LatentCache, LatentHeads
from lockstep.kernels.layouts import Batch

STORED_ROWS = 8  # by one program
MERGE_RESIDENT = 4  # programs on a multiprocessor
PREFETCH = True  # the tile after next, into L2


class LatentOps(Launcher):
    def store_latent(
        self,
        q: Tensor,
        kv: Tensor,
        gains: Tensor,
        eps: float,
        rotary: Tensor,
        heads: LatentHeads,
        batch: Batch,
        cache: LatentCache,
        interleaved: bool = False,
    ) -> None:
        pairs, row_programs, (data, storage) = heads.rope // 2, ceil_div(len(q), STORED_ROWS), self._writable(cache)
        self.launch(
            latent.store_latent, (row_programs + ceil_div(len(q) * heads.query, ROPE_VECTORS),),
            q, kv, gains, rotary, data, cache.scales,
            batch.positions, batch.sequences, batch.block_tables, batch.table_starts, batch.num_tokens,
            q.stride(0), kv.stride(0), heads.query, float(eps), row_programs, ROWS=STORED_ROWS, VECTORS=ROPE_VECTORS,
            LATENT=heads.latent, PLAIN=heads.plain, PAIRS=pairs,
            LATENT_BLOCK=power_of_two(heads.latent), PAIRS_BLOCK=power_of_two(pairs),
            INTERLEAVED=interleaved, **storage, num_warps=8,
        )  # fmt: skip

    def latent_attention(
        self,
        absorbed: Tensor,
        q: Tensor,
        heads: LatentHeads,
        batch: Batch,
        cache: LatentCache,
        out: Tensor,
        scale: float,
    ) -> None:
        tile, rows = tiles.latent_tile(self._capability, q.dtype, cache.data.dtype), len(q) * heads.query
        most_tiles = rows // tile.rows + len(batch.table_starts)
        most_turns = most_tiles * ceil_div(self._extent.positions, sizes.ATTENTION_SPLIT)
        sums, stats = self._scratch["attention_sums"], self._scratch["attention_stats"]
        # Each program takes a tile of the partial sums, and spread splits get the rest.
        room = min(sums.numel() // heads.latent, stats.numel() // 2)
        programs = min(most_turns, tile.resident * self._multiprocessors, max(room // (2 * tile.rows), 1))
        capacity = max(room - programs * tile.rows, 0) // heads.query
        shape = {
            "HEADS": heads.query,
            "LATENT": heads.latent,
            "LATENT_BLOCK": power_of_two(heads.latent),
            "OUT_GAP": _gap(out),
            "SEQUENCES": power_of_two(max(self._extent.sequences, 128)),
        }
        self.launch(
            latent.attend_latent, (programs,),
            absorbed, q, self._readable(cache), cache.scales, out, sums, stats,
            batch.positions, batch.query_starts, batch.block_tables, batch.table_starts, batch.num_sequences,
            scale * math.log2(math.e), capacity, **shape, ABSORBED_GAP=_gap(absorbed), Q_GAP=_gap(q),
            PLAIN=heads.plain, ROPE=heads.rope, ROPE_BLOCK=max(16, power_of_two(heads.rope)),
            TILE_ROWS=tile.rows, TILE_KEYS=tile.keys, TRANSPOSED=tile.transposed, PREFETCH=PREFETCH,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        self.launch(
            latent.merge_latent, (min(rows, MERGE_RESIDENT * self._multiprocessors),),
            sums, stats, out, batch.positions, batch.query_starts, batch.num_sequences, capacity, **shape,
            num_warps=4, num_stages=1,
        )  # fmt: skip


def _gap(x: Tensor) -> int:
    return x.stride(0) - x.shape[1]
