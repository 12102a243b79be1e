"""Rewrites a conversation, whichever server wrote it, into a form that the model's template renders in full.

A step is taken only where the template needs it, and depends on no later message, so a history stays cached.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from lockstep.router.chat.conversation import OfferedTool
from lockstep.router.chat.dialect import Dialect
from lockstep.router.chat.formats import GENERIC, ID_PATTERN, JSON, THOUGHT_TAGS, CallFormat, ThoughtTags, to_json
from lockstep.router.chat.messages import Call, Message, join_roles, joined, plain

_GENERIC_CALL = '<tool_call>\n{"name": <function name>, "arguments": <arguments as a JSON object>}\n</tool_call>'
_EXAMPLE_CALL = Call(None, "function_name", {"argument_name": "value"})
_TAGGED_RESULT = ("<tool_response>\n", "\n</tool_response>")
# A model that never learnt tools imitates such tags, and repeats the result or the call unless it is told to answer.
_PLAIN_RESULT = ("The function returned:\n", "")
_AFTER_RESULTS = "Now use that to answer my question in plain words."


def fit_history(history: Sequence[Message], dialect: Dialect, with_tools: bool) -> list[Message]:
    form, can = dialect.format, partial(dialect.can, with_tools=with_tools)
    messages = list(_with_raw_thoughts(history, dialect))
    if messages and messages[0].role == "system" and not can("system"):
        messages[0] = messages[0]._replace(role="user")
    if not can("late system"):
        messages = _without_late_system(messages)
    if any(message.calls or message.role == "tool" for message in messages):
        messages = list(_with_ids(messages, form))
        as_text = form is GENERIC or not can("results")
        if as_text or not can("calls"):
            messages = [_calls_as_text(message, dialect) if message.calls else message for message in messages]
        elif form.one_call_a_message:
            messages = _one_call_at_a_time(messages, form)
        if as_text:
            messages = list(_results_as_text(messages, dialect))
    return messages if can("repeated role") else _alternating(messages)


def fit_tools(tools: Sequence[OfferedTool], dialect: Dialect) -> Sequence[OfferedTool]:
    if dialect.can("bare tool", True) or all(None not in (tool.description, tool.parameters) for tool in tools):
        return tools
    none = {"type": "object", "properties": {}}
    return [replace(tool, description=tool.description or "", parameters=tool.parameters or none) for tool in tools]


def explain_tools(first: Message, tools: Sequence[OfferedTool], dialect: Dialect) -> Message:
    """Teaches the format, and lists the tools if the template will not.

    This joins the first message, since not every template has a system role, and so that it stays in the prefix cache
    from turn to turn.
    """
    listing = "You can call these functions:\n" + "".join(f"{to_json(tool.for_template())}\n" for tool in tools)
    call = dialect.mark(_GENERIC_CALL) if dialect.format is GENERIC else dialect.write_calls([_EXAMPLE_CALL])
    lesson = f"To call a function, reply with its name and arguments in this form, once for each call:\n{call}"
    lesson = lesson if dialect.lists_tools else listing + lesson
    return first.framed(after=f"\n\n{lesson}") if first.role == "system" else first.framed(before=f"{lesson}\n\n")


def _with_raw_thoughts(history: Sequence[Message], dialect: Dialect) -> Iterator[Message]:
    """A reply may come back with its thought in its text. The two tags of that thought stay control tokens."""
    tags = dialect.thought or THOUGHT_TAGS[0]
    opening, closing = dialect.mark(tags.opening), dialect.mark(tags.closing)
    syntax = re.compile("|".join(map(re.escape, (tags.opening, tags.closing, *dialect.format.before_text))))
    for message in history:
        if message.role != "assistant" or message.thought or not syntax.search(message.text):
            yield message
        elif tags.then:
            yield _with_thought_apart(message, tags, dialect.format)
        else:
            thought, closed, text = message.text.partition(tags.closing)
            marked = thought.replace(tags.opening, opening, 1) + (closed and closing) + text
            yield message._replace(content=plain(marked))


def _with_thought_apart(message: Message, tags: ThoughtTags, form: CallFormat) -> Message:
    """Where a thought is a turn of its own, only the template may write its tags."""
    text, thought = message.text, message.thought
    if text.startswith(tags.opening):
        thought, _, text = text.removeprefix(tags.opening).partition(tags.closing)
        text = text.removeprefix(tags.then)
    header = next(filter(text.startswith, form.before_text), "")
    return message._replace(content=plain(text.removeprefix(header)), thought=thought)


def _without_late_system(messages: list[Message]) -> list[Message]:
    """Those that open the conversation become one, and the others are said by the user, in their place."""
    count = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    opening = [messages[0]._replace(content=joined(each.content for each in messages[:count]))] if count else []
    return opening + [each._replace(role="user") if each.role == "system" else each for each in messages[count:]]


def _with_ids(messages: list[Message], form: CallFormat) -> Iterator[Message]:
    """Gives each call an id that the template takes, and each result its call's. Results with none go by order."""

    def fitting(call_id: str) -> str:
        fits = not form.short_ids or re.fullmatch(ID_PATTERN, call_id)
        return call_id if fits else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

    unanswered: dict[str | None, None] = {}
    for index, message in enumerate(messages):
        if message.calls:
            calls = tuple(
                Call(fitting(call.id or f"call_{index}_{number}"), call.name, _readable(call.arguments, form))
                for number, call in enumerate(message.calls)
            )
            message = message if calls == message.calls else message._replace(calls=calls)
            unanswered = dict.fromkeys(call.id for call in calls)
        elif message.role == "tool":
            call_id = fitting(message.call_id or next(iter(unanswered), None) or "call")
            message = message if call_id == message.call_id else message._replace(call_id=call_id)
            unanswered.pop(call_id, None)
        yield message


