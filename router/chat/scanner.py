"""Text that arrives in pieces, for parsers that are written as if it were all there.

Each reading is a generator that yields when it needs more text, so how the text is cut up changes no result.
"""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TypeVar

from lockstep.router.text.stops import partial_match

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Give = Callable[[str], object]
Followers = Mapping[str, Sequence[str]]

_NONE: Followers = {}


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
            self.take(len(self.unread) - len(self.unread.lstrip(chars)))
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

    def until(
        self, markers: Sequence[str], give: Give, trim: bool = False, only_before: Followers = _NONE
    ) -> Reading[str]:
        """As `up_to`, and takes the marker."""
        if marker := (yield from self.up_to(markers, give, trim, only_before)):
            self.take(self.unread.index(marker) + len(marker))
        return marker

    def up_to(
        self, markers: Sequence[str], give: Give, trim: bool = False, only_before: Followers = _NONE
    ) -> Reading[str]:
        """Gives out all before the first marker, and returns the marker. Empty if the text ends without one.

        `trim` leaves the whitespace before a marker unread too. A marker in `only_before` counts only where one of its
        texts comes next.
        """
        while True:
            text = self.unread
            places = (self._find(marker, only_before.get(marker, ("",))) for marker in markers)
            start, marker = min(places, default=(len(text), ""))
            certain = text[:start].rstrip() if trim and (marker or not self.ended) else text[:start]
            if certain:
                give(certain)
                self.take(len(certain))
            if marker or self.ended:
                return marker
            yield

    def _find(self, marker: str, followers: Sequence[str]) -> tuple[int, str]:
        """Where it is. Or else the first place where it may yet turn out to be, with an empty text."""
        text, start = self.unread, -1
        while (start := text.find(marker, start + 1)) >= 0:
            end = start + len(marker)
            if text.startswith(tuple(followers), end):
                return start, marker
            if not self.ended and any(
                len(each) > len(text) - end and each.startswith(text[end:]) for each in followers
            ):
                return start, ""
        return len(text) if self.ended else partial_match(text, marker), ""
