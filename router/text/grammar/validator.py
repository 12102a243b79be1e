"""Checks finished JSON against its whole schema, with jsonschema-rs. This runs in a helper process."""

import json
import re
from decimal import Decimal
from typing import Any

from jsonschema_rs import Draft202012Validator, ValidationError

from lockstep.router.text.grammar.counts import count_by_length
from lockstep.router.text.grammar.references import Schema, within

_META_SCHEMA = {"$ref": "https://json-schema.org/draft/2020-12/schema"}  # the library holds a copy
_SHOWN_CHARS = 200
# Usual in JavaScript's or Python's patterns, and refused by the library.
_RESPELT = {r"\0": r"\x00", r"\A": "^", r"\Z": "$", r"\z": "$", "[^]": r"[\s\S]"}
_RESPELT |= {rf"\{name}-": rf"\{name}\-" for name in "dDsSwW"}
_PATTERN_PIECE = re.compile(r"\\[dDsSwW]-|\\.|\[\^]")


def validator_of(source: str) -> Draft202012Validator:
    """Raises ValueError. Nothing is ever fetched."""
    schema = json.loads(source)
    for each in within(schema):
        _modernize(each)
        count_by_length(each)
        if isinstance(each.get("pattern"), str):
            each["pattern"] = _respell(each["pattern"])
        if isinstance(each.get("patternProperties"), dict):
            each["patternProperties"] = {_respell(key): value for key, value in each["patternProperties"].items()}
    try:
        return _build(schema)
    except ValidationError:
        _drop_malformed(schema)
    try:
        return _build(schema)
    except ValidationError as error:
        place = _pointer(error.instance_path)
        raise ValueError(f"the schema cannot be checked{place and f' at `{place}`'}: {_shown(error.message)}") from None


def misfit(source: str, text: str) -> str | None:
    """The first keyword that the text breaks, and how."""
    try:
        value = json.loads(text, parse_float=Decimal)
    except ValueError:
        return "it is not complete JSON"
    try:
        validator_of(source).validate(value)
    except ValidationError as error:
        keyword, place = _pointer(error.schema_path[-1:])[1:], _pointer(error.instance_path)
        return f"it breaks `{keyword}`{place and f' at `{place}`'}: {_shown(error.message)}"
    return None


def _build(schema: Schema) -> Draft202012Validator:
    return Draft202012Validator(schema, validate_formats=True, offline=True)


def _modernize(schema: Schema) -> None:
    """Like llguidance, this reads the spellings of older drafts whatever `$schema` says."""
    schema.pop("$schema", None)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.pop("additionalItems", True)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if schema.get(exclusive) is True and bound in schema:
            schema[exclusive] = schema.pop(bound)


def _respell(pattern: str) -> str:
    return _PATTERN_PIECE.sub(lambda piece: _RESPELT.get(piece[0], piece[0]), pattern)


def _drop_malformed(schema: Schema) -> None:
    """Real schemas hold the likes of `"description": null` and `"required": true`, which rule out no value."""
    paths = {
        tuple(error.instance_path) for error in Draft202012Validator(_META_SCHEMA, offline=True).iter_errors(schema)
    }
    for *steps, last in sorted(filter(None, paths), key=len, reverse=True):
        holder: Any = schema
        for step in steps:
            holder = holder[step if isinstance(holder, list) else str(step)]
        if isinstance(holder, list):
            holder[int(last)] = True
        else:
            del holder[str(last)]


def _pointer(path: list[str | int]) -> str:
    return _shown("".join(f"/{step}" for step in path))


def _shown(text: str) -> str:
    """A message begins with the value, which may be long, and ends with the rule."""
    half = _SHOWN_CHARS // 2
    return text if len(text) <= _SHOWN_CHARS else f"{text[:half]} ... {text[-half:]}"
