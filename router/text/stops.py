"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence
from typing import Protocol


class Stops(Protocol):
    """Cuts a text at a stop string. Each method gives what is now known to come before one."""

    @property
    def match(self) -> str | None: ...

    def push(self, piece: str, hidden: bool = False) -> str: ...

    def let_through(self, piece: str) -> str:
        """A piece in which no stop counts. These come before any that is pushed."""

    def flush(self) -> str: ...


class StopMatcher:
    """A stop may span pieces or end inside one. Hidden pieces, the special tokens, can match but are never released."""

    __slots__ = ("_held", "_hidden", "_initials", "_stops", "match")

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._initials = frozenset(stop[0] for stop in stops)
        self._held = ""  # the longest end of the text that may still become a stop
        self._hidden: list[tuple[int, int]] = []  # the spans of it that are hidden
        self.match: str | None = None  # the stop that was found

    @property
    def matched(self) -> bool:
        return self.match is not None

    def push(self, piece: str, hidden: bool = False) -> str:
        """The text that is now known to come before any stop."""
        if not self._held and self._initials.isdisjoint(piece):
            return "" if hidden else piece
        if hidden:
            self._hidden.append((len(self._held), len(self._held) + len(piece)))
        text = self._held = self._held + piece
        if matches := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, self.match = min(matches)
            return self._release(start)
        return self._release(min(partial_match(text, stop) for stop in self._stops))

    def let_through(self, piece: str) -> str:
        return piece

    def flush(self) -> str:
        """What was held back, once the text has ended."""
        return "" if self.matched else self._release(len(self._held))

    def _release(self, count: int) -> str:
        released, self._held = self._held[:count], self._held[count:]
        if self._hidden:
            for start, stop in reversed(self._hidden):
                released = released[:start] + released[stop:]
            self._hidden = [(max(start - count, 0), stop - count) for start, stop in self._hidden if stop > count]
        return released


def partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
