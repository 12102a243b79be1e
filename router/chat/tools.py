"""Tools and messages, as every chat API hands them in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# As transformers' templates take it: `role`, `content` as a string, and perhaps `name`, `reasoning_content`,
# `tool_call_id`, and `tool_calls` of the form {"id", "type": "function", "function": {"name", "arguments": an object}}.
ChatMessage = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class OfferedTool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON schema
    strict: bool = False  # refuse a schema that cannot be enforced in full

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}
