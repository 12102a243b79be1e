"""Rewrites a conversation, whichever server wrote it, into a form that the model's template renders in full.

A step is taken only where the template needs it, and depends on no later message, so a history stays cached.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from lockstep.router.chat.dialect import Dialect
from lockstep.router.chat.formats import GENERIC, ID_PATTERN, JSON, THOUGHT_TAGS, CallFormat, ThoughtTags, to_json
from lockstep.router.chat.tools import ChatMessage, OfferedTool

_GENERIC_CALL = '<tool_call>\n{"name": <function name>, "arguments": <arguments as a JSON object>}\n</tool_call>'
_EXAMPLE_CALL = {"name": "function_name", "arguments": {"argument_name": "value"}}
_TAGGED_RESULT = "<tool_response>\n{}\n</tool_response>"
# A model that never learnt tools imitates such tags, and repeats the result or the call unless it is told to answer.
_PLAIN_RESULT = "The function returned:\n{}"
_AFTER_RESULTS = "Now use that to answer my question in plain words."


async def fit_history(history: Sequence[ChatMessage], dialect: Dialect, with_tools: bool) -> list[ChatMessage]:
    form, can = dialect.format, partial(dialect.can, with_tools=with_tools)
    messages = list(_with_raw_thoughts(history, dialect))
    if messages and messages[0]["role"] == "system" and not await can("system"):
        messages[0] = {**messages[0], "role": "user"}
    if any(message["role"] == "system" for message in messages[1:]) and not await can("late system"):
        messages = _without_late_system(messages)
    if any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
        messages = list(_with_ids(messages, form))
        as_text = form is GENERIC or not await can("results")
        if as_text or not await can("calls"):
            messages = [_calls_as_text(message, dialect) for message in messages]
        elif form.one_call_a_message:
            messages = _one_call_at_a_time(messages, form)
        if as_text:
            messages = _results_as_text(messages, dialect)
    alternating = _alternating(messages)
    return messages if alternating == messages or await can("repeated role") else alternating


async def fit_tools(tools: Sequence[OfferedTool], dialect: Dialect) -> list[dict[str, Any]]:
    if any(tool.description is None or tool.parameters is None for tool in tools) and not await dialect.can(
        "bare tool", True
    ):
        none = {"type": "object", "properties": {}}
        tools = [
            replace(tool, description=tool.description or "", parameters=tool.parameters or none) for tool in tools
        ]
    return [tool.for_template() for tool in tools]


def explain_tools(
    messages: Sequence[ChatMessage], tools: Sequence[Mapping[str, Any]], dialect: Dialect
) -> list[ChatMessage]:
    """Teaches the format, and lists the tools if the template will not.

    This joins the first message, since not every template has a system role, and so that it stays in the prefix cache
    from turn to turn.
    """
    listing = "You can call these functions:\n" + "".join(f"{to_json(tool)}\n" for tool in tools)
    call = dialect.mark(_GENERIC_CALL) if dialect.format is GENERIC else dialect.write_calls([_EXAMPLE_CALL])
    lesson = f"To call a function, reply with its name and arguments in this form, once for each call:\n{call}"
    lesson = lesson if dialect.lists_tools else listing + lesson
    first, *rest = messages
    parts = (first["content"], lesson) if first["role"] == "system" else (lesson, first["content"])
    return [{**first, "content": "\n\n".join(parts)}, *rest]


def _with_raw_thoughts(history: Sequence[ChatMessage], dialect: Dialect) -> Iterator[ChatMessage]:
    """A reply may come back with its thought in its text. The two tags of that thought stay control tokens."""
    tags = dialect.thought or THOUGHT_TAGS[0]
    opening, closing = dialect.mark(tags.opening), dialect.mark(tags.closing)
    for message in history:
        if message["role"] != "assistant" or message.get("reasoning_content") or not message.get("content"):
            yield message
        elif tags.then:
            yield _with_thought_apart(message, tags, dialect.format)
        else:
            thought, closed, text = message["content"].partition(tags.closing)
            yield {**message, "content": thought.replace(tags.opening, opening, 1) + (closed and closing) + text}


def _with_thought_apart(message: ChatMessage, tags: ThoughtTags, form: CallFormat) -> ChatMessage:
    """Where a thought is a turn of its own, only the template may write its tags."""
    text, apart = message["content"], {}
    if text.startswith(tags.opening):
        apart["reasoning_content"], _, text = text.removeprefix(tags.opening).partition(tags.closing)
        text = text.removeprefix(tags.then)
    header = next(filter(text.startswith, form.before_text), "")
    return {**message, **apart, "content": text.removeprefix(header)}


def _without_late_system(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Those that open the conversation become one, and the others are said by the user, in their place."""
    count = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    opening = [{**messages[0], "content": _joined(*(each["content"] for each in messages[:count]))}] if count else []
    return opening + [{**each, "role": "user"} if each["role"] == "system" else each for each in messages[count:]]


