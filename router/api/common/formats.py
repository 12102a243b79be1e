"""The ways to ask for structured output, and the grammar that each means."""

import json
from contextlib import suppress
from typing import Literal, Self

from pydantic import Field, model_validator

from lockstep.router.errors import InvalidRequest, RequestError
from lockstep.router.http.bodies import Body, Items, JsonObject, optional, parse_json
from lockstep.router.text.grammar import Grammar


def schema_grammar(schema: str | JsonObject | None, strict: bool | None = None) -> Grammar:
    """No schema means any object."""
    source = {"type": "object"} if schema is None else schema
    return Grammar("json_schema", source if isinstance(source, str) else json.dumps(source), bool(strict))


class NamedSchema(Body):
    json_schema: JsonObject = Field(alias="schema", description="A JSON schema.")
    strict: bool | None = optional("Refuse a schema with keywords that cannot be enforced.")


class ResponseFormat(Body):
    """OpenAI's `text`, `json_object` and `json_schema`, and TGI's `{type, value}`."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"] = Field(description="What the text must be.")
    json_schema: NamedSchema | None = optional("The schema, as OpenAI's clients send it.")
    value: str | JsonObject | None = optional("The schema or the pattern, as TGI's clients send it.")
    bare_schema: JsonObject | None = optional("The schema, as llama.cpp's clients send it.", alias="schema")

    @model_validator(mode="after")
    def _has_its_source(self) -> Self:
        if self.type == "regex" and not isinstance(self.value, str):
            raise ValueError("type `regex` needs the pattern as a string in `value`")
        if self.type == "json_schema" and not self.has_source:
            raise ValueError("type `json_schema` needs `json_schema.schema`")
        return self

    @property
    def has_source(self) -> bool:
        return self.type != "text" and (self.value, self.json_schema, self.bare_schema) != (None, None, None)

    def grammar(self) -> Grammar | None:
        if self.type == "text":
            return None
        if self.type == "regex":
            return Grammar("regex", str(self.value))
        if self.type == "json_schema" and isinstance(self.value, dict) and "schema" in self.value:
            return schema_grammar(self.value["schema"], self.value.get("strict") is True)
        if self.value is None and self.json_schema:
            return schema_grammar(self.json_schema.json_schema, self.json_schema.strict)
        return schema_grammar(self.bare_schema if self.value is None else self.value)


class StructuredOutputs(Body):
    """vLLM's form. Set one of the first five."""

    json_schema: str | JsonObject | None = optional("JSON that fits this schema.", alias="json")
    json_object: bool | None = optional("Any JSON object.")
    regex: str | None = optional("A full match of this pattern.")
    choice: Items[str] | None = optional("One of these strings.")
    grammar: str | None = optional("A text of this grammar, in Lark or GBNF.")
    disable_any_whitespace: bool | None = optional("JSON has a space after each comma and colon, and no other.")
    whitespace_pattern: str | None = optional("A regex for what may stand between two tokens of JSON.")

    def grammars(self) -> list[Grammar]:
        found = []
        if self.json_schema or self.json_object:
            found.append(schema_grammar(self._spaced(self.json_schema or {"type": "object"})))
        if self.regex:
            found.append(Grammar("regex", self.regex))
        if self.choice:
            found.append(Grammar("regex", "|".join(map(_literal, self.choice))))
        if self.grammar:
            found.append(Grammar("lark", self.grammar))
        return found

    def _spaced(self, schema: str | JsonObject) -> str | JsonObject:
        options: JsonObject
        if self.disable_any_whitespace:
            options = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        elif self.whitespace_pattern:
            options = {"whitespace_pattern": self.whitespace_pattern}
        else:
            return schema
        if isinstance(schema, str):
            with suppress(RequestError, TypeError):  # the grammar's own check says what is wrong with it
                schema = {**parse_json(schema.encode())}
        return schema if isinstance(schema, str) else {**schema, "x-guidance": options}


class FormatFields(Body):
    response_format: ResponseFormat | None = optional("Holds the text to JSON, a JSON schema or a regex.")
    json_schema: str | JsonObject | None = optional("A schema, for a request that has no other.")
    structured_outputs: StructuredOutputs | None = optional("As in vLLM.")
    guided_json: str | JsonObject | None = optional("As `structured_outputs.json`.")
    guided_regex: str | None = optional("As `structured_outputs.regex`.")
    guided_choice: Items[str] | None = optional("As `structured_outputs.choice`.")
    guided_grammar: str | None = optional("As `structured_outputs.grammar`.")
    guided_whitespace_pattern: str | None = optional("As `structured_outputs.whitespace_pattern`.")

    def grammar(self) -> Grammar | None:
        """A request may name one. Beside it, a plain `json_object` adds nothing."""
        guided = StructuredOutputs.model_construct(
            json=self.guided_json,
            regex=self.guided_regex,
            choice=self.guided_choice,
            grammar=self.guided_grammar,
            whitespace_pattern=self.guided_whitespace_pattern,
        )
        named = guided.grammars() + (self.structured_outputs.grammars() if self.structured_outputs else [])
        stated = self.response_format.grammar() if self.response_format else None
        if stated and self.response_format and self.response_format.has_source:
            named.append(stated)
        if len(named) > 1:
            raise InvalidRequest(
                "set only one format, of all in `response_format`, `structured_outputs` and `guided_*`"
            )
        if not named and (schema := self.json_schema):
            return schema_grammar(schema.get("schema", schema) if isinstance(schema, dict) else schema)
        return named[0] if named else stated


def _literal(text: str) -> str:
    """As a regex. Python's own escapes are not all valid in llguidance's dialect."""
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)
