"""The form of an answer and of its thought, which a request sets and its items may change."""

from typing import Literal

from pydantic import Field

from lockstep.router.http.bodies import Body, JsonObject, optional


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = Field(description="What the text must be.")
    name: str | None = optional("Echoed.")
    description: str | None = optional("Echoed. The model does not see the format.")
    json_schema: JsonObject | None = optional("A JSON schema.", alias="schema")
    strict: bool | None = optional("Refuse a schema with keywords that cannot be enforced.")


class TextOptions(Body):
    format: TextFormat | None = optional("Structured output.")
    verbosity: str | None = optional("For templates that take it.")


class ReasoningOptions(Body):
    effort: str | None = optional("For the template. `none` asks for no thought.")