def _with_ids(messages: list[ChatMessage], form: CallFormat) -> Iterator[ChatMessage]:
    """Gives each call an id that the template takes, and each result its call's. Results with none go by order."""

    def fitting(call_id: str) -> str:
        fits = not form.short_ids or re.fullmatch(ID_PATTERN, call_id)
        return call_id if fits else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

    unanswered: dict[str, None] = {}
    for index, message in enumerate(messages):
        if message.get("tool_calls"):
            calls = [
                {**_readable(call, form), "id": fitting(call.get("id") or f"call_{index}_{number}")}
                for number, call in enumerate(message["tool_calls"])
            ]
            message, unanswered = {**message, "tool_calls": calls}, dict.fromkeys(call["id"] for call in calls)
        elif message["role"] == "tool":
            message = {
                **message,
                "tool_call_id": fitting(message.get("tool_call_id") or next(iter(unanswered), "call")),
            }
            unanswered.pop(message["tool_call_id"], None)
        yield message


def _readable(call: dict[str, Any], form: CallFormat) -> dict[str, Any]:
    """Only JSON can show arguments that are no object, as those of a call that was cut short."""
    if form.arguments is JSON or isinstance(call["function"]["arguments"], dict):
        return call
    return {**call, "function": {**call["function"], "arguments": {}}}


def _one_call_at_a_time(messages: list[ChatMessage], form: CallFormat) -> list[ChatMessage]:
    """Each is followed by its result, which such a template takes to belong to the call before it."""
    turns: list[list[ChatMessage]] = []
    by_id: dict[str, list[ChatMessage]] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            if form.thought and message["content"] and message.get("reasoning_content"):  # it has room for only one
                message = {
                    **message,
                    "content": "",
                    "reasoning_content": _joined(message["reasoning_content"], message["content"]),
                }
            split = [[{**message, "tool_calls": calls[:1]}]]
            split += [[{"role": message["role"], "content": "", "tool_calls": [call]}] for call in calls[1:]]
            turns += split
            by_id = {call["id"]: turn for call, turn in zip(calls, split, strict=True)}
        elif message["role"] == "tool" and message["tool_call_id"] in by_id:
            by_id[message["tool_call_id"]].append(message)
        else:
            turns.append([message])
            by_id = {}
    return [message for turn in turns for message in turn]


def _calls_as_text(message: ChatMessage, dialect: Dialect) -> ChatMessage:
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    if not message.get("tool_calls"):
        return rest
    text = dialect.write_calls([call["function"] for call in message["tool_calls"]])
    return {**rest, "content": f"{message['content']}\n{text}" if message["content"] else text}


def _results_as_text(messages: list[ChatMessage], dialect: Dialect) -> list[ChatMessage]:
    """Each run of results becomes one user turn."""
    turns: list[ChatMessage] = []
    generic = dialect.format is GENERIC
    wording, after = (_PLAIN_RESULT, [_AFTER_RESULTS]) if generic else (dialect.mark(_TAGGED_RESULT), [])
    for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = [wording.format(message["content"]) for message in run]
            turns.append({"role": "user", "content": "\n".join([*results, *after])})
        else:
            turns.extend(run)
    return turns


def _alternating(messages: list[ChatMessage]) -> list[ChatMessage]:
    """For templates that want the user and the assistant in turn, and count no call or result as a turn."""
    turns: list[ChatMessage] = []
    for message in messages:
        last: ChatMessage = turns[-1] if turns else {"role": None}
        if message["role"] == last["role"] != "tool" and not last.get("tool_calls"):
            turns[-1] = {**last, **message, "content": _joined(last["content"], message["content"])}
        elif message["role"] == "user" and (last["role"] == "tool" or last.get("tool_calls")):
            turns += [{"role": "assistant", "content": ""}, message]
        else:
            turns.append(message)
    return turns


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
