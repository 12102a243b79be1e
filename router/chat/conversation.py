"""A conversation as every chat API hands it in."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.router.chat.messages import Message
from lockstep.router.chat.tools import OfferedTool


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[OfferedTool] = ()
    must_call: bool | str = False  # True: the reply is one call or more. A tool's name: it is one call of that tool
    allowed_tools: Sequence[str] | None = None  # the prompt lists every tool, but only these may be called
    parallel_calls: bool = True
    tool_prompt: str | None = None  # appended to the last message when tools are offered
    template_variables: Mapping[str, Any] | None = None
    date: datetime.date | None = None  # what the template takes for today. None: the day in UTC
    add_special_tokens: bool = False  # the tokenizer's own, on top of those that the template writes
    separate_reasoning: bool | None = None  # False: a thought stays in the text, with its tags. None: as the flag says
    reasoning_effort: str | None = None  # for the template; "none" asks for no thought
    reasoning_budget: int | None = None  # the thought is closed after this many tokens


async def prepare(service: Any, ticket: Any, conversation: Conversation, request: Any) -> Any:
    """Until the router's start-up makes the prompter."""
    from dataclasses import replace

    from lockstep.router.chat.dialect import Dialect
    from lockstep.router.chat.messages import plain
    from lockstep.router.chat.prompter import Prompter

    if not hasattr(service, "prompter"):
        dialect = await Dialect.probe(service.templates, service.tokenizer, service.settings.tool_call_format)
        service.prompter = Prompter(service.templates, dialect, service.turns, service.settings.raw_reasoning)
    sent: Any = conversation.messages
    if sent and isinstance(sent[0], dict):
        typed = [Message(each["role"], plain(each["content"]), each.get("reasoning_content")) for each in sent]
        conversation = replace(conversation, messages=typed)
    return await service.prompter.prepare(ticket, conversation, request)


async def render(service: Any, ticket: Any, conversation: Conversation, request: Any) -> Any:
    return (await prepare(service, ticket, conversation, request))[0]
