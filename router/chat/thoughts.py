"""Splits a reply, as it streams, into the thought that it opens with and the answer."""

from lockstep.router.chat.events import Event, Reasoning, Text
from lockstep.router.chat.tool_parser import hold_back

_OPEN, _CLOSE = "<think>", "</think>"


class ThoughtParser:
    """The tags and the blank space around them are dropped. How the text is cut up changes no result."""

    def __init__(self, prompt: str) -> None:
        # Some templates open the thought themselves.
        self._state = "thinking" if prompt[-100:].rstrip().endswith(_OPEN) else "undecided"
        self._after_tag = self._state == "thinking"
        self._unread = ""

    def feed(self, text: str, last: bool) -> list[Event]:
        self._unread += text
        events: list[Event] = []
        if self._state == "undecided":
            start = self._unread.lstrip()
            if start.startswith(_OPEN):
                self._state, self._unread, self._after_tag = "thinking", start.removeprefix(_OPEN), True
            elif last or not _OPEN.startswith(start):
                self._state = "answering"
        if self._state == "thinking":
            thought, closed, self._unread = self._take().partition(_CLOSE)
            if closed:
                self._state, self._after_tag = "answering", True
            elif not last:
                thought, self._unread = hold_back(thought, _CLOSE)
            events += [Reasoning(thought)] if (thought := thought.rstrip()) else []
        if self._state == "answering" and (answer := self._take()):
            events.append(Text(answer))
        return events

    def _take(self) -> str:
        text, self._unread = self._unread.lstrip() if self._after_tag else self._unread, ""
        self._after_tag &= not text
        return text
