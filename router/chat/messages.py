"""The messages of a conversation, as every chat API hands them in.

They are named tuples, which are frozen, quick to make, and open to the walks that weigh and check a request.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NewType

from lockstep.router.images.sent import Image

TextPart = NewType("TextPart", str)  # a wrapper would slow the reading of a long conversation by a quarter
Part = TextPart | Image
Content = tuple[Part, ...]  # no part is empty

to_json = json.JSONEncoder(ensure_ascii=False).encode


class Call(NamedTuple):
    id: str | None
    name: str
    arguments: object  # a JSON object, unless the client sent something else

    def for_template(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Message(NamedTuple):
    role: str
    content: Content = ()
    thought: str | None = None
    calls: tuple[Call, ...] = ()
    name: str | None = None  # of the speaker or the tool
    call_id: str | None = None  # of the call that a tool's message answers

    @property
    def text(self) -> str:
        return "".join([part for part in self.content if isinstance(part, str)])

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple([part for part in self.content if isinstance(part, Image)])

    def framed(self, before: str = "", after: str = "") -> "Message":
        return self._replace(content=plain(before) + self.content + plain(after))

    def with_json_arguments(self) -> "Message":
        """For a template that takes a call's arguments only as their JSON text."""
        calls = (
            call if isinstance(call.arguments, str) else call._replace(arguments=to_json(call.arguments))
            for call in self.calls
        )
        return self._replace(calls=tuple(calls)) if self.calls else self

    def for_template(self) -> dict[str, Any]:
        """As transformers' templates take it. They cope with a missing key, but print a null as "None"."""
        entries: dict[str, Any] = {"role": self.role, "content": self.text}
        if self.name is not None:
            entries["name"] = self.name
        if self.thought is not None:  # they disagree on its name
            entries = {"thinking": self.thought, "reasoning": self.thought} | entries
            entries["reasoning_content"] = self.thought
        if self.call_id is not None:
            entries["tool_call_id"] = self.call_id
        if self.calls:
            entries["tool_calls"] = [call.for_template() for call in self.calls]
        return entries


def plain(text: str | None) -> Content:
    return (TextPart(text),) if text else ()


def said(role: str, text: str) -> Message:
    return Message(role, plain(text))


def joined(contents: Iterable[Content], separator: str = "\n\n") -> Content:
    between = plain(separator)
    return tuple([part for content in contents if content for part in between + content][len(between) :])


def join_roles(messages: Iterable[Message], pieces: bool = False) -> Iterator[Message]:
    """Neighbours of one role become one message, but for results.

    Of whole messages, one with calls ends its turn, and the last thought stands. The `pieces` of a turn all add up.
    """
    run: list[Message] = []
    for message in messages:
        if run and (message.role != run[0].role or message.role == "tool" or (run[-1].calls and not pieces)):
            yield _as_one(run, pieces)
            run = []
        run.append(message)
    if run:
        yield _as_one(run, pieces)


def _as_one(run: list[Message], pieces: bool) -> Message:
    if len(run) == 1:
        return run[0]
    roles, contents, thoughts, calls, names, call_ids = zip(*run, strict=True)
    thought = "\n\n".join(filter(None, thoughts)) or None if pieces else _last(thoughts)
    every_call = tuple(call for some in calls for call in some)
    return Message(roles[0], joined(contents), thought, every_call, _last(names), _last(call_ids))


def _last(values: tuple[str | None, ...]) -> str | None:
    return next((value for value in reversed(values) if value is not None), None)
