"""A conversation as every chat API hands it in, and how it becomes a request."""

import asyncio
import datetime
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lockstep.router.chat.dialect import Dialect, dialect_of
from lockstep.router.chat.formats import THOUGHT_TAGS, ThoughtTags
from lockstep.router.chat.history import explain_tools, fit_history, fit_tools
from lockstep.router.chat.reply_grammar import reply_grammar
from lockstep.router.chat.shape import ReplyShape, Stage
from lockstep.router.chat.tools import ChatMessage, OfferedTool
from lockstep.router.errors import ToolError
from lockstep.router.requests.request import Request
from lockstep.router.requests.service import Service
from lockstep.router.requests.ticket import Ticket
from lockstep.router.text.chat_templates import is_continued, today
from lockstep.router.text.control import check_unmarked

_MANY_ITEMS = 500  # messages and tools that are a millisecond's work


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[ChatMessage]
    tools: Sequence[OfferedTool] = ()
    must_call: bool | str = False  # True: the reply is one call or more. A tool's name: it is one call of that tool
    allowed_tools: Sequence[str] | None = None  # the prompt lists every tool, but only these may be called
    parallel_calls: bool = True
    tool_prompt: str | None = None  # appended to the last message when tools are offered
    template_variables: Mapping[str, Any] | None = None
    date: datetime.date | None = None  # what the template takes for today. None: the day in UTC
    add_special_tokens: bool = False  # the tokenizer's own, on top of those that the template writes
    separate_reasoning: bool | None = (
        None  # False: a thought is part of the text, with its tags. None: as the flag says
    )
    reasoning_effort: str | None = None  # for the template; "none" asks for no thought
    reasoning_budget: int | None = None  # the thought is closed after this many tokens


async def render(service: Service, ticket: Ticket, conversation: Conversation, request: Request) -> Request:
    """The request, with the conversation as its prompt and the grammar of its reply. Admit it first."""
    return (await prepare(service, ticket, conversation, request))[0]


async def prepare(
    service: Service, ticket: Ticket, conversation: Conversation, request: Request
) -> tuple[Request, ReplyShape]:
    if len(conversation.messages) + len(conversation.tools) > _MANY_ITEMS:
        await service.turns.wait()
    dialect = dialect_of(service.templates, service.tokenizer, service.settings.tool_call_format)
    callable_tools = _callable_tools(conversation)
    tools, variables = await fit_tools(conversation.tools, dialect), _template_variables(conversation)
    check_unmarked([conversation.messages, tools, conversation.tool_prompt, variables])
    messages = await fit_history(conversation.messages, dialect, with_tools=bool(tools))
    if tools and messages:
        if dialect.needs_lesson:
            messages = explain_tools(messages, tools, dialect)
        if conversation.tool_prompt:
            messages[-1] = {**messages[-1], "content": f"{messages[-1]['content']}\n---\n{conversation.tool_prompt}"}
    ticket.template_date = conversation.date or today()
    prompt = await service.templates.render(messages, tools or None, variables, ticket.template_date)
    ticket.hold.reserve(sys.getsizeof(prompt))

    stage, thought = _find_stage(
        prompt, messages[-1]["content"] if is_continued(messages[-1], variables) else None, dialect
    )
    separate = conversation.separate_reasoning
    shape = ReplyShape(
        format=dialect.format,
        stage=stage,
        thought=thought,
        # Some templates cannot turn thinking off.
        budget=0 if conversation.reasoning_effort == "none" else conversation.reasoning_budget,
        raw=service.settings.raw_reasoning if separate is None else not separate,
        text_grammar=request.grammar,
        tools=callable_tools,
        must_call=bool(conversation.must_call),
        parallel_calls=conversation.parallel_calls and not isinstance(conversation.must_call, str),
    )
    write_grammar = partial(reply_grammar, shape, dialect.tags)
    grammar = await asyncio.to_thread(write_grammar) if shape.tools else write_grammar()  # schemas may be large
    return replace(
        request,
        prompt=prompt,
        add_special_tokens=conversation.add_special_tokens,
        grammar=grammar,
        marker_ids=dialect.tags.ids_in(shape.syntax),
    ), shape


def _callable_tools(conversation: Conversation) -> tuple[OfferedTool, ...]:
    tools, must_call = {tool.name: tool for tool in conversation.tools}, conversation.must_call
    if len(tools) < len(conversation.tools):
        raise ToolError("two of `tools` have the same name")
    names = [must_call] if isinstance(must_call, str) else conversation.allowed_tools
    if must_call is not False and not (tools and (names is None or names)):
        raise ToolError(f"`tool_choice` asks for a call, but {'it allows no tool' if tools else '`tools` is empty'}")
    for name in names or ():
        if name not in tools:
            raise ToolError(f"Tool with name {json.dumps(name[:256])} not found in `tools`")
    allowed = tools.keys() if names is None else set(names)
    return tuple(tool for tool in conversation.tools if tool.name in allowed)


def _template_variables(conversation: Conversation) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if effort := conversation.reasoning_effort:
        # Templates disagree on the switch's name.
        variables = {"reasoning_effort": effort, **dict.fromkeys(("enable_thinking", "thinking"), effort != "none")}
    return {**variables, **(conversation.template_variables or {})}


def _find_stage(prompt: str, continued: str | None, dialect: Dialect) -> tuple[Stage, ThoughtTags | None]:
    """The template may have begun the reply, and so may the client, with the text that is to be `continued`."""
    tags, end = dialect.thought or THOUGHT_TAGS[0], prompt[-100:].rstrip()
    if end.endswith(tags.opening) or (continued and continued.rfind(tags.opening) > continued.rfind(tags.closing)):
        return "thought", tags
    if dialect.thought and not tags.then and end.endswith(tags.closing):  # with `then`, every message ends so
        return "answer", tags
    begun = continued or (continued is not None and dialect.format.before_text)
    return "text" if begun else "start", dialect.thought
