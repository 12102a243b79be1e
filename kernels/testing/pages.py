"""Batches over a fragmented pool of blocks, and caches whose unwritten slots hold NaN."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from lockstep.kernels.layouts import BLOCK_TOKENS, KV_CODES, Batch, Heads, KvCache
from lockstep.kernels.testing.rig import Rig


class Run(NamedTuple):
    """The positions of one sequence that a step computes."""

    sequence: int
    start: int
    stop: int


class Pages:
    def __init__(self, rig: Rig, lengths: Sequence[int]) -> None:
        self._rig = rig
        counts = [-(-length // BLOCK_TOKENS) for length in lengths]
        self.num_blocks = sum(counts) + 1
        blocks = rig.shuffled(self.num_blocks)
        self.spare = int(blocks[-1])  # owned by nobody; stale entries name it
        self.tables = torch.full((len(lengths), max(counts)), self.spare, dtype=torch.int32)
        for table, own in zip(self.tables, blocks[:-1].split(counts), strict=True):
            table[: len(own)] = own

    def batch(self, runs: Sequence[Run], padding: int = 0, spare_sequences: int = 1) -> Batch:
        rig = self._rig
        positions = [position for run in runs for position in range(run.start, run.stop)]
        sequences = [index for index, run in enumerate(runs) for _ in range(run.start, run.stop)]
        return Batch(
            num_tokens=rig.live(len(positions)),
            num_sequences=rig.live(len(runs)),
            token_ids=rig.indices([0] * len(positions), padding),
            positions=rig.indices(positions, padding),
            sequences=rig.indices(sequences, padding),
            query_starts=rig.indices([0, *accumulate(run.stop - run.start for run in runs)], spare_sequences),
            block_tables=rig.indices(self.tables.flatten()),
            table_starts=rig.indices([run.sequence * self.tables.shape[1] for run in runs], spare_sequences),
        )

    def cache(self, heads: Heads, dtype: torch.dtype) -> KvCache:
        slots = (self.num_blocks, heads.kv, 2, BLOCK_TOKENS)
        data = self._rig.ops.empty((*slots[:3], BLOCK_TOKENS * heads.dim), dtype)
        data.view(torch.uint8).fill_(0xFF)  # NaN in every float type
        scales = self._rig.ops.empty(slots, torch.float32).fill_(torch.nan) if dtype in KV_CODES else None
        return KvCache(data, scales)