def _readable(arguments: object, form: CallFormat) -> object:
    """Only JSON can show arguments that are no object, as those of a call that was cut short."""
    return arguments if form.arguments is JSON or isinstance(arguments, dict) else {}


def _one_call_at_a_time(messages: list[Message], form: CallFormat) -> list[Message]:
    """Each is followed by its result, which such a template takes to belong to the call before it."""
    turns: list[list[Message]] = []
    by_id: dict[str | None, list[Message]] = {}
    for message in messages:
        if calls := message.calls:
            if form.thought and message.content and message.thought:  # it has room for only one
                message = message._replace(content=(), thought=f"{message.thought}\n\n{message.text}")
            split = [[message._replace(calls=calls[:1])]]
            split += [[Message(message.role, calls=(call,))] for call in calls[1:]]
            turns += split
            by_id = {call.id: turn for call, turn in zip(calls, split, strict=True)}
        elif message.role == "tool" and message.call_id in by_id:
            by_id[message.call_id].append(message)
        else:
            turns.append([message])
            by_id = {}
    return [message for turn in turns for message in turn]


def _calls_as_text(message: Message, dialect: Dialect) -> Message:
    written = plain(dialect.write_calls(message.calls))
    return message._replace(content=joined((message.content, written), "\n"), calls=())


def _results_as_text(messages: list[Message], dialect: Dialect) -> Iterator[Message]:
    """Each run of results becomes one user turn."""
    generic = dialect.format is GENERIC
    before, after = map(plain, _PLAIN_RESULT if generic else map(dialect.mark, _TAGGED_RESULT))
    closing = plain(_AFTER_RESULTS) if generic else ()
    for are_results, run in groupby(messages, key=lambda message: message.role == "tool"):
        if are_results:
            yield Message("user", joined([*(before + message.content + after for message in run), closing], "\n"))
        else:
            yield from run


def _alternating(messages: list[Message]) -> list[Message]:
    """For templates that want the user and the assistant in turn, and count no call or result as a turn."""
    turns: list[Message] = []
    for message in join_roles(messages):
        if message.role == "user" and turns and (turns[-1].role == "tool" or turns[-1].calls):
            turns.append(Message("assistant"))
        turns.append(message)
    return turns
