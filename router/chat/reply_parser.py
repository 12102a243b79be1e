"""Splits a reply, as it streams, into its thought, its text and its calls."""

import re
import secrets
import string
from functools import cached_property

from lockstep.router.chat.argument_parser import pattern, read_arguments, read_json
from lockstep.router.chat.conversation import OfferedTool
from lockstep.router.chat.encoded_arguments import read_encoded
from lockstep.router.chat.events import Arguments, CallStart, Event, Reasoning, Text
from lockstep.router.chat.formats import NAME, Spellings, ThoughtTags
from lockstep.router.chat.python_arguments import read_python
from lockstep.router.chat.scanner import Give, Reading, Scanner
from lockstep.router.chat.shape import ReplyShape


class ReplyParser(Scanner):
    """Reads all that `reply_grammar` allows. Tags are dropped, with the blank space around them."""

    def __init__(self, shape: ReplyShape) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.made_calls = False  # there are calls, and the last was not cut short
        self.thinking = False
        self.thought_end = 0  # in characters, once it has closed
        self.said: list[range] = []  # the characters that were given out as text
        self._shape = shape
        self._calls = 0
        self._held_from = 0
        self._held: list[str] | None = None  # what was taken since the thought's latest calls began

    @property
    def settled(self) -> int:
        """Up to here, it is known which characters are text."""
        return self.position if self._held is None else self._held_from

    def take(self, count: int) -> str:
        taken = super().take(count)
        if self._held is not None:
            self._held.append(taken)
        return taken

    def read(self) -> Reading[None]:
        shape = self._shape
        if shape.stage == "thought" and shape.thought:
            yield from self._read_thought(shape.thought)
        elif shape.may_think:
            yield from self._read_any_thought()
        if (yield from self.peek(shape.bare_heads)):
            yield from self._read_calls("")
        elif marker := (yield from self._read_text()):
            yield from self._read_calls(self._lead(marker))
        while self.unread or not self.ended:  # with no grammar, a model that writes messages may write any number
            yield from self._read_any_thought()
            yield from self._read_text()

    def _read_any_thought(self) -> Reading[None]:
        tags = self._shape.thought
        if tags and (opening := (yield from self.peek([tags.opening], after="\n"))):
            self._drop(self.take(len(opening)))
            yield from self._read_thought(tags)

    def _read_thought(self, tags: ThoughtTags) -> Reading[None]:
        shape, marker = self._shape, self._shape.format.marker
        self.thinking, raw = True, shape.raw
        if not raw:
            yield from self.skip()
        markers = [tags.closing, marker] if shape.may_call_in_thought else [tags.closing]
        only_before = {marker: shape.call_starts[marker]} if shape.may_call_in_thought else {}
        while found := (yield from self.up_to(markers, self._say if raw else self._think, not raw, only_before)):
            if found == tags.closing:
                self._close_thought(tags)
                yield from self._read_header((tags.then,))
                return
            if (yield from self._read_calls_in_thought(tags)):
                return

    def _close_thought(self, tags: ThoughtTags) -> None:
        self._drop(self.take(self.unread.index(tags.closing) + len(tags.closing)))
        self.thinking, self.thought_end = False, self.position

    def _read_calls_in_thought(self, tags: ThoughtTags) -> Reading[bool]:
        """Whether the reply ends with them. If anything else follows, they were only a part of the thought."""
        held: list[str] = []
        calls: list[Event] = []
        self._held, self._held_from = held, self.position
        reading, whole = self._read_tagged_calls(calls), True
        for _ in reading:
            if self.ended:
                whole = False
                self.take(len(self.unread))
                break
            yield
        self._held = [] if whole else None
        while not self.ended and tags.closing.startswith(self.unread.strip()):
            yield
        self._held = None
        if not (whole and self.unread.strip() in ("", tags.closing)):
            self.made_calls, self._calls = False, 0
            if self._shape.raw:
                self._say("".join(held), self._held_from)
            else:
                self._think("".join(held))
            return False
        if self.unread.strip():
            self._close_thought(tags)
        else:
            self.thinking, self.thought_end = False, self._held_from
        self.take(len(self.unread))
        self.events += calls
        return True

    def _read_tagged_calls(self, events: list[Event]) -> Reading[None]:
        """From a marker to its end tag, as often as only whitespace comes before the next marker."""
        form = self._shape.format
        starts = [form.marker + start for start in self._shape.call_starts[form.marker]]
        before = self._lead(form.marker)
        while True:
            yield from self._read_call(before, events if self._shape.parallel_calls or not events else [])
            yield from self.match(re.compile(pattern(form.tail)))
            if form.shares_marker and not (yield from self.peek(form.tagged_ends)):
                before = pattern(form.between)
                continue
            yield from self.match(re.compile(pattern(form.tagged_ends)))
            before = self._lead(form.marker)
            if not (yield from self.peek(starts, after=string.whitespace)):
                return

    def _read_header(self, spellings: Spellings) -> Reading[None]:
        """Drops one of them. If the reply ends inside a header, it drops that too."""
        found, shape = (yield from self.peek(spellings)), self._shape
        if not found and self.ended and any(spellings):
            headers = (*spellings, *shape.bare_heads, *shape.syntax)
            found = self.unread if any(header.startswith(self.unread) for header in headers) else ""
        self._drop(self.take(len(found)))

    def _read_text(self) -> Reading[str]:
        """The marker of the calls that follow, which is left unread. Empty if none do."""
        shape = self._shape
        markers = [shape.format.marker, *shape.loose_markers]
        if shape.tools and shape.text_grammar and (found := (yield from self.peek(markers, after="\n"))):
            return found.lstrip("\n")
        if shape.before_text:
            yield from self._read_header(shape.before_text)
        elif not shape.raw and self.thought_end:
            yield from self.skip("\n" if shape.text_grammar else None)
        elif not shape.raw and shape.stage == "answer" and not shape.text_grammar:
            yield from self.skip()
        ends = not shape.text_grammar and bool(shape.tools or shape.format.before_text)
        only_before = {marker: shape.call_starts[marker] for marker in shape.loose_markers}
        found = yield from self.up_to(markers if ends else [], self._say, ends and bool(shape.tools), only_before)
        if shape.tools:
            return found
        self._drop(self.take(len(found)))
        return ""

    def _lead(self, marker: str) -> str:
        """A pattern for all from the end of the text to the first head."""
        form = self._shape.format
        return r"\s*" + ("" if form.head[0].startswith(marker) else re.escape(marker) + pattern(form.before))

    def _read_calls(self, before: str) -> Reading[None]:
        form = self._shape.format
        while True:
            yield from self._read_call(before, None)
            before = pattern(form.tail) + pattern(form.between)

    def _read_call(self, before: str, kept: list[Event] | None) -> Reading[None]:
        """Up to its tail. Its events go out, or else into `kept`."""
        form = self._shape.format

        def add(event: CallStart | Arguments) -> None:
            _append(self.events if kept is None else kept, event)

        head = yield from self.match(re.compile(f"{before}(?:{self._named(form.head + form.unnamed_head)})"))
        self.made_calls, index = False, self._calls
        early: list[str] = []
        if not head.lastindex:
            yield from self._read_arguments(None, early.append)
            head = yield from self.match(re.compile(self._named(form.late_name)))
        tool = self._tools[head[head.lastindex or 0]]
        add(
            CallStart(index, secrets.token_hex(5)[:9] if form.short_ids else f"call_{secrets.token_hex(12)}", tool.name)
        )
        if early:
            add(Arguments(index, "".join(early)))
        else:
            yield from self._read_arguments(tool, lambda text: add(Arguments(index, text)))
        self.made_calls, self._calls = True, index + 1

    def _read_arguments(self, tool: OfferedTool | None, give: Give) -> Reading[None]:
        """Only JSON can be read before the tool is known."""
        form = self._shape.format
        if form.encoded_arguments and (yield from self.peek(['"'])):
            yield from read_encoded(self, give)
        elif form.arguments.python:
            yield from read_python(self, give)
        else:
            yield from read_arguments(self, form.arguments, tool, give) if tool else read_json(self, give)

    @cached_property
    def _tools(self) -> dict[str, OfferedTool]:
        return {self._shape.format.spell_name(tool.name): tool for tool in self._shape.tools}

    def _named(self, spellings: Spellings) -> str:
        """A pattern for any of them, in which the last group that matches is a tool's name."""
        names = "|".join(map(re.escape, sorted(self._tools, key=len, reverse=True)))
        # A name that ends its head may be the start of a longer one, until the arguments begin.
        arguments = self._shape.format.arguments
        following = (*filter(None, arguments.opening), *filter(None, arguments.before_key), *arguments.closing)
        return "|".join(
            pattern((each,)).replace(re.escape(NAME), f"({names})") + f"(?={pattern(following)})" * each.endswith(NAME)
            for each in sorted(spellings, key=len, reverse=True)
        )

    def _say(self, text: str, start: int | None = None) -> None:
        """`text` begins what is unread, unless it has a `start`."""
        start = self.position if start is None else start
        first = self.said.pop().start if self.said and self.said[-1].stop == start else start
        self.said.append(range(first, start + len(text)))
        _append(self.events, Text(text))

    def _think(self, text: str) -> None:
        _append(self.events, Reasoning(text))

    def _drop(self, tags: str) -> None:
        """They have just been taken."""
        if tags and self._shape.raw:
            self._say(tags, self.position - len(tags))


def _append(events: list[Event], event: CallStart | Text | Reasoning | Arguments) -> None:
    if events and not isinstance(event, CallStart) and isinstance(last := events[-1], type(event)):
        last.text += event.text
    else:
        events.append(event)
