"""What a block is told of the step that it runs in."""

from dataclasses import dataclass, replace

from torch import Tensor

from lockstep.kernels.layouts import Batch, Runs, StateSlots
from lockstep.kernels.ops import Ops
from lockstep.shard.model.lora import Lora
from lockstep.shard.model.partition import Gather


@dataclass(frozen=True)
class Extras:
    """What some models need of a step beyond its batch."""

    window_tables: Tensor | None = None
    state_slots: StateSlots | None = None
    adapters: Tensor | None = None  # [tokens, 1]: slots of the `Lora`
    slots: tuple[Tensor, Tensor] | None = None  # of each token in the main pool, and of the token before it
    token_types: Tensor | None = None
    skipped_rows: Tensor | None = None  # of each input, that its pooling leaves out
    # Of a model that reads images.
    store: Tensor | None = None  # [rows, 1 + taps, hidden]: what the tower gave
    stored_rows: Tensor | None = None  # the one that each token takes, counting from 1; or 0
    lookaheads: Tensor | None = None  # how many of the tokens after it each one also sees
    shifts: Tensor | None = None  # [tokens, 3]: its rope's position in time, height and width, less its own


@dataclass(frozen=True)
class Step:
    """A pass over all of a batch's tokens, or over some that are picked from them."""

    ops: Ops
    gather: Gather | None
    lora: Lora | None
    batch: Batch
    extras: Extras
    live: Tensor  # how many of the rows are not padding
    picked: Tensor | None = None  # the token of each row

    @property
    def rows(self) -> int:
        return len(self.batch.token_ids if self.picked is None else self.picked)

    @property
    def runs(self) -> Runs:
        return Runs(self.batch.query_starts, self.batch.num_sequences)

    def place_stored(self, x: Tensor, tap: int = 0) -> Tensor:
        """Puts the images' rows in `x`, which has one for each token. Those of a tap, from 1 on, are added instead."""
        if (store := self.extras.store) is not None and (rows := self.extras.stored_rows) is not None:
            self.ops.place_rows(store[:, tap], rows, x, self.live, add=tap > 0)
        return x

    def pick(self, token_rows: Tensor, count: Tensor) -> "Step":
        extras = self.extras
        if self.lora and extras.adapters is not None:
            extras = replace(extras, adapters=self.lora.pick(extras.adapters, token_rows, count))
        return replace(self, extras=extras, live=count, picked=token_rows)
