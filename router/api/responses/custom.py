"""Custom tools, whose input is one text. Templates know only functions, so each becomes one with a string argument."""

import json
import re
from typing import Literal, Self

from pydantic import Field, model_validator

from lockstep.router.api.common.sampling import Name
from lockstep.router.api.responses.lark_pattern import lark_pattern
from lockstep.router.chat.conversation import OfferedTool
from lockstep.router.errors import ToolError
from lockstep.router.http.bodies import Body, optional

ARGUMENT = "input"
_BEFORE_VALUE = re.compile(r'[^:]*:\s*"')
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]|\\[^u]|\\ud[89ab]..\\u....|\\u(?!d[89ab])....)*+', re.IGNORECASE)


class InputFormat(Body):
    type: Literal["text", "grammar"] = Field(description="`text` is any.")
    syntax: Literal["lark", "regex"] | None = optional("Of `definition`. No Lark rule may be recursive.")
    definition: str | None = optional("The model sees it, and is held to it.")

    @model_validator(mode="after")
    def _has_its_grammar(self) -> Self:
        if self.type == "grammar" and not (self.syntax and self.definition):
            raise ValueError("type `grammar` needs `syntax` and `definition`")
        return self


class CustomTool(Body):
    type: Literal["custom"] = Field(description="A tool that the client runs on a text.")
    name: Name = Field(description="Unique among the tools.")
    description: str | None = optional("Tells the model what the tool is for.")
    format: InputFormat | None = optional("What the text must be.")

    @property
    def grammar(self) -> str:
        return self.format.definition or "" if self.format and self.format.type == "grammar" else ""

    def offered(self, prefix: str = "") -> OfferedTool:
        text = {"type": "string", "description": "The tool's whole input, as raw text."}
        if self.format and self.grammar:
            try:
                pattern = lark_pattern(self.grammar) if self.format.syntax == "lark" else _unanchored(self.grammar)
            except ValueError as error:
                raise ToolError(f"the `format` of tool `{self.name}`: {error}") from None
            text["description"] += f" It follows this {self.format.syntax} grammar:\n{self.grammar.strip()}"
            text["pattern"] = f"^(?:{pattern})$"
        parameters = {"type": "object", "properties": {ARGUMENT: text}, "required": [ARGUMENT]}
        return OfferedTool(name=prefix + self.name, description=self.description, parameters=parameters, strict=True)


def _unanchored(pattern: str) -> str:
    return re.sub(r"^\^|(?<!\\)\$\Z", "", pattern)


class InputReader:
    """Takes a custom call's input out of its JSON arguments, while they arrive."""

    def __init__(self) -> None:
        self._unread = ""
        self._in_value = False

    def read(self, arguments: str) -> str:
        self._unread += arguments
        if not self._in_value and (opening := _BEFORE_VALUE.match(self._unread)):
            self._in_value, self._unread = True, self._unread[opening.end() :]
        if not (self._in_value and (whole := _WHOLE_CHARACTERS.match(self._unread))):
            return ""
        self._unread = self._unread[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False)).encode(errors="replace").decode()
