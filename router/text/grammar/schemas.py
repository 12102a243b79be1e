"""Reads a JSON schema as its author meant it, and leaves out what llguidance would refuse. This runs in a helper."""

import json
from collections import Counter

from llguidance import LLMatcher

from lockstep.router.limits import MAX_JSON_WHITESPACE
from lockstep.router.text.grammar.counts import loosen_lengths
from lockstep.router.text.grammar.references import COMBINERS, Schema, properties_of, resolve, within

_ASK_FOR_MORE_KEYS = {"additionalProperties", "patternProperties", "propertyNames", "minProperties"}
_CONDITIONAL = ("then", "else")
_DEPENDENT = ("dependentSchemas", "dependentRequired", "dependencies")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# llguidance knows these keywords, but not every value of them: a look-ahead, say, or the least int64.
_MAY_FAIL = ("pattern", "format", "patternProperties", *_BOUNDS)
# And these it follows only nearly: it allows February 29 of any year, and counts a repeated key twice.
_NEARLY = {"format", "minProperties"}


def fit_schema(schema: object, strict: bool) -> bool:
    """Changes the schema in place, and tells whether the grammar may now allow more than it did. Raises ValueError."""
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    everything, relaxed = list(within(schema)), False
    for each in everything:
        if "properties" in each:
            # Strictly, this lets any string or number pass. TGI and its users mean an object.
            each.setdefault("type", "object")
        relaxed |= loosen_lengths(each) or bool(each.keys() & _NEARLY)
        for keyword in _MAY_FAIL:
            if keyword in each and not _is_enforceable(each, keyword):
                _leave_out(each, keyword, strict)
                relaxed = True
    _close_objects(everything, schema)
    if isinstance(options := schema.get("x-guidance", {}), dict):
        defaults: Schema = {"lenient": not strict, "coerce_one_of": not strict}
        if options.get("whitespace_flexible", True):
            defaults["whitespace_pattern"] = rf"[\x20\x0A\x0D\x09]{{1,{MAX_JSON_WHITESPACE}}}"
        schema["x-guidance"] = defaults | options
    return relaxed


def _is_enforceable(schema: Schema, keyword: str) -> bool:
    value = schema[keyword]
    if keyword == "patternProperties":
        alone = {"type": "object", keyword: dict.fromkeys(value, True) if isinstance(value, dict) else value}
    elif keyword in _BOUNDS:
        alone = {"type": "integer" if schema.get("type") == "integer" else "number", keyword: value}
    else:
        alone = {"type": "string", keyword: value}
    return not LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": alone}]}))


def _leave_out(schema: Schema, keyword: str, strict: bool) -> None:
    if strict:
        shown = json.dumps(schema[keyword])[:200]
        raise ValueError(f"`{keyword}`: {shown} cannot be enforced; remove it, or turn `strict` off")
    del schema[keyword]
    if keyword == "patternProperties":
        schema["additionalProperties"] = True


def _close_objects(everything: list[Schema], root: Schema) -> None:
    """An object gets only the keys that it lists. JSON Schema's default is any, and then a model invents them for ever.

    Schemas that describe one object together are closed by the outermost, to the keys of them all.
    """
    groups = [_describing(each, root) for each in everything if _combines(each)]
    shared = {id(member) for _, *members in groups for member in members}
    for group in groups:
        listings = [properties_of(each) for each in group]
        counts = Counter(key for listing in listings for key in listing)
        twice = [value for listing in listings for key, value in listing.items() if counts[key] > 1]
        shared |= {id(each) for value in twice for part in within(value) for each in _describing(part, root)}
    for group in [*groups, *([each] for each in everything if not _combines(each))]:
        head, listed = group[0], [key for each in group for key in properties_of(each)]
        if id(head) in shared or not listed or any(each.keys() & _ASK_FOR_MORE_KEYS for each in group):
            continue
        required = [key for each in group if isinstance(each.get("required"), list) for key in each["required"]]
        required += [key for each in group for keys in _dependents(each) if isinstance(keys, list) for key in keys]
        if isinstance(properties := head.setdefault("properties", {}), dict):
            properties |= {key: True for key in (*listed, *map(str, required)) if key not in properties}
            head["additionalProperties"] = False


def _combines(schema: Schema) -> bool:
    """Whether several schemas must hold at once. A plain choice, or a plain reference, is only ever one."""
    several = isinstance(schema.get("allOf"), list) and len(schema["allOf"]) > 1
    return several or len(schema.keys() & {"properties", "$ref", *COMBINERS, *_CONDITIONAL, *_DEPENDENT}) > 1


def _dependents(schema: Schema) -> list[object]:
    """The schemas, and the lists of keys, that some key of an object brings with it."""
    return [each for key in _DEPENDENT if isinstance(schema.get(key), dict) for each in schema[key].values()]


def _describing(schema: Schema, root: Schema) -> list[Schema]:
    """The schema, and then all others that describe the same value."""
    found, seen = [schema], {id(schema)}
    for each in found:
        branches = [branch for key in COMBINERS if isinstance(each.get(key), list) for branch in each[key]]
        for other in (resolve(each.get("$ref"), root), *branches, *map(each.get, _CONDITIONAL), *_dependents(each)):
            if isinstance(other, dict) and id(other) not in seen:
                seen.add(id(other))
                found.append(other)
    return found
