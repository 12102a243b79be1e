"""Puts a grammar into llguidance's Lark form. This runs in a helper process."""

import json
import re

from llguidance import regex_to_lark

from lockstep.router.limits import MAX_JSON_WHITESPACE

_MAX_FORCED_CHARS = 32 << 10
_LEAST_COUNT = re.compile(r'(?:\{|"min(?:Items|Length|Properties)":)\s*(\d+)')
_UNCOUNTABLE = re.compile(r'"\$ref"|\(\?[a-zA-Z-]*x')  # references multiply, and flag x lets a count hold spaces


def translate(kind: str, source: str) -> str:
    source.encode()  # refuses lone surrogates
    if kind == "regex":
        grammar = f"start: /{regex_to_lark(source, '')}/"
    elif kind == "json_schema":
        grammar = f"start: %json {_bounded_schema(source)}"
    else:
        grammar = source
    if _may_force_long_text(grammar):
        grammar += '\n%llguidance {"no_forcing": true}'
    return grammar


def _bounded_schema(source: str) -> str:
    schema = json.loads(source)
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    _imply_objects(schema)
    whitespace = {"whitespace_pattern": rf"[\x20\x0A\x0D\x09]{{1,{MAX_JSON_WHITESPACE}}}"}
    options = schema.get("x-guidance", {})
    if isinstance(options, dict) and options.get("whitespace_flexible", True):
        schema["x-guidance"] = whitespace | options
    return json.dumps(schema, allow_nan=False)


def _imply_objects(schema: object) -> None:
    """Strictly, `properties` without a `type` lets any string or number pass. TGI and its users mean an object."""
    if not isinstance(schema, dict):
        return
    if "properties" in schema:
        schema.setdefault("type", "object")
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            parts = list(value.values())
        elif keyword in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            parts = value if isinstance(value, list) else [value]
        else:
            continue
        for part in parts:
            _imply_objects(part)


def _may_force_long_text(grammar: str) -> bool:
    """Where only one text can follow, llguidance writes it all out, so as to allow only its usual tokens.

    That suits a model best, but `(a{1000}){1000}` would take the router 200 MB. A grammar that might do the like allows
    any tokens that spell the text instead.
    """
    longest = float(len(grammar))
    for count in _LEAST_COUNT.findall(grammar):
        longest = min(longest * max(float(count), 1), 2 * _MAX_FORCED_CHARS)
    return longest > _MAX_FORCED_CHARS or bool(_UNCOUNTABLE.search(grammar))
