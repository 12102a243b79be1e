"""Structured output: regular expressions, JSON schemas and Lark grammars."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Grammar:
    kind: Literal["regex", "json_schema", "lark"]
    source: str
    strict: bool = False  # refuse a JSON schema that cannot be enforced in full
