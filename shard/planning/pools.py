"""How a rank's cache memory is divided between its pools."""

import math
from collections.abc import Sequence

from lockstep.proto.sampling import blocks_for, window_blocks_for
from lockstep.proto.settings import BatchLimits
from lockstep.proto.shard_pb2 import Capacity
from lockstep.shard.execution.kv_pool import CacheShape

KV_ROW, WINDOW_ROW, STATE_ROW = "KV cache", "windowed KV", "recurrent state"
MAX_DERIVED_BLOCKS = 1 << 17  # the router keeps a record of each, and a tiny model's pool would have millions
TYPICAL_TOKENS = 2048
SHORT_SEQUENCES = 8  # that a typical one's tokens may be spread over


class Pools:
    """One number sizes them all. The scale is the blocks of the main pool, and the others get what sequences of a
    typical length need to fill those. Past the main pool's cap they grow alone, for more and shorter sequences.
    """

    def __init__(self, ranks: Sequence[CacheShape], limits: BatchLimits, step_tokens: int, sequences: int) -> None:
        self._block_bytes = max(rank.block_bytes for rank in ranks)
        self._window_bytes = max(rank.window_block_bytes for rank in ranks)
        self._slot_bytes = max(rank.slot_bytes for rank in ranks)
        self._window = ranks[0].window
        self._cap = blocks_for(limits.max_batch_total_tokens or 0) or MAX_DERIVED_BLOCKS
        self._step_blocks, self._sequences, self._drafts = blocks_for(step_tokens), sequences, limits.speculate

    def sizes(self, length: int, scale: int) -> Capacity:
        """Never less than one sequence of that length needs."""
        blocks = max(min(scale, self._cap), blocks_for(length))
        sequences = max(scale / self._typical_blocks(length), 1)
        sizes = Capacity(num_blocks=blocks + 1, window=self._window)
        if self._window:
            wanted = math.ceil(sequences * window_blocks_for(self._window)) + self._step_blocks
            sizes.window_blocks = min(wanted, blocks) + 1
        if self._slot_bytes:
            # Each has its own and a snapshot. Even a lone one leaves snapshots of its prompt and its answer.
            sizes.state_slots = math.ceil(2 * sequences) + 2 + self._drafts + 1
        return sizes

    def useful_scale(self, length: int) -> int:
        return max(self._cap, min(self._sequences * self._typical_blocks(length), SHORT_SEQUENCES * self._cap))

    def rows(self, sizes: Capacity) -> dict[str, int]:
        return {
            KV_ROW: sizes.num_blocks * self._block_bytes,
            WINDOW_ROW: sizes.window_blocks * self._window_bytes,
            STATE_ROW: max(sizes.state_slots - 1, 0) * self._slot_bytes,
        }

    def sequence_bytes(self, length: int, windows: bool = True) -> int:
        """What one holds between steps."""
        blocks = blocks_for(length)
        window_blocks = min(blocks, window_blocks_for(self._window)) if windows else blocks
        return blocks * self._block_bytes + window_blocks * self._window_bytes + self._slot_bytes

    def _typical_blocks(self, length: int) -> int:
        return blocks_for(min(length, max(TYPICAL_TOKENS, 2 * self._window)))


class NoPools:
    """An encoder's: it keeps nothing between steps."""

    def sizes(self, length: int, scale: int) -> Capacity:
        return Capacity()

    def useful_scale(self, length: int) -> int:
        return 0

    def rows(self, sizes: Capacity) -> dict[str, int]:
        return {}

    def sequence_bytes(self, length: int, windows: bool = True) -> int:
        return 0
