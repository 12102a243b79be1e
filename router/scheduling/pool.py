"""Who holds each KV block, and which written blocks can be found again by their tokens."""

from collections import OrderedDict
from collections.abc import Reversible
from itertools import count

ROOT = bytes(8)  # the name of the empty prefix, for a sequence that is given no other


class BlockPool:
    """A block is free, held by sequences, or cached and evictable. Every operation takes constant time a block.

    A cached block's key is the name of the prefix before it, then its own tokens and the SHA-256 of any pictures among
    them. Names are serial numbers that are never given out twice, so equal keys mean equal tokens from position 0.
    """

    def __init__(self, num_blocks: int) -> None:
        """Block 0 takes the shards' padding rows and is never given out."""
        self.total = num_blocks - 1
        self._free = list(range(self.total, 0, -1))  # a stack, which keeps light traffic on few pages
        self._holders = [0] * num_blocks
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blocks: dict[bytes, int] = {}
        self._keys: list[bytes | None] = [None] * num_blocks
        self._names = [ROOT] * num_blocks
        self._serials = count(1)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def evictable(self) -> int:
        return len(self._evictable)

    def reserve(self, num_blocks: int) -> list[int]:
        """That many of the available blocks, to write to."""
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(num_blocks)]
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def share(self, key: bytes) -> int:
        """Takes hold of a cached block."""
        block = self._blocks[key]
        if not self._holders[block]:
            del self._evictable[block]
        self._holders[block] += 1
        return block

    def publish(self, key: bytes, block: int) -> bytes:
        """Offers a full, written block to the cache. Gives the name of the prefix that it ends."""
        twin = self._blocks.get(key)
        if twin is None:
            name = next(self._serials).to_bytes(len(ROOT))
        elif self._holders[twin]:
            return self._names[twin]
        else:
            # Take the idle twin's place: evicting it would cut off every block that this sequence adds after it.
            name = self._names[twin]
            del self._evictable[twin]
            self._keys[twin] = None
            self._free.append(twin)
        self._blocks[key] = block
        self._keys[block] = key
        self._names[block] = name
        return name

    def release(self, blocks: Reversible[int]) -> None:
        # Last block first, so that a prefix outlives what extends it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if self._keys[block] is None:
                self._free.append(block)
            else:
                self._evictable[block] = None

    def block_of(self, key: bytes) -> int:
        """0 if it is not cached."""
        return self._blocks.get(key, 0)

    def name_of(self, block: int) -> bytes | None:
        """Of the prefix that it ends, if it is cached."""
        return self._keys[block] and self._names[block]

    def demote(self, block: int) -> None:
        """Makes it the next to be evicted, if it is evictable."""
        if block in self._evictable:
            self._evictable.move_to_end(block, last=False)

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        key, self._keys[block] = self._keys[block], None
        assert key is not None
        del self._blocks[key]
        return block
