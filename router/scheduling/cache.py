"""Gives sequences their blocks in every pool, from the prefix cache where it can."""

from collections.abc import Collection, Container

from lockstep.proto.sampling import BLOCK_TOKENS, blocks_for
from lockstep.router.scheduling.groups import Group
from lockstep.router.scheduling.pool import BlockPool
from lockstep.router.scheduling.scores import Scores
from lockstep.router.scheduling.sequence import Sequence

# A chat's next turn may lack this many of a prompt's last tokens, such as a template's opening of a thought.
_TEMPLATE_TAIL = 8


class Cache:
    """`pool` has a block for every token of a sequence, and names its prefixes. The `groups` hold less.

    A cached prefix is usable where every group can serve it.
    """

    def __init__(self, pool: BlockPool, groups: Collection[Group] = (), caching: bool = True) -> None:
        self.pool, self.groups, self.caching = pool, groups, caching
        self.scores = Scores()

    def admit(self, sequence: Sequence, prefilling: Collection[Sequence], promised: int, running: int) -> bool:
        """Whether its tokens fit beside the blocks promised to other prompts, and one more for each sequence."""
        if not all(group.has_room(sequence, prefilling, running) for group in self.groups):
            return False
        self.reuse(sequence)
        if sequence.missing_blocks() + promised + running > self.pool.available:
            self.free(sequence)
            return False
        for group in self.groups:
            # Another question about the same pictures parts from this one just after them.
            ends = len(sequence.tokens) - _TEMPLATE_TAIL, *(each.stop for each in sequence.pictures.placements[-1:])
            sequence.checkpoints.update(end - end % BLOCK_TOKENS for end in ends)
            group.admit(sequence)
        return True

    def reuse(self, sequence: Sequence) -> None:
        """Skips as much of its prompt as is cached."""
        names = self._cached_names(sequence)
        if names and self.groups:
            # Prompts part here, so the next one should not have to compute again what the groups have lost.
            sequence.checkpoints = {each for each in sequence.checkpoints if each >= sequence.planned}
            sequence.checkpoints.add(sequence.planned + len(names) * BLOCK_TOKENS)
            served = zip(*(group.can_resume(sequence, names) for group in self.groups), strict=True)
            del names[max((count for count, each in enumerate(served, 1) if all(each)), default=0) :]
            sequence.checkpoints.add(sequence.planned + len(names) * BLOCK_TOKENS)
        if not names:
            return
        for group in self.groups:
            group.resume(sequence, names)
        for name in names:
            sequence.blocks.append(self.pool.share(sequence.next_key()))
            self.scores.recall(sequence, sequence.prefix_blocks, name)
            sequence.prefix_name = name
            sequence.prefix_blocks += 1
        sequence.planned = sequence.prefix_blocks * BLOCK_TOKENS

    def awaits(self, sequence: Sequence, underway: Container[bytes]) -> bool:
        """Whether another sequence is computing its next block, or the first one that the cache lacks."""
        if not self.caching or not (blocks := sequence.reusable_blocks()):
            return False
        if sequence.next_key() in underway:
            return True
        names = self._cached_names(sequence)
        return 0 < len(names) < len(blocks) and sequence.key(blocks[len(names)], names[-1]) in underway

    def reach(self, sequence: Sequence) -> int:
        """The length that it could grow to now."""
        spare = self.pool.available
        for group in self.groups:
            spare = group.affordable_blocks(spare)
        return (len(sequence.blocks) + spare) * BLOCK_TOKENS

    def grow(self, sequence: Sequence, stop: int, drafts: bool = False) -> None:
        """From `planned` to a length within its reach."""
        sequence.blocks.extend(self.pool.reserve(blocks_for(stop) - len(sequence.blocks)))
        for group in self.groups:
            group.grow(sequence, stop, drafts)

    def grow_for_drafts(self, sequence: Sequence, count: int, running: int) -> int:
        """Makes room for up to `count` drafts after its next token, and gives their number."""
        start = sequence.planned + 1
        # A guess is never worth a block that another sequence needs.
        if self.reach(sequence) < (len(sequence.blocks) + running + blocks_for(count)) * BLOCK_TOKENS:
            count = min(count, len(sequence.blocks) * BLOCK_TOKENS - start)
        for group in self.groups:
            count = group.affordable_drafts(count)
        if count <= 0:
            return 0
        self.grow(sequence, start + count, drafts=True)
        return count

    def truncate(self, sequence: Sequence) -> None:
        """Drops what rejected drafts left past `planned`."""
        needed = blocks_for(sequence.planned)
        self.pool.release(sequence.blocks[needed:])
        del sequence.blocks[needed:]
        for group in self.groups:
            group.truncate(sequence)

    def commit(self, sequence: Sequence, written: int) -> None:
        """That many tokens are final: offers their full blocks to the cache, and drops what no later token reads."""
        for index in range(sequence.prefix_blocks, written // BLOCK_TOKENS if self.caching else 0):
            sequence.prefix_name = self.pool.publish(sequence.next_key(), sequence.blocks[index])
            self.scores.keep(sequence, index, sequence.prefix_name)
            sequence.prefix_blocks += 1
            for group in self.groups:
                group.publish(sequence)
        for group in self.groups:
            group.drop_before(sequence, written)

    def free(self, sequence: Sequence) -> None:
        for group in self.groups:
            group.free(sequence)
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]
        sequence.checkpoints.clear()
        self.scores.forget(sequence)
        sequence.planned = sequence.prefix_blocks = 0
        sequence.prefix_name = sequence.root

    def _cached_names(self, sequence: Sequence) -> list[bytes]:
        """Of its longer and longer prefixes that `pool` has, with any logprobs that it wants, a block apart."""
        names, name = [], sequence.prefix_name
        for index in sequence.reusable_blocks():
            found = self.pool.name_of(self.pool.block_of(sequence.key(index, name)))
            if not found or not self.scores.covers(sequence, index, found):
                break
            names.append(name := found)
        return names
