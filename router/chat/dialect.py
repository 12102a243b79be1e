"""What a model's templates tell of it: how it writes, and which histories they can render."""

import re
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, Literal, Self

from lockstep.router.chat.conversation import OfferedTool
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
from lockstep.router.chat.messages import Call, Message, plain, said
from lockstep.router.errors import TemplateError
from lockstep.router.text.chat_templates import ChatTemplates
from lockstep.router.text.tokenizer import Tokenizer

Ability = Literal["plain", "calls", "results", "system", "late system", "repeated role", "bare tool"]
_Lacks = set[tuple[Ability, bool]]  # each with whether tools are offered

_QUESTION = said("user", "PROBE_1")
_CALLING = Message("assistant", calls=(Call("a1b2c3d4e", "PROBE_2", {}),))
_RESULT = Message("tool", plain("PROBE_3"), name="f", call_id="a1b2c3d4e")
_FULL_TOOL = OfferedTool(name="f", description="", parameters={"type": "object", "properties": {}})
# A template is able if it renders the conversation, and those of its words in their order.
_PROBES: dict[Ability, tuple[list[Message], str]] = {
    "plain": ([_QUESTION], "1"),
    "bare tool": ([_QUESTION], "1"),
    "calls": ([_QUESTION, _CALLING, _RESULT], "12"),
    "results": ([_QUESTION, _CALLING, _RESULT], "13"),
    "system": ([said("system", "PROBE_0"), _QUESTION], "01"),
    "late system": ([_QUESTION, said("system", "PROBE_2"), said("user", "PROBE_3")], "123"),
    "repeated role": ([_QUESTION, said("user", "PROBE_2")], "12"),
}


class Dialect:
    def __init__(self, templates: ChatTemplates, tokenizer: Tokenizer, call_format: str | None, lacks: _Lacks) -> None:
        described = (templates.response_template, templates.source(with_tools=True) or "")
        self.format = CALL_FORMATS[call_format] if call_format else find_call_format(*described)
        self.thought = find_thought_tags(self.format, *described, templates.source() or "")
        self.mark = templates.control.mark  # for text of ours, whose control tokens are meant
        self.write_calls = _marked(self.format, self.mark).write
        self.lists_tools = templates.uses_tools
        self.needs_lesson = self.format is GENERIC or not self.lists_tools
        self.tags = Tags(tokenizer)
        self._lacks = lacks

    @classmethod
    async def probe(cls, templates: ChatTemplates, tokenizer: Tokenizer, call_format: str | None = None) -> Self:
        """Finds out by trying. A template that needs variables to render at all is taken to be able."""
        lacks: _Lacks = set()
        for with_tools in (False, True):
            if await _shows(templates, "plain", with_tools):
                lacks |= {(each, with_tools) for each in _PROBES if not await _shows(templates, each, with_tools)}
        return cls(templates, tokenizer, call_format, lacks)

    def can(self, ability: Ability, with_tools: bool) -> bool:
        return (ability, with_tools) not in self._lacks


async def _shows(templates: ChatTemplates, ability: Ability, with_tools: bool) -> bool:
    messages, words = _PROBES[ability]
    tool = OfferedTool(name="f") if ability == "bare tool" else _FULL_TOOL
    try:
        prompt = await templates.render([each.for_template() for each in messages], [tool.for_template()] * with_tools)
    except TemplateError:
        return False
    return bool(re.search(".*".join(f"PROBE_{word}" for word in words), prompt, re.DOTALL))


def _marked(value: Any, mark: Callable[[str], str]) -> Any:
    """A format, or a part of one, with the control tokens in its syntax marked."""
    if isinstance(value, CallFormat | Notation) and value is not JSON:
        return replace(value, **{each.name: _marked(getattr(value, each.name), mark) for each in fields(value)})
    if isinstance(value, tuple):
        return tuple(map(mark, value))
    return mark(value) if isinstance(value, str) else value
