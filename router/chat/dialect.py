"""What a model's templates tell of it: how it writes, and which histories they can render."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any, Self

from lockstep.router.chat.formats import JSON, CallFormat, Notation
from lockstep.router.chat.known_formats import (
    CALL_FORMATS,
    GENERIC,
    find_call_format,
    find_thought_tags,
    find_unread_format,
)
from lockstep.router.chat.lark import Tags
from lockstep.router.chat.probes import EFFORTS, Ability, Prober
from lockstep.router.text.chat_templates import ChatTemplates
from lockstep.router.text.tokenizer import Tokenizer


class Dialect:
    def __init__(
        self,
        templates: ChatTemplates,
        tokenizer: Tokenizer,
        call_format: str | None,
        lacks: Mapping[bool, set[Ability]],
        efforts: tuple[str, ...],
    ) -> None:
        described = (templates.response_template, templates.source(with_tools=True) or "")
        self.tags = Tags(tokenizer)
        found = find_call_format(*described, added_tokens=self.tags.ids)
        self.format = CALL_FORMATS[call_format] if call_format else found
        self.unread_format = find_unread_format(*described) if found is GENERIC and not call_format else None
        self.thought = find_thought_tags(self.format, *described, templates.source() or "")
        self.mark = templates.control.mark  # for text of ours, whose control tokens are meant
        self.write_calls = _marked(self.format, self.mark).write
        self.lists_tools = templates.uses_tools
        self.needs_lesson = self.format is GENERIC or not self.lists_tools
        self._lacks = lacks  # by whether tools are offered
        self._efforts = efforts

    @classmethod
    async def probe(cls, templates: ChatTemplates, tokenizer: Tokenizer, call_format: str | None = None) -> Self:
        await templates.find_content_form()
        lacks = {with_tools: await Prober(templates, with_tools).lacks() for with_tools in (False, True)}
        return cls(templates, tokenizer, call_format, lacks, await Prober(templates, with_tools=False).efforts())

    def can(self, ability: Ability, with_tools: bool) -> bool:
        return ability not in self._lacks[with_tools]

    def nearest_effort(self, effort: str) -> str | None:
        """Of those that the template takes, and the higher of two. Thinking is never turned off unasked."""
        if effort in self._efforts or effort not in EFFORTS:
            return effort
        thinking = [each for each in reversed(self._efforts) if each != "none"]
        return min(thinking, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)), default=None)


def _marked(value: Any, mark: Callable[[str], str]) -> Any:
    """A format, or a part of one, with the control tokens in its syntax marked."""
    if isinstance(value, CallFormat | Notation) and value is not JSON:
        return replace(value, **{each.name: _marked(getattr(value, each.name), mark) for each in fields(value)})
    if isinstance(value, tuple):
        return tuple(map(mark, value))
    return mark(value) if isinstance(value, str) else value
