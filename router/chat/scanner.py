"""Text that arrives in pieces, for parsers that are written as if it were all there.

Each reading is a generator that yields when it needs more text, so how the text is cut up changes no result.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from lockstep.router.text.stops import partial_match

Result = TypeVar("Result")
Reading = Generator[None, None, Result]


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self._fed_chars = 0

    @property
    def position(self) -> int:
        return self._fed_chars - len(self.unread)

    def feed(self, text: str, last: bool) -> None:
        self.unread += text
        self._fed_chars += len(text)
        self.ended = last

    def take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken

    def some(self) -> Reading[None]:
        """Waits for a character, for ever if need be."""
        while not self.unread:
            yield

    def skip(self, chars: str | None = None) -> Reading[None]:
        """Drops these characters, or any whitespace."""
        while True:
            self.unread = self.unread.lstrip(chars)
            if self.unread or self.ended:
                return
            yield

    def peek(self, options: Sequence[str], after: str = "") -> Reading[str]:
        """The option that comes next, with any characters of `after` before it. Empty if none does."""
        while options:
            text = self.unread.lstrip(after)
            for option in options:
                if text.startswith(option):
                    return self.unread[: len(self.unread) - len(text)] + option
            options = [option for option in options if option.startswith(text) and not self.ended]
            if options:
                yield
        return ""

    def match(self, pattern: re.Pattern[str]) -> Reading[re.Match[str]]:
        """Takes what a grammar has promised. It waits for ever if the text is cut short."""
        while not (found := pattern.match(self.unread)):
            yield
        self.take(found.end())
        return found

    def until(self, markers: Sequence[str], give: Callable[[str], object], trim: bool = False) -> Reading[str]:
        """Gives out all before the first marker, and takes and returns the marker. Empty if the text ends without one.

        `trim` drops the whitespace before a marker.
        """
        while True:
            text = self.unread
            found = [(start, marker) for marker in markers if (start := text.find(marker)) >= 0]
            start, marker = min(found) if found else (len(text), "")
            if not (marker or self.ended):
                start = min((partial_match(text, each) for each in markers), default=start)
            certain = text[:start].rstrip() if trim and (marker or not self.ended) else text[:start]
            if certain:
                give(certain)
            self.take(start + len(marker) if marker else len(certain))
            if marker or self.ended:
                return marker
            yield
