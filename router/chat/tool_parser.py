"""Splits a reply, as it streams, into its text and its tool calls."""

import json
import re
from dataclasses import dataclass

from lockstep.router.chat.tools import ToolUse

_CALL_HEAD = re.compile(r'\{"name": ("(?:[^"\\]|\\.)*"), "\w+": ')


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the JSON arguments of the call that started last."""

    text: str


Piece = Content | CallStart | Arguments


class ToolCallParser:
    """Reads what `tool_grammar` allows: free text, then only calls. How the text is cut up changes no result."""

    def __init__(self, use: ToolUse) -> None:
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

    def feed(self, text: str, last: bool = False) -> list[Piece]:
        self._unread += text
        pieces: list[Piece] = []
        if self._in_text and (content := self._read_text(last)):
            pieces.append(Content(content))
        while not self._in_text and (piece := self._read_call()):
            pieces.append(piece)
        return pieces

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
        # Hold back what may begin a marker, and the blank space before it, which belongs to the call.
        begun = next(size for size in reversed(range(len(self._marker))) if text.endswith(self._marker[:size]))
        certain = text[: len(text) - begun].rstrip()
        self._unread = text[len(certain) :]
        return certain

    def _read_call(self) -> Piece | None:
        if self._arguments is None:
            head = _CALL_HEAD.search(self._unread)
            if head is None:
                return None
            self._unread, self._arguments = self._unread[head.end() :], _JsonObjectScanner()
            return CallStart(json.loads(head[1]))
        end = self._arguments.find_end(self._unread)
        text = self._unread[:end]
        self._unread = self._unread[len(text) :]
        if end is not None:
            self._arguments = None
            self._whole_calls += 1
        return Arguments(text) if text else None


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
