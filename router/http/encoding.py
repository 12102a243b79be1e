"""JSON that is made as it is sent, so that a large answer is never whole in memory and never holds up the loop."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import orjson

PIECE_BYTES = 64 << 10

_GROUP_BYTES = 8 << 10
_GAP = b"\0"  # JSON has no bare NUL


def json_parts(payload: Any) -> Iterator[bytes]:
    """Any iterable that is not plain data becomes an array, read as it is needed. NaN and infinities become null.

    No part ends inside a string. A NumPy float32 is written with the fewest digits that give its bits back.
    """
    return _parts(payload, slice(None))


def _parts(payload: Any, kept: slice) -> Iterator[bytes]:
    arrays: list[Iterable[Any]] = []

    def defer(items: Iterable[Any]) -> orjson.Fragment:
        arrays.append(items)
        return orjson.Fragment(b"[%b]" % _GAP)

    head, *tails = orjson.dumps(payload, default=defer, option=orjson.OPT_SERIALIZE_NUMPY)[kept].split(_GAP)
    yield head
    for items, tail in zip(arrays, tails, strict=True):
        yield from _item_parts(iter(items))
        yield tail


def _item_parts(items: Iterator[Any]) -> Iterator[bytes]:
    """Small items are encoded in groups, which grow for as long as they stay small."""
    count, separator = 1, b""
    while group := list(islice(items, count)):
        yield separator
        size, separator = 0, b","
        for part in _parts(group, slice(1, -1)):
            size += len(part)
            yield part
        count = 2 * count if size < _GROUP_BYTES else (count + 1) // 2


def pieces(parts: Iterable[bytes]) -> Iterator[bytes]:
    """The parts, joined into writes. All but the last have PIECE_BYTES or more."""
    waiting, size = [], 0
    for part in parts:
        waiting.append(part)
        if (size := size + len(part)) >= PIECE_BYTES:
            yield b"".join(waiting)
            waiting, size = [], 0
    if size:
        yield b"".join(waiting)
