"""Turns a conversation into a request: its prompt, and the grammar of its reply."""

import asyncio
import datetime
import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from lockstep.router.chat.conversation import Conversation, OfferedTool
from lockstep.router.chat.dialect import Dialect
from lockstep.router.chat.formats import ThoughtTags
from lockstep.router.chat.history import explain_tools, fit_history, fit_tools
from lockstep.router.chat.image_parts import ImageParts
from lockstep.router.chat.known_formats import THOUGHT_TAGS
from lockstep.router.chat.plain_schemas import with_plain_schema
from lockstep.router.chat.probes import effort_variables
from lockstep.router.chat.reply_grammar import reply_grammar
from lockstep.router.chat.shape import ReplyShape, Stage
from lockstep.router.errors import TemplateError, ToolError
from lockstep.router.images.sent import Placed
from lockstep.router.requests.request import Request
from lockstep.router.requests.ticket import Ticket
from lockstep.router.requests.turns import Turns
from lockstep.router.text.chat_templates import ChatTemplates, is_continued, today
from lockstep.router.text.control import Prompt, check_unmarked

_MANY_ITEMS = 500  # messages and tools that are a millisecond's work


class _Rendered(NamedTuple):
    prompt: Prompt
    images: Placed
    continued: str | None  # the text of the final message, if the reply continues that


@dataclass(frozen=True)
class Prompter:
    templates: ChatTemplates
    dialect: Dialect
    turns: Turns
    raw_reasoning: bool = False  # for a conversation that does not say
    images: ImageParts | None = None  # None unless the model reads them

    async def prepare(self, ticket: Ticket, conversation: Conversation, request: Request) -> tuple[Request, ReplyShape]:
        """`request` has all but the prompt. Admit it first."""
        if len(conversation.messages) + len(conversation.tools) > _MANY_ITEMS:
            await self.turns.wait()
        dialect, callable_tools = self.dialect, _callable_tools(conversation)
        if conversation.tools and dialect.unread_format:
            raise ToolError(
                f"this model's format of tool calls, {dialect.unread_format}, is not supported; send no `tools`, or "
                "start the server with `--tool-call-format generic`, which explains another format to the model"
            )
        ticket.template_date = conversation.date or (ticket.replay and ticket.replay.template_date) or today()
        prompt, images, continued = await self._render(conversation, ticket.template_date)
        ticket.hold.reserve(sys.getsizeof(prompt))

        stage, thought = _find_stage(prompt, continued, dialect)
        separate = conversation.separate_reasoning
        shape = ReplyShape(
            format=dialect.format,
            stage=stage,
            continued=bool(continued),
            thought=thought,
            # Some templates cannot turn thinking off.
            budget=0 if conversation.reasoning_effort == "none" else conversation.reasoning_budget,
            raw=self.raw_reasoning if separate is None else not separate,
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
            images=images,
            add_special_tokens=conversation.add_special_tokens,
            grammar=grammar,
            marker_ids=dialect.tags.ids_in(shape.syntax),
        ), shape

    async def _render(self, conversation: Conversation, day: datetime.date) -> _Rendered:
        tools = fit_tools(conversation.tools, self.dialect)
        try:
            return await self._render_with(tools, conversation, day)
        except TemplateError:
            # Templates index into schemas in more ways than probes could cover.
            if tools:
                plain = await asyncio.to_thread(lambda: list(map(with_plain_schema, tools)))
                with suppress(TemplateError):
                    return await self._render_with(plain, conversation, day)
            raise

    async def _render_with(
        self, tools: Sequence[OfferedTool], conversation: Conversation, day: datetime.date
    ) -> _Rendered:
        variables = _template_variables(conversation, self.dialect)
        offered = [tool.for_template() for tool in tools]
        check_unmarked([conversation.messages, offered, conversation.tool_prompt, variables])
        opens_turn = variables.get("add_generation_prompt", not variables.get("continue_final_message"))
        messages = fit_history(conversation.messages, self.dialect, bool(tools), bool(opens_turn))
        if tools and messages:
            if self.dialect.needs_lesson:
                messages[0] = explain_tools(messages[0], tools, self.dialect)
            if conversation.tool_prompt:
                messages[-1] = messages[-1].framed(after=f"\n---\n{conversation.tool_prompt}")
        entries = [message.for_template() for message in messages]
        continued = bool(entries) and is_continued(entries[-1], variables)
        images = self.images if self.images and any(message.images for message in messages) else None
        if images:
            images.fill(entries, messages, bool(tools), continued)
        prompt = await self.templates.render(entries, offered, variables, day)
        placed = images.place(prompt, messages) if images else ()
        return _Rendered(prompt, placed, messages[-1].text if continued else None)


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


def _template_variables(conversation: Conversation, dialect: Dialect) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if effort := conversation.reasoning_effort:
        variables = effort_variables(effort)
        if nearest := dialect.nearest_effort(effort):
            variables["reasoning_effort"] = nearest
        else:
            del variables["reasoning_effort"]
    return {**variables, **(conversation.template_variables or {})}


def _find_stage(prompt: str, continued: str | None, dialect: Dialect) -> tuple[Stage, ThoughtTags | None]:
    """The template may have begun the reply, and so may the client, with the text that is to be `continued`."""
    tags, end = dialect.thought or THOUGHT_TAGS[0], prompt[-100:].rstrip()
    # Nemotron Nano 2's template opens a thought before a continued text too.
    begun = continued or ""
    if begun and prompt.rstrip().removesuffix(begun.strip()).rstrip().endswith(tags.opening):
        begun = tags.opening + begun
    if end.endswith(tags.opening) or begun.rfind(tags.opening) > begun.rfind(tags.closing):
        return "thought", tags
    if dialect.thought and not tags.then and end.endswith(tags.closing):  # with `then`, every message ends so
        return "answer", tags
    in_text = continued or (continued is not None and dialect.format.before_text)
    return "text" if in_text else "start", dialect.thought
