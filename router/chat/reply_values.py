"""Finds the JSON in a finished reply, for the check against its schemas."""

import json
from dataclasses import replace

from lockstep.router.chat.events import Arguments, CallStart, Text
from lockstep.router.chat.parameters import Parameters
from lockstep.router.chat.reply_parser import ReplyParser
from lockstep.router.chat.shape import ReplyShape
from lockstep.router.text.grammar import JsonValue


def values_in(shape: ReplyShape, reply: str) -> list[JsonValue]:
    """Each call's arguments, or else the text after the thought if that has a schema."""
    parser = ReplyParser(replace(shape, raw=False))
    parser.feed(reply, last=True)
    next(parser.read(), None)
    calls = [event for event in parser.events if isinstance(event, CallStart)]
    if not calls:
        text = "".join(event.text for event in parser.events if isinstance(event, Text))
        return shape.text_grammar.values_in(text) if shape.text_grammar else []
    called = {call.name for call in calls}
    schemas = {tool.name: json.dumps(Parameters(tool).root) for tool in shape.tools if tool.name in called}
    arguments = {event.index: event.text for event in parser.events if isinstance(event, Arguments)}
    return [
        JsonValue(f"the call of `{call.name}`", schemas[call.name], arguments.get(call.index, "")) for call in calls
    ]
