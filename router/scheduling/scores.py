"""Prompt logprobs, cached with their blocks, so that prompts which share a prefix score it once."""

import struct
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain

from lockstep.proto.sampling import BLOCK_TOKENS
from lockstep.router.scheduling.sequence import Row, Sequence

MAX_BYTES = 4 << 20
_ENTRY_BYTES = 256  # beside its packed rows


class Scores:
    """A block's rows score the token after each of its own, so their key is its prefix's name and the next token.

    No name is given out twice. So the rows of an evicted block are never found again, and age out.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._spare_bytes = max_bytes
        self._blocks: OrderedDict[bytes, tuple[int, bytes]] = OrderedDict()  # top_n and rows; least recently used first
        self._computed = defaultdict[Sequence, dict[int, Row]](dict)  # by position, until their block is complete
        self._recalled = defaultdict[Sequence, list[Iterable[Row]]](list)  # until the sequence's next chunk is back

    def covers(self, sequence: Sequence, index: int, name: bytes) -> bool:
        """Whether the sequence can skip that block, which ends the prefix of that name, and lose no logprob."""
        if not _is_owed(sequence, index):
            return True
        found = self._blocks.get(_key(sequence, index, name))
        return found is not None and found[0] >= sequence.sampling.top_n

    def recall(self, sequence: Sequence, index: int, name: bytes) -> None:
        """Gives the sequence the rows of a block that it skips."""
        if not _is_owed(sequence, index):
            return
        self._blocks.move_to_end(key := _key(sequence, index, name))
        first = index * BLOCK_TOKENS
        self._recalled[sequence].append(_unpack(sequence, sequence.unscored, first, *self._blocks[key]))
        sequence.unscored = range(first + BLOCK_TOKENS, sequence.unscored.stop)

    def take_recalled(self, sequence: Sequence) -> list[Iterable[Row]]:
        return self._recalled.pop(sequence, [])

    def note(self, sequence: Sequence, positions: range, rows: list[Row]) -> None:
        self._computed[sequence].update(zip(positions, rows, strict=True))

    def forget(self, sequence: Sequence) -> None:
        """It has lost its blocks. Unless it has ended, it is still owed what was recalled for it."""
        self._computed.pop(sequence, None)
        if sequence.released:
            self._recalled.pop(sequence, None)

    def keep(self, sequence: Sequence, index: int, name: bytes) -> None:
        """Takes the rows of a block that the sequence has completed, if it scored them all."""
        if not (computed := self._computed.get(sequence)):
            return
        positions = range(index * BLOCK_TOKENS, (index + 1) * BLOCK_TOKENS)
        rows = [computed.pop(position) for position in positions if position in computed]
        key, top_n = _key(sequence, index, name), sequence.sampling.top_n
        if len(rows) < BLOCK_TOKENS or self._blocks.get(key, (-1, b""))[0] >= top_n:
            return
        if key in self._blocks:
            self._drop(key)
        packed = b"".join(struct.pack(_layout(top_n), logprob, *chain(*top)) for _, logprob, top in rows)
        self._blocks[key] = top_n, packed
        self._spare_bytes -= len(packed) + _ENTRY_BYTES
        while self._spare_bytes < 0:
            self._drop(next(iter(self._blocks)))

    def _drop(self, key: bytes) -> None:
        self._spare_bytes += len(self._blocks.pop(key)[1]) + _ENTRY_BYTES


def _unpack(sequence: Sequence, owed: range, first: int, top_n: int, packed: bytes) -> Iterator[Row]:
    """Only as they are read, since unpacked rows take twenty times the memory."""
    wanted = 2 * sequence.sampling.top_n
    for position, (logprob, *top) in enumerate(struct.iter_unpack(_layout(top_n), packed), first):
        if position in owed:
            yield sequence.tokens[position + 1], logprob, list(zip(top[:wanted:2], top[1:wanted:2], strict=True)) or ()


def _is_owed(sequence: Sequence, index: int) -> bool:
    return bool(sequence.unscored) and sequence.unscored.start < (index + 1) * BLOCK_TOKENS


def _key(sequence: Sequence, index: int, name: bytes) -> bytes:
    end = (index + 1) * BLOCK_TOKENS
    return name + sequence.tokens[end : end + 1].tobytes()


def _layout(top_n: int) -> str:
    return "<f" + "if" * top_n
