"""Splits a reply, as it streams, into its text and its tool calls."""

import json
import re

from lockstep.router.chat.events import Arguments, CallStart, Event, Text
from lockstep.router.chat.tools import ToolUse

_CALL_HEAD = re.compile(r'\{"name": ("(?:[^"\\]|\\.)*"), "\w+": ')


def hold_back(text: str, marker: str) -> tuple[str, str]:
    """Splits off the end of a text that may begin the marker, with the blank space before it."""
    begun = next(size for size in reversed(range(len(marker))) if text.endswith(marker[:size]))
    certain = text[: len(text) - begun].rstrip()
    return certain, text[len(certain) :]


class ToolCallParser:
    """Reads what `tool_grammar` allows: free text, then only calls. How the text is cut up changes no result."""

    def __init__(self, use: ToolUse) -> None:
        self._new_id = use.format.new_call_id
        self._marker = use.format.marker
        # Until they are ruled out, the heads with which a reply may open without a marker.
        self._bare_heads = [use.format.call_head(tool.name) for tool in use.tools if use.format.marker_optional]
        self._unread = ""
        self._in_text = True
        self._arguments: _JsonObjectScanner | None = None
        self._whole_calls = 0

    @property
    def made_calls(self) -> bool:
        """Whether there are calls, and the last was not cut short."""
        return self._whole_calls > 0 and self._arguments is None

    def feed(self, text: str, last: bool = False) -> list[Event]:
        self._unread += text
        events: list[Event] = []
        if self._in_text and (content := self._read_text(last)):
            events.append(Text(content))
        while not self._in_text and (event := self._read_call()):
            events.append(event)
        return events

    def _read_text(self, last: bool) -> str:
        if any(map(self._unread.startswith, self._bare_heads)):
            self._in_text = False
            return ""
        self._bare_heads = [head for head in self._bare_heads if head.startswith(self._unread)]
        if self._bare_heads and not last:
            return ""
        text, marker, self._unread = self._unread.partition(self._marker)
        if marker:
            self._in_text = False
            return text.rstrip()
        if last:
            return text
        certain, self._unread = hold_back(text, self._marker)
        return certain

    def _read_call(self) -> Event | None:
        if self._arguments is None:
            head = _CALL_HEAD.search(self._unread)
            if head is None:
                return None
            self._unread, self._arguments = self._unread[head.end() :], _JsonObjectScanner()
            return CallStart(self._whole_calls, self._new_id(), json.loads(head[1]))
        end = self._arguments.find_end(self._unread)
        text = self._unread[:end]
        self._unread = self._unread[len(text) :]
        event = Arguments(self._whole_calls, text) if text else None
        if end is not None:
            self._arguments = None
            self._whole_calls += 1
        return event


class _JsonObjectScanner:
    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def find_end(self, text: str) -> int | None:
        """Takes the object's next characters; returns how many belong to it if it ends among them."""
        for count, char in enumerate(text, start=1):
            if self._escaped:
                self._escaped = False
            elif char == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = char == "\\"
            elif char == "{":
                self._depth += 1
            elif char == "}":
                self._depth -= 1
                if self._depth == 0:
                    return count
        return None
