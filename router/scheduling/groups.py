"""The layers that keep less than every token: windowed ones and recurrent ones. Each kind has a pool of its own.

In those pools an entry's key is the name, in the main pool, of the prefix that it ends. Most entries are of no use to
a later prompt, so those are evicted first, and those at a sequence's cache checkpoints and end stay longest.
"""

from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from lockstep.proto.sampling import BLOCK_TOKENS, blocks_for, window_blocks_for
from lockstep.proto.steps import Column
from lockstep.router.scheduling.pool import ROOT, BlockPool
from lockstep.router.scheduling.sequence import Chunk, Sequence

SNAPSHOT_TOKENS = 128  # so a sequence that ends anywhere leaves a snapshot no further back than this


class Group(ABC):
    """Owns what sequences hold of its pool. `names` are those of the prefixes after a sequence's own, a block apart."""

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
    def inputs(self, chunks: list[Chunk]) -> dict[str, Column]:
        """Its fields of the step that has those chunks."""

    def draft_inputs(self, chunks: list[Chunk]) -> dict[str, Column]:
        """Likewise of a draft pass, for a drafter that reads the model's own cache."""
        return {}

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


@dataclass(slots=True)
class _Window:
    blocks: "array[int]" = field(default_factory=lambda: array("i"))  # beside the sequence's own
    start: int = 0  # those before this one are 0


