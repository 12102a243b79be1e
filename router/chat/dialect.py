"""What a model's templates tell of it: how it writes, and which histories they can render."""

import re
from collections.abc import Callable
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any, Literal

from lockstep.router.chat.formats import (
    CALL_FORMATS,
    GENERIC,
    JSON,
    CallFormat,
    Notation,
    find_call_format,
    find_thought_tags,
)
from lockstep.router.chat.lark import Tags
from lockstep.router.chat.tools import ChatMessage, OfferedTool
from lockstep.router.errors import TemplateError
from lockstep.router.text.chat_templates import ChatTemplates
from lockstep.router.text.tokenizer import Tokenizer

Ability = Literal["plain", "calls", "results", "system", "late system", "repeated role", "bare tool"]


def _said(role: str, content: str) -> ChatMessage:
    return {"role": role, "content": content}


_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "PROBE_2", "arguments": {}}}
_QUESTION, _CALLING = _said("user", "PROBE_1"), {**_said("assistant", ""), "tool_calls": [_CALL]}
_RESULT = {**_said("tool", "PROBE_3"), "tool_call_id": _CALL["id"], "name": "f"}
_FULL_TOOL = OfferedTool(name="f", description="", parameters={"type": "object", "properties": {}})
# A template is able if it renders the conversation, and those of its words in their order.
_PROBES: dict[Ability, tuple[list[ChatMessage], str]] = {
    "plain": ([_QUESTION], "1"),
    "bare tool": ([_QUESTION], "1"),
    "calls": ([_QUESTION, _CALLING, _RESULT], "12"),
    "results": ([_QUESTION, _CALLING, _RESULT], "13"),
    "system": ([_said("system", "PROBE_0"), _QUESTION], "01"),
    "late system": ([_QUESTION, _said("system", "PROBE_2"), _said("user", "PROBE_3")], "123"),
    "repeated role": ([_QUESTION, _said("user", "PROBE_2")], "12"),
}


class Dialect:
    def __init__(self, templates: ChatTemplates, tokenizer: Tokenizer, call_format: str | None = None) -> None:
        described = (templates.response_template, templates.source(with_tools=True) or "")
        self.format = CALL_FORMATS[call_format] if call_format else find_call_format(*described)
        self.thought = find_thought_tags(self.format, *described, templates.source() or "")
        self.mark = templates.control.mark  # for text of ours, whose control tokens are meant
        self.write_calls = _marked(self.format, self.mark).write
        self.lists_tools = templates.uses_tools
        self.needs_lesson = self.format is GENERIC or not self.lists_tools
        self.tags = Tags(tokenizer)
        self._templates = templates
        self._abilities: dict[tuple[Ability, bool], bool] = {}

    async def can(self, ability: Ability, with_tools: bool) -> bool:
        """Found out by trying, once. A template that needs variables to render at all is taken to be able."""
        return await self._try(ability, with_tools) or not await self._try("plain", with_tools)

    async def _try(self, ability: Ability, with_tools: bool) -> bool:
        if (ability, with_tools) not in self._abilities:
            messages, words = _PROBES[ability]
            tool = OfferedTool(name="f") if ability == "bare tool" else _FULL_TOOL
            try:
                prompt: str = await self._templates.render(messages, [tool.for_template()] if with_tools else None)
            except TemplateError:
                prompt = ""
            shown = re.search(".*".join(f"PROBE_{word}" for word in words), prompt, re.DOTALL)
            self._abilities[ability, with_tools] = bool(shown)
        return self._abilities[ability, with_tools]


def _marked(value: Any, mark: Callable[[str], str]) -> Any:
    """A format, or a part of one, with the control tokens in its syntax marked."""
    if isinstance(value, CallFormat | Notation) and value is not JSON:
        return replace(value, **{each.name: _marked(getattr(value, each.name), mark) for each in fields(value)})
    if isinstance(value, tuple):
        return tuple(map(mark, value))
    return mark(value) if isinstance(value, str) else value


dialect_of = lru_cache(1)(Dialect)
