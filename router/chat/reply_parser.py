"""Splits a reply, as it streams, into its thought, its text and its calls."""

import re
import secrets
from functools import partial

from lockstep.router.chat.argument_parser import pattern, read_arguments
from lockstep.router.chat.events import Arguments, CallStart, Event, Reasoning, Text
from lockstep.router.chat.formats import NAME, Spellings, ThoughtTags
from lockstep.router.chat.scanner import Reading, Scanner
from lockstep.router.chat.shape import ReplyShape


class ReplyParser(Scanner):
    """Reads all that `reply_grammar` allows. Tags are dropped, with the blank space around them."""

    def __init__(self, shape: ReplyShape) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.made_calls = False  # there are calls, and the last was not cut short
        self.thinking = False
        self.thought_end = 0  # in characters, once it has closed
        self._shape = shape

    def read(self) -> Reading[None]:
        shape, form = self._shape, self._shape.format
        if shape.stage == "thought" and shape.thought:
            yield from self._read_thought(shape.thought)
        elif shape.may_think:
            yield from self._read_any_thought()
        if (yield from self.peek(shape.bare_heads)):
            yield from self._read_calls("")
        elif (yield from self._read_text()):
            yield from self._read_calls(pattern(form.before))
        while self.unread or not self.ended:  # with no grammar, a model that writes messages may write any number
            yield from self._read_any_thought()
            yield from self._read_text()

    def _read_any_thought(self) -> Reading[None]:
        tags = self._shape.thought
        if tags and (opening := (yield from self.peek([tags.opening], after="\n"))):
            self._drop(self.take(len(opening)))
            yield from self._read_thought(tags)

    def _read_thought(self, tags: ThoughtTags) -> Reading[None]:
        self.thinking, raw = True, self._shape.raw
        if not raw:
            yield from self.skip()
        if closing := (yield from self.until([tags.closing], self._say if raw else self._think, trim=not raw)):
            self._drop(closing)
            self.thinking, self.thought_end = False, self.position
            yield from self._read_header((tags.then,))

    def _read_header(self, spellings: Spellings) -> Reading[None]:
        """Drops one of them. If the reply ends inside a header, it drops that too."""
        found, shape = (yield from self.peek(spellings)), self._shape
        if not found and self.ended and any(spellings):
            headers = (*spellings, *shape.bare_heads, *shape.syntax)
            found = self.unread if any(header.startswith(self.unread) for header in headers) else ""
        self._drop(self.take(len(found)))

    def _read_text(self) -> Reading[bool]:
        """Whether calls follow."""
        shape, marker = self._shape, self._shape.format.marker
        if shape.tools and shape.text_grammar and (found := (yield from self.peek([marker], after="\n"))):
            self.take(len(found))
            return True
        if shape.before_text:
            yield from self._read_header(shape.before_text)
        elif not shape.raw and self.thought_end:
            yield from self.skip("\n" if shape.text_grammar else None)
        elif not shape.raw and shape.stage == "answer" and not shape.text_grammar:
            yield from self.skip()
        ends = not shape.text_grammar and bool(shape.tools or shape.format.before_text)
        found = yield from self.until([marker] if ends else [], self._say, trim=ends and bool(shape.tools))
        if not shape.tools:
            self._drop(found)
        return bool(found and shape.tools)

    def _read_calls(self, before: str) -> Reading[None]:
        form = self._shape.format
        tools = {form.spell_name(tool.name): tool for tool in self._shape.tools}
        names = "|".join(map(re.escape, sorted(tools, key=len, reverse=True)))
        # A name that ends its head may be the start of a longer one, until the arguments begin.
        arguments = form.arguments
        following = (*filter(None, arguments.opening), *filter(None, arguments.before_key), *arguments.closing)
        whole = f"(?={pattern(following)})"
        heads = "|".join(
            pattern((head,)).replace(re.escape(NAME), f"({names})") + (whole if head.endswith(NAME) else "")
            for head in form.head
        )
        index = 0
        while True:
            head = yield from self.match(re.compile(f"{before}(?:{heads})"))
            tool = tools[head[head.lastindex or 0]]
            self.made_calls = False
            call_id = secrets.token_hex(5)[:9] if form.short_ids else f"call_{secrets.token_hex(12)}"
            self.events.append(CallStart(index, call_id, tool.name))
            yield from read_arguments(self, arguments, tool, partial(self._pass_on, index))
            self.made_calls, index, before = True, index + 1, pattern(form.tail) + pattern(form.between)

    def _say(self, text: str) -> None:
        self._add(Text(text))

    def _think(self, text: str) -> None:
        self._add(Reasoning(text))

    def _pass_on(self, index: int, text: str) -> None:
        self._add(Arguments(index, text))

    def _drop(self, tags: str) -> None:
        if tags and self._shape.raw:
            self._say(tags)

    def _add(self, event: Text | Reasoning | Arguments) -> None:
        if self.events and isinstance(last := self.events[-1], type(event)):
            last.text += event.text
        else:
            self.events.append(event)