class WindowGroup(Group):
    """A sequence holds the blocks that its window touches, and those of its steps in flight."""

    def __init__(self, pool: BlockPool, window: int) -> None:
        self.pool, self._window = pool, window
        self.held = defaultdict[Sequence, _Window](_Window)

    def has_room(self, sequence: Sequence, prefilling: Collection[Sequence], running: int) -> bool:
        # What a prompt holds is not taken off: blocks that it shares are not freed as its window moves on.
        most, prompts = window_blocks_for(self._window), (sequence, *prefilling)
        promised = sum(min(blocks_for(len(each.tokens)), most) for each in prompts)
        # A picture that cannot be cut needs blocks beyond the window, but only for a step, so prompts can take turns.
        beyond = max(
            min(blocks_for(len(each.tokens)) - most, blocks_for(each.pictures.whole_tokens)) for each in prompts
        )
        return promised + max(beyond, 0) + running <= self.pool.available

    def can_resume(self, sequence: Sequence, names: list[bytes]) -> Iterator[bool]:
        missing = -1
        for index, name in enumerate(names, sequence.prefix_blocks):
            if not self.pool.block_of(name):
                missing = index
            yield missing < self._first_block((index + 1) * BLOCK_TOKENS)

    def resume(self, sequence: Sequence, names: list[bytes]) -> None:
        self._drop_until(sequence, self._first_block(sequence.planned + len(names) * BLOCK_TOKENS))
        held = self.held[sequence]
        for index, name in enumerate(names, sequence.prefix_blocks):
            held.blocks.append(self.pool.share(name) if index >= held.start else 0)

    def affordable_blocks(self, wanted: int) -> int:
        return min(wanted, self.pool.available)

    def grow(self, sequence: Sequence, stop: int, drafts: bool) -> None:
        blocks = self.held[sequence].blocks
        blocks.extend(self.pool.reserve(blocks_for(stop) - len(blocks)))

    def inputs(self, chunks: list[Chunk]) -> dict[str, Column]:
        return {"window_blocks": b"".join([self.held[chunk.sequence].blocks for chunk in chunks])}

    def draft_inputs(self, chunks: list[Chunk]) -> dict[str, Column]:
        tables = [self.held[chunk.sequence].blocks[: blocks_for(chunk.start + chunk.length)] for chunk in chunks]
        return {"window_blocks": b"".join(tables)}

    def truncate(self, sequence: Sequence) -> None:
        blocks, needed = self.held[sequence].blocks, blocks_for(sequence.planned)
        self.pool.release(blocks[needed:])
        del blocks[needed:]

    def publish(self, sequence: Sequence) -> None:
        self.pool.publish(sequence.prefix_name, self.held[sequence].blocks[sequence.prefix_blocks - 1])

    def drop_before(self, sequence: Sequence, position: int) -> None:
        # Wherever it ends, the next turn can go on from either of its last two block boundaries.
        first = self._first_block(position - position % BLOCK_TOKENS - BLOCK_TOKENS)
        if first > self.held[sequence].start:
            self._drop_until(sequence, first)

    def free(self, sequence: Sequence) -> None:
        if held := self.held.pop(sequence, None):
            self.pool.release(held.blocks[held.start :])

    def _drop_until(self, sequence: Sequence, first: int) -> None:
        held = self.held[sequence]
        for index in range(held.start, min(first, len(held.blocks))):
            block, held.blocks[index] = held.blocks[index], 0
            self.pool.release((block,))
            if not any(self._first_block(each) <= index < each // BLOCK_TOKENS for each in sequence.checkpoints):
                self.pool.demote(block)
        held.start = first

    def _first_block(self, position: int) -> int:
        """That the token at this position attends to."""
        return max(position - self._window + 1, 0) // BLOCK_TOKENS


@dataclass(slots=True)
class _States:
    slot: int = 0  # has the state after `planned` tokens, unless `saves` has that position
    saves: dict[int, int] = field(default_factory=dict)  # the slots of snapshots and drafts, by position
    passing: bytes = ROOT  # the key of its latest snapshot that is at no cache checkpoint


class StateGroup(Group):
    """A sequence has one slot that its steps update in place. A step may also write the state after any of its tokens
    to another slot: a snapshot for the prefix cache, or the state after a draft, which is dropped if the draft is.
    """

    def __init__(self, pool: BlockPool, snapshots: bool) -> None:
        self.pool, self._snapshots = pool, snapshots
        self.held = defaultdict[Sequence, _States](_States)

    def has_room(self, sequence: Sequence, prefilling: Collection[Sequence], running: int) -> bool:
        return self.pool.available >= 2  # its own, and a snapshot to start from

    def admit(self, sequence: Sequence) -> None:
        [self.held[sequence].slot] = self.pool.reserve(1)

    def can_resume(self, sequence: Sequence, names: list[bytes]) -> Iterator[bool]:
        return (self.pool.block_of(name) > 0 for name in names)

    def resume(self, sequence: Sequence, names: list[bytes]) -> None:
        position = sequence.planned + len(names) * BLOCK_TOKENS
        self.drop_before(sequence, position)
        self.held[sequence].saves[position] = self.pool.share(names[-1])

    def affordable_drafts(self, wanted: int) -> int:
        return min(wanted, self.pool.available)

    def grow(self, sequence: Sequence, stop: int, drafts: bool) -> None:
        start, saves = sequence.planned, self.held[sequence].saves
        if drafts:
            saves.update(zip(range(start + 2, stop + 1), self.pool.reserve(stop - start - 1), strict=True))
        elif self._snapshots and start // BLOCK_TOKENS < stop // BLOCK_TOKENS:
            for position in (*sequence.checkpoints, stop - stop % SNAPSHOT_TOKENS):
                if start < position <= stop and position not in saves and self.pool.available:
                    [saves[position]] = self.pool.reserve(1)

    def inputs(self, chunks: list[Chunk]) -> dict[str, Column]:
        sources, targets, row = [], [0] * sum([chunk.length for chunk in chunks]), 0
        for chunk in chunks:
            held, start = self.held[chunk.sequence], chunk.start
            sources.append(held.saves.get(start, held.slot) if start else 0)
            targets[row + chunk.length - (chunk.sampled or 1)] = held.slot  # after the last token that is no draft
            for position, slot in held.saves.items():
                if position > start:
                    targets[row + position - start - 1] = slot
            row += chunk.length
        return {"state_sources": sources, "state_targets": targets}

    def truncate(self, sequence: Sequence) -> None:
        saves = self.held[sequence].saves
        self.pool.release([saves.pop(each) for each in list(saves) if each > sequence.planned])

    def publish(self, sequence: Sequence) -> None:
        held, position = self.held[sequence], sequence.prefix_blocks * BLOCK_TOKENS
        if slot := held.saves.get(position):
            self.pool.publish(sequence.prefix_name, slot)
            if position not in sequence.checkpoints:
                self.pool.demote(self.pool.block_of(held.passing))
                held.passing = sequence.prefix_name

    def drop_before(self, sequence: Sequence, position: int) -> None:
        if saves := self.held[sequence].saves:
            self.pool.release([saves.pop(each) for each in list(saves) if each < position])

    def free(self, sequence: Sequence) -> None:
        if held := self.held.pop(sequence, None):
            self.pool.release([*held.saves.values(), *([held.slot] if held.slot else [])])
