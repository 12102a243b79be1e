"""Structured output: regular expressions, JSON schemas and Lark grammars."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ThoughtBudget:
    """After so many tokens of a thought, only its closing tag is allowed."""

    tokens: int
    opening: str  # empty where the prompt has opened the thought
    closing: str


@dataclass(frozen=True)
class Grammar:
    kind: Literal["regex", "json_schema", "lark"]  # "lark" takes GBNF too
    source: str
    strict: bool = False  # refuse a JSON schema that cannot be enforced in full
    parts: tuple["Grammar", ...] = ()  # which a Lark source names `@part0`, `@part1` and so on
    budget: ThoughtBudget | None = None

    @property
    def chars(self) -> int:
        return len(self.source) + sum(part.chars for part in self.parts)
