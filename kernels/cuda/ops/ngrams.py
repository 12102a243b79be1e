"""Launches ops that embed n-grams. The table stays on the host, whose CPU looks the rows up in the middle of a step."""

from functools import cached_property

import torch
from torch import Tensor

from lockstep.kernels.cuda import ngrams
from lockstep.kernels.cuda.host import HostCall, host_buffer
from lockstep.kernels.cuda.ops.base import Launcher
from lockstep.kernels.cuda.sizes import ceil_div
from lockstep.kernels.layouts import Batch, Norm
from lockstep.kernels.ops.ngrams import NgramTable

TOKEN_BLOCK = 128


class _Lookup:
    def __init__(self, table: NgramTable, most_tokens: int, width: int, device: torch.device) -> None:
        self.tokens = host_buffer((most_tokens, len(table.multipliers)), torch.int32, device)
        self.live = host_buffer((1,), torch.int32, device)
        self.rows = host_buffer((most_tokens, width), torch.float32, device)
        addresses = 8 * most_tokens * len(table.heads) + 64
        self.call = HostCall("embed_ngrams", addresses, self.tokens, table, self.rows, self.live)


class NgramOps(Launcher):
    def recent_tokens(self, batch: Batch, cache: Tensor, boundary: int, out: Tensor) -> None:
        self.launch(
            ngrams.recent_tokens, (ceil_div(len(out), TOKEN_BLOCK),),
            batch.token_ids, batch.positions, batch.sequences, batch.block_tables, batch.table_starts,
            batch.query_starts, batch.num_tokens, cache, out, boundary, LONGEST=out.shape[1], BLOCK=TOKEN_BLOCK,
        )  # fmt: skip

    def embed_ngrams(self, tokens: Tensor, table: NgramTable, out: Tensor, live: Tensor) -> None:
        if table not in self._lookups:
            self._lookups[table] = _Lookup(table, self._extent.tokens, out.shape[1], self.device)
        lookup = self._lookups[table]
        if self.device.type != "meta":
            lookup.tokens[: len(tokens)].copy_(tokens, non_blocking=True)
            lookup.live.copy_(live, non_blocking=True)
        lookup.call.launch(self.device)
        self.norm(lookup.rows[: len(out)], Norm(), out, live)  # a copy of the live rows alone

    @cached_property
    def _lookups(self) -> dict[NgramTable, _Lookup]:
        return {}
