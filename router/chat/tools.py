"""A tool, as every chat API hands it in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class OfferedTool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON schema
    strict: bool = False  # refuse a schema that cannot be enforced in full

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}
