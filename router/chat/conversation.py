"""A conversation as every chat API hands it in, and how it becomes a request."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lockstep.router.chat.tool_grammar import tool_grammar
from lockstep.router.chat.tools import ChatMessage, OfferedTool, ToolUse, call_format, explain_tools, fit_history
from lockstep.router.errors import ToolError
from lockstep.router.requests.request import Request
from lockstep.router.requests.service import Service
from lockstep.router.requests.ticket import Ticket
from lockstep.router.text.grammar import Grammar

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
    separate_reasoning: bool | None = (
        None  # False: a thought is part of the text, with its tags. None: as the flag says
    )
    reasoning_effort: str | None = None  # for the template; "none" asks for no thought
    reasoning_budget: int | None = None  # the thought is closed after this many tokens


async def render(service: Service, ticket: Ticket, conversation: Conversation, request: Request) -> Request:
    """The request, with the conversation as its prompt and the grammar of its tool calls. Admit it first."""
    if len(conversation.messages) + len(conversation.tools) > _MANY_ITEMS:
        await service.turns.wait()
    templates = service.templates
    messages = fit_history(conversation.messages, templates.source(with_tools=bool(conversation.tools)) or "")
    tools = [tool.for_template() for tool in conversation.tools]
    if use := tool_use(service, conversation):
        if request.grammar is not None:
            raise ToolError("Grammar and tools are mutually exclusive: drop `response_format` or `tools`")
        if not use.format.native:
            messages = explain_tools(messages, unlisted=[] if templates.uses_tools else tools)
        if conversation.tool_prompt:
            messages[-1] = {**messages[-1], "content": f"{messages[-1]['content']}\n---\n{conversation.tool_prompt}"}
        # A format's markers may be special tokens, and the grammar allows no others.
        grammar = Grammar("lark", tool_grammar(use, service.tokenizer))
        request = replace(request, grammar=grammar, keep_special_text=True)
    prompt = await templates.render(messages, tools or None, conversation.template_variables)
    ticket.hold.reserve(sys.getsizeof(prompt))
    return replace(request, prompt=prompt, add_special_tokens=False)


def tool_use(service: Service, conversation: Conversation) -> ToolUse | None:
    """What the reply may call, if anything."""
    tools, must_call = {tool.name: tool for tool in conversation.tools}, conversation.must_call
    if not tools:
        if must_call is not False:
            raise ToolError("`tool_choice` asks for a call, but `tools` is empty")
        return None
    if len(tools) < len(conversation.tools):
        raise ToolError("two of `tools` have the same name")
    if isinstance(must_call, str):
        if must_call not in tools:
            raise ToolError(f"Tool with name {json.dumps(must_call[:256])} not found in `tools`")
        tools = {must_call: tools[must_call]}
    return ToolUse(
        format=call_format(service.templates.source(with_tools=True) or ""),
        tools=tuple(tools.values()),
        required=bool(must_call),
        parallel=conversation.parallel_calls and not isinstance(must_call, str),
    )
