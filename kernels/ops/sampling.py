"""Declares ops on token ids: those that a step takes, and those that it chooses."""

from typing import Annotated

from torch import Tensor

from lockstep.kernels.layouts import Batch, Choices, LogitRows
from lockstep.kernels.ops.base import Backend, op

SlotTokens = Annotated[Tensor, "i32[_, BLOCK_TOKENS]"]


class SamplingOps(Backend):
    @op
    def load_tokens(self, batch: Batch, last_sampled: Annotated[Tensor, "i32[_]"], slot_tokens: SlotTokens) -> None:
        """Replace each id `-1 - i` in the batch with `last_sampled[i]`, then store every id in `slot_tokens`.

        Penalties read a sequence's history from `slot_tokens`, through the block table.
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
