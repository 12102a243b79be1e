"""The layers that keep less than every token: windowed ones and recurrent ones. Each kind has a pool of its own.

In those pools an entry's key is the name, in the main pool, of the prefix that it ends. Most entries are of no use to
a later prompt, so those are evicted first, and the ones at a sequence's marks and at its end stay longest.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Iterator

from lockstep.proto.sampling import BLOCK_TOKENS, blocks_for, window_blocks_for
from lockstep.router.scheduling.pool import BlockPool
from lockstep.router.scheduling.sequence import Sequence

SNAPSHOT_TOKENS = 128  # so a sequence that ends anywhere leaves a snapshot no further back than this


class Group(ABC):
    """`Cache` calls these. `names` are those of the prefixes after the sequence's own, a block apart."""

    @abstractmethod
    def has_room(self, sequence: Sequence, prefilling: Collection[Sequence], running: int) -> bool:
        """Whether it can be admitted beside those."""

    def admit(self, sequence: Sequence) -> None:  # noqa: B027
        """Takes what it needs however short it is."""

    @abstractmethod
    def can_resume(self, sequence: Sequence, names: list[bytes]) -> Iterator[bool]:
        """For each of the prefixes, whether the group has all that the token after it reads."""

    @abstractmethod
    def resume(self, sequence: Sequence, names: list[bytes]) -> None:
        """Moves it to the end of the last one."""

    def affordable_blocks(self, wanted: int) -> int:
        return wanted

    def affordable_drafts(self, wanted: int) -> int:
        return wanted

    @abstractmethod
    def grow(self, sequence: Sequence, stop: int, drafts: bool) -> None:
        """From `planned` to that length. With `drafts`, it has grown by the one token before them already."""

    @abstractmethod
    def truncate(self, sequence: Sequence) -> None:
        """To `planned`."""

    @abstractmethod
    def publish(self, sequence: Sequence) -> None:
        """Its cached prefix has grown by a block."""

    @abstractmethod
    def drop_before(self, sequence: Sequence, position: int) -> None:
        """Lets go of what only earlier tokens read."""

    @abstractmethod
    def free(self, sequence: Sequence) -> None: ...


class WindowGroup(Group):
    """A sequence holds the blocks that its window touches, and those of its steps in flight."""

    def __init__(self, pool: BlockPool, window: int) -> None:
        self.pool, self._window = pool, window

    def has_room(self, sequence: Sequence, prefilling: Collection[Sequence], running: int) -> bool:
        # What a prompt holds is not taken off: blocks that it shares are not freed as its window moves on.
        most = window_blocks_for(self._window)
        promised = sum(min(blocks_for(len(each.tokens)), most) for each in (sequence, *prefilling))
        return promised + running <= self.pool.available

    def can_resume(self, sequence: Sequence, names: list[bytes]) -> Iterator[bool]:
        missing = -1
        for index, name in enumerate(names, sequence.prefix_blocks):
            if not self.pool.block_of(name):
                missing = index
            yield missing < self._first_block((index + 1) * BLOCK_TOKENS)

    def resume(self, sequence: Sequence, names: list[bytes]) -> None:
        self._drop_until(sequence, self._first_block(sequence.planned + len(names) * BLOCK_TOKENS))
        for index, name in enumerate(names, sequence.prefix_blocks):
            sequence.window_blocks.append(self.pool.share(name) if index >= sequence.window_start else 0)

    def affordable_blocks(self, wanted: int) -> int:
        return min(wanted, self.pool.available)

    def grow(self, sequence: Sequence, stop: int, drafts: bool) -> None:
        sequence.window_blocks.extend(self.pool.reserve(blocks_for(stop) - len(sequence.window_blocks)))

    def truncate(self, sequence: Sequence) -> None:
        needed = blocks_for(sequence.planned)
        self.pool.release(sequence.window_blocks[needed:])
        del sequence.window_blocks[needed:]

    def publish(self, sequence: Sequence) -> None:
        self.pool.publish(sequence.prefix_name, sequence.window_blocks[sequence.prefix_blocks - 1])

    def drop_before(self, sequence: Sequence, position: int) -> None:
        # Wherever it ends, the next turn can go on from either of its last two block boundaries.
        first = self._first_block(position - position % BLOCK_TOKENS - BLOCK_TOKENS)
        if first > sequence.window_start:
            self._drop_until(sequence, first)

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.window_blocks[sequence.window_start :])
        sequence.window_blocks, sequence.window_start = array("i"), 0

    def _drop_until(self, sequence: Sequence, first: int) -> None:
        blocks = sequence.window_blocks
        for index in range(sequence.window_start, min(first, len(blocks))):
            block, blocks[index] = blocks[index], 0
            self.pool.release((block,))
            if not any(self._first_block(mark) <= index < mark // BLOCK_TOKENS for mark in sequence.marks):
                self.pool.demote(block)
        sequence.window_start = first

    def _first_block(self, position: int) -> int:
        """That the token at this position attends to."""
        return max(position - self._window + 1, 0) // BLOCK_TOKENS


class StateGroup(Group):
    """A sequence has one slot that its steps update in place. A step may also write the state after any of its tokens
    to another slot: a snapshot for the prefix cache, or the state after a draft, which is dropped if the draft is.
    """

    def __init__(self, pool: BlockPool, snapshots: bool) -> None:
        self.pool, self._snapshots = pool, snapshots

    def has_room(self, sequence: Sequence, prefilling: Collection[Sequence], running: int) -> bool:
        return self.pool.available >= 2  # its own, and a snapshot to start from

    def admit(self, sequence: Sequence) -> None:
        [sequence.slot] = self.pool.reserve(1)

    def can_resume(self, sequence: Sequence, names: list[bytes]) -> Iterator[bool]:
        return (self.pool.block_of(name) > 0 for name in names)

    def resume(self, sequence: Sequence, names: list[bytes]) -> None:
        position = sequence.planned + len(names) * BLOCK_TOKENS
        self.drop_before(sequence, position)
        sequence.saves[position] = self.pool.share(names[-1])

    def affordable_drafts(self, wanted: int) -> int:
        return min(wanted, self.pool.available)

    def grow(self, sequence: Sequence, stop: int, drafts: bool) -> None:
        start = sequence.planned
        if drafts:
            sequence.saves.update(zip(range(start + 2, stop + 1), self.pool.reserve(stop - start - 1), strict=True))
        elif self._snapshots and start // BLOCK_TOKENS < stop // BLOCK_TOKENS:
            for position in (*sequence.marks, stop - stop % SNAPSHOT_TOKENS):
                if start < position <= stop and position not in sequence.saves and self.pool.available:
                    [sequence.saves[position]] = self.pool.reserve(1)

    def truncate(self, sequence: Sequence) -> None:
        self.pool.release([sequence.saves.pop(each) for each in list(sequence.saves) if each > sequence.planned])

    def publish(self, sequence: Sequence) -> None:
        position = sequence.prefix_blocks * BLOCK_TOKENS
        if slot := sequence.saves.get(position):
            self.pool.publish(sequence.prefix_name, slot)
            if position not in sequence.marks:
                self.pool.demote(self.pool.block_of(sequence.passing))
                sequence.passing = sequence.prefix_name

    def drop_before(self, sequence: Sequence, position: int) -> None:
        if saves := sequence.saves:
            self.pool.release([saves.pop(each) for each in list(saves) if each < position])

    def free(self, sequence: Sequence) -> None:
        self.pool.release([*sequence.saves.values(), *([sequence.slot] if sequence.slot else [])])
        sequence.slot, sequence.saves = 0, {}
