"""Walks a JSON schema, and follows its references to its own parts."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

COMBINERS = ("allOf", "anyOf", "oneOf")
_HOLD_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_HOLD = {"items", "prefixItems", "additionalItems", "additionalProperties", "contains", "propertyNames", *COMBINERS}
_HOLD |= {"not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}


def properties_of(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def within(schema: object) -> Iterator[Schema]:
    """A schema and all that it holds. Each may be changed before the walk goes on."""
    waiting = [schema]
    for each in waiting:
        if not isinstance(each, dict):
            continue
        yield each
        for keyword, value in each.items():
            if keyword in _HOLD_BY_NAME and isinstance(value, dict):
                waiting += value.values()
            elif keyword in _HOLD:
                waiting += value if isinstance(value, list) else [value]


def resolve(reference: object, root: Any) -> Any:
    """What a `$ref` such as `#/$defs/City` points at, or None if it is of another kind or points at nothing."""
    if not isinstance(reference, str):
        return None
    document, *steps = unquote(reference).split("/")
    target = root if document == "#" else None
    for step in steps:
        if isinstance(target, list) and step.isdecimal() and len(step) < 10 and int(step) < len(target):
            target = target[int(step)]
        else:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def bundle(schema: Schema, root: Schema) -> Schema:
    """A copy of a part of `root` that stands alone: its `$defs` are the parts that its references lead to."""
    names: dict[int, str] = {}
    copies = [_copy(schema, root)]
    for copy in copies:
        for each in within(copy):
            if "$ref" not in each:
                continue
            found = resolve(each["$ref"], root)
            target = root if found is None else found  # an `$anchor` or an `$id` may be anywhere
            if id(target) not in names:
                names[id(target)] = f"d{len(names)}"
                copies.append(_copy(target, root))
            if found is not None:
                each["$ref"] = f"#/$defs/{names[id(target)]}"
    bundled, *definitions = copies
    return bundled | {"$defs": dict(zip(names.values(), definitions, strict=True))} if names else bundled


def _copy(schema: Any, root: Schema) -> Any:
    if schema is root:
        schema = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return json.loads(json.dumps(schema))
