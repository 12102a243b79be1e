"""Finds stop strings in a reply's answer, and not in its thought, its calls or the blank space around those."""

from collections.abc import Sequence
from dataclasses import replace

from lockstep.router.chat.reply_parser import ReplyParser
from lockstep.router.chat.shape import ReplyShape
from lockstep.router.text.stops import StopMatcher


class AnswerStops:
    """It has a parser of its own, since a generation must end at once, however late its reply is read."""

    def __init__(self, shape: ReplyShape, stops: Sequence[str]) -> None:
        self._parser = ReplyParser(replace(shape, raw=False))
        self._reading = self._parser.read()
        self._matcher = StopMatcher(stops)
        self._waiting = ""  # for the parser to tell what it is
        self._position = 0  # of that, in the reply
        self._exempt_chars = 0

    @property
    def match(self) -> str | None:
        return self._matcher.match

    def push(self, piece: str, hidden: bool = False) -> str:
        if not hidden:
            return self._read(piece, last=False)
        if self._parser.thinking:
            return ""
        released = self._matcher.push(piece, hidden)
        return released + self._waiting if self.match and self.match in piece else released

    def let_through(self, piece: str) -> str:
        self._exempt_chars += len(piece)
        return self._read(piece, last=False)

    def flush(self) -> str:
        if self.match:
            return ""
        released = self._read("", last=True)
        return released if self.match else released + self._matcher.flush() + self._waiting

    def _read(self, piece: str, last: bool) -> str:
        parser, released = self._parser, ""
        self._waiting += piece
        parser.feed(piece, last)
        next(self._reading, None)
        for span in parser.said:
            released += self._pass_over(min(max(span.start, self._exempt_chars), span.stop))
            released += self._matcher.push(self._take(span.stop))
            if self.match:
                return released
        parser.said.clear()
        parser.events.clear()
        return released + self._pass_over(parser.position)

    def _pass_over(self, position: int) -> str:
        """No stop reaches across what is not the answer."""
        return self._matcher.flush() + self._take(position) if position > self._position else ""

    def _take(self, position: int) -> str:
        count, self._position = position - self._position, position
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        return taken
