"""Structured output: regular expressions, JSON schemas and Lark grammars."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True)
class ThoughtBudget:
    """After so many tokens of a thought, only its closing tag is allowed."""

    tokens: int
    opening: str  # empty where the prompt has opened the thought
    closing: str
    # A call inside the thought is not broken off.
    call_starts: tuple[str, ...] = ()
    call_end: str = ""


@dataclass(frozen=True)
class JsonValue:
    """A part of a reply, and the schema that it must fit."""

    name: str  # for an error
    schema: str
    text: str


@dataclass(frozen=True)
class Grammar:
    kind: Literal["regex", "json_schema", "lark"]  # "lark" takes GBNF too
    source: str
    strict: bool = False  # refuse a JSON schema that cannot be enforced in full
    parts: tuple["Grammar", ...] = ()  # which a Lark source names `@part0`, `@part1` and so on
    budget: ThoughtBudget | None = None
    relaxed: bool = False  # it was written from schemas, and allows more than they do
    fragment: bool = False  # of a tool's schema, which is what a call is checked against
    # Finds the JSON in a text of a Lark grammar that was written from schemas.
    reader: Callable[[str], list[JsonValue]] | None = field(default=None, compare=False)

    @property
    def chars(self) -> int:
        return len(self.source) + sum(part.chars for part in self.parts)

    def for_helper(self) -> "Grammar":
        """Without what only the router uses."""
        return replace(self, budget=None, reader=None)

    def values_in(self, text: str) -> list[JsonValue]:
        if self.kind == "json_schema":
            return [JsonValue("the reply", self.source, text)]
        return self.reader(text) if self.reader else []
