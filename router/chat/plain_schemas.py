"""Tools' schemas in the few forms that every template expects, for one that fails on them as they were sent.

What has no place in those forms moves into a description, so the model still reads it. Grammars use the originals.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lockstep.router.chat.conversation import OfferedTool
from lockstep.router.chat.messages import to_json

_TYPES = ("string", "integer", "number", "boolean", "array", "object")


def with_plain_schema(tool: OfferedTool) -> OfferedTool:
    parameters = _plain({**(tool.parameters or {}), "type": "object"})
    description = " ".join(filter(None, (tool.description, parameters.pop("description"))))
    return replace(tool, description=description, parameters=parameters)


def _plain(schema: Any) -> dict[str, Any]:
    """Has one `type` and a `description`; an array has `items`, and an object `properties` and `required`."""
    rest = dict(schema) if isinstance(schema, Mapping) else {}
    plain: dict[str, Any] = {"type": _type_of(rest)}
    if rest.get("type") == plain["type"]:
        del rest["type"]
    if plain["type"] == "array":
        plain["items"] = _plain(_take(rest, "items", Mapping))
    elif plain["type"] == "object":
        plain["properties"] = {key: _plain(each) for key, each in (_take(rest, "properties", Mapping) or {}).items()}
        plain["required"] = [key for key in _take(rest, "required", list) or () if isinstance(key, str)]
    description = _take(rest, "description", str)
    return plain | {"description": " ".join(filter(None, (description, to_json(rest) if rest else None)))}


def _take(schema: dict[str, Any], keyword: str, kind: type) -> Any:
    return schema.pop(keyword) if isinstance(schema.get(keyword), kind) else None


def _type_of(schema: Mapping[str, Any]) -> str:
    """The first that it names, itself or in a branch."""
    named = schema.get("type")
    branches = schema.get("anyOf") or schema.get("oneOf")
    kinds = list(named) if isinstance(named, list) else [named]
    if isinstance(branches, list):
        kinds += [branch.get("type") for branch in branches if isinstance(branch, Mapping)]
    guess = "object" if "properties" in schema or "$ref" in schema else "array" if "items" in schema else "string"
    return next((kind for kind in kinds if kind in _TYPES), guess)
