"""A conversation as every chat API hands it in."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.router.chat.messages import Message


@dataclass(frozen=True, kw_only=True)
class OfferedTool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON schema
    strict: bool = False  # refuse a schema that cannot be enforced in full

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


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
