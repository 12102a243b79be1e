"""Reads a tool's JSON schema, for the grammar and the parser of its arguments."""

from typing import Any

from lockstep.router.chat.conversation import OfferedTool
from lockstep.router.errors import ToolError
from lockstep.router.text.grammar.references import Schema, properties_of, resolve

TYPES = ("string", "object", "array", "number", "boolean", "null")
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"}
    | {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"}
    | {"unevaluatedProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"}
    | {"additionalItems", "minContains", "maxContains"},
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
}
_GENERAL = {"type", "enum", "const", "$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
_CONSTRAINING = _GENERAL.union(*KEYWORDS.values())
_MOST_STEPS = 200_000


class Parameters:
    def __init__(self, tool: OfferedTool, steps: int = 0) -> None:
        """`steps` have been taken through the other tools of the request, which share one limit."""
        self.tool = tool
        self.root = {**(tool.parameters or {"properties": {}}), "type": "object"}
        self.follows_references = False
        self.merges_one_of = False  # a `oneOf` has been read as an `anyOf`
        self.steps = steps
        self._targets: dict[int, object] = {}

    def target(self, schema: object) -> object:
        """Where it leads, if it is only a reference or a chain of them. Each link is followed once."""
        chain = []
        while id(schema) not in self._targets and (plain := _plain(schema)).keys() == {"$ref"}:
            if (branches := self._branches(plain)) is None:
                break
            self._targets[id(schema)] = False  # if the chain comes back here, no value fits
            chain.append(id(schema))
            [schema] = branches
        end = self._targets.get(id(schema), schema)
        self._targets.update(dict.fromkeys(chain, end))
        return end

    def choices(self, schema: object) -> list[Schema]:
        """The schemas of which a value must fit one, without annotations. Where it can be told, each has one `type`.

        References, unions and lists of types are taken apart, unless other constraints stand beside them.
        """
        found: list[Schema] = []
        waiting: list[tuple[object, Any]] = [(schema, None)]
        seen = set()
        for given, outer_type in waiting:
            self.take_steps(1)
            each = self.target(given)
            if each is False or (id(each), id(outer_type)) in seen:
                continue
            seen.add((id(each), id(outer_type)))
            plain = _plain(each)
            kind = plain.pop("type", outer_type or ("object" if "properties" in plain else None))
            if (branches := self._branches(plain)) is not None:
                waiting += [(branch, kind) for branch in branches]
            elif kind is None:
                found.append(plain)
            else:
                kinds = kind if isinstance(kind, list) else [kind]
                self.take_steps(len(kinds) - 1 if kinds else 0)
                found += [_of_type(plain, name) for name in kinds]
        return found

    def types_of(self, key: str) -> set[str]:
        """Those that an argument may have."""
        self.steps = 0
        objects = self.choices(self.root)
        listed = [properties_of(each)[key] for each in objects if key in properties_of(each)]
        schemas = listed or [each.get("additionalProperties") for each in objects]
        return {kind for schema in schemas for each in self.choices(schema) for kind in _types(each)}

    def take_steps(self, count: int) -> None:
        self.steps += count
        if self.steps > _MOST_STEPS:
            raise self.refusal("the schemas have too many references and unions; simplify them")

    def refusal(self, problem: str) -> ToolError:
        return ToolError(f"tool `{self.tool.name}`: {problem}")

    def _branches(self, schema: Schema) -> list[Any] | None:
        if len(schema) != 1:
            return None
        [(keyword, value)] = schema.items()
        if keyword == "$ref" and (target := resolve(value, self.root)) is not None:
            self.follows_references = True
            return [target]
        if not isinstance(value, list):
            return None
        self.merges_one_of |= keyword == "oneOf"
        union = keyword == "anyOf" or (keyword == "oneOf" and not self.tool.strict)
        return value if union or (keyword == "allOf" and len(value) == 1) else None


def constants_of(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def type_of(value: Any) -> str:
    return {str: "string", dict: "object", list: "array", bool: "boolean", type(None): "null"}.get(
        type(value), "number"
    )


def _plain(schema: object) -> Schema:
    """Without annotations, and without the `uniqueItems` that asks for nothing."""
    if not isinstance(schema, dict):
        return {}
    keys = sorted(_CONSTRAINING & schema.keys())
    return {key: schema[key] for key in keys if key != "uniqueItems" or schema[key]}


def _of_type(schema: Schema, kind: Any) -> Schema:
    relevant = _GENERAL | KEYWORDS.get(str(kind), set())
    return {"type": kind} | {key: value for key, value in schema.items() if key in relevant}


def _types(schema: Schema) -> list[str]:
    if (constants := constants_of(schema)) is not None:
        return list(map(type_of, constants))
    return [str(schema["type"]).replace("integer", "number")] if "type" in schema else list(TYPES)
