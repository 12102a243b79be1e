"""Who holds each of the shards' stored rows, and which units' rows can be found again."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from lockstep.router.scheduling.sequence import Sequence

# The cache root, the adapter's slot and the unit's digest. With the slot, it cannot be rewritten under a held entry.
_Key = tuple[bytes, int, bytes]


@dataclass(eq=False, slots=True)
class Entry:
    """The rows of one unit. It keeps no pixels, which go with the requests that are charged for them."""

    key: _Key
    rows: "array[int]"
    holders: list[Sequence] = field(default_factory=list)  # the earliest first
    complete: bool = False  # the step that writes its rows has been planned


class RowStore:
    """An entry is held by sequences, or cached and evictable.

    Steps run in the order in which they were planned. So rows may be read as soon as the step that writes them is
    planned, and given out again as soon as the last step that reads them is: nothing here waits for a commit.
    """

    def __init__(self, num_rows: int, caching: bool = True) -> None:
        """Row 0 stands for none, and is never given out."""
        self.total = self.available = max(num_rows - 1, 0)
        self._caching = caching
        self._free = array("i", range(self.total, 0, -1))  # a stack, which keeps light traffic on few pages
        self._entries: dict[_Key, Entry] = {}
        self._evictable: OrderedDict[Entry, None] = OrderedDict()  # least recently used first

    @property
    def evictable(self) -> int:
        return self.available - len(self._free)

    def find(self, sequence: Sequence, digest: bytes) -> Entry | None:
        return self._entries.get((sequence.root, sequence.adapter, digest))

    def hold(self, sequence: Sequence, digest: bytes, num_rows: int) -> Entry | None:
        """The unit's entry, which is new if it has none. None if too many rows are held."""
        if entry := self.find(sequence, digest):
            if not entry.holders:
                del self._evictable[entry]
                self.available -= num_rows
        elif num_rows <= self.available:
            while len(self._free) < num_rows:
                self._drop(self._evictable.popitem(last=False)[0])
            key = sequence.root, sequence.adapter, digest
            entry = self._entries[key] = Entry(key, self._free[: -num_rows - 1 : -1])
            del self._free[-num_rows:]
            self.available -= num_rows
        else:
            return None
        entry.holders.append(sequence)
        return entry

    def release(self, sequence: Sequence, entry: Entry) -> None:
        entry.holders.remove(sequence)
        if entry.holders:
            return
        self.available += len(entry.rows)
        if entry.complete and self._caching:
            self._evictable[entry] = None
        else:
            self._drop(entry)

    def _drop(self, entry: Entry) -> None:
        del self._entries[entry.key]
        self._free += entry.rows[::-1]
