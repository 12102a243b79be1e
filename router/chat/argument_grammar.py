"""The grammar of a tool's arguments, in any notation.

llguidance knows only JSON, and an object's keys only in the schema's order, while models write them in any. So objects
and arrays are spelt out here, and llguidance gets the values within.
"""

import json
from typing import Any

from llguidance import regex_to_lark

from lockstep.router.chat.conversation import OfferedTool
from lockstep.router.chat.formats import BARE_KEY_PATTERN, JSON, Notation, write_key, write_value
from lockstep.router.chat.lark import ANYTHING, Lark, either
from lockstep.router.chat.messages import to_json
from lockstep.router.chat.parameters import TYPES, Parameters, constants_of, type_of
from lockstep.router.text.grammar import Grammar
from lockstep.router.text.grammar.counts import loosen_lengths
from lockstep.router.text.grammar.references import Schema, bundle, properties_of

_MOST_UNORDERED_KEYS = 64  # a rule's parameter has a bit for each
_MOST_SPELT_CHOICES = 256  # a wider union is far shorter as a schema
_SHORT_RULE_CHARS = 32
_CHARS_PER_STEP = 32
_MOST_COUNTED = 1 << 20  # items; a larger bound is none
_SPELT_OUT = {
    "object": {"type", "properties", "required", "additionalProperties"},
    "array": {"type", "items", "minItems", "maxItems"},
    "string": {"type", "minLength", "maxLength"},
}
# llguidance would leave these out as well, so they are no reason to hand it an object or an array.
_ONLY_CHECKED = {"uniqueItems", "contains", "minContains", "maxContains", "propertyNames", "not"}
_ONLY_CHECKED |= {"unevaluatedItems", "unevaluatedProperties"}
_PYTHONS = {"boolean": ("True", "False"), "null": ("None",)}  # as templates print them without `tojson`
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY: Schema = {}
FREE_STRINGS = ({"type": "string"}, {"type": "string", "minLength": 1})
_HEX = "[0-9a-fA-F]"
PLAIN_CHARACTER = r'[^"\\\x00-\x1f]'


def unicode_escape(backslash: str) -> str:
    """A regular expression for JSON's `\\uXXXX`, with a surrogate only in a pair."""
    pair = f"[dD][89abAB]{_HEX}{{2}}{backslash}u[dD][c-fC-F]{_HEX}{{2}}"
    return f"{backslash}u([0-9a-ce-fA-CE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|{pair})"


_JSON_CHARACTER = "/" + "|".join([PLAIN_CHARACTER, r'\\["\\\/bfnrt]', unicode_escape(r"\\")]) + "/"


class ArgumentGrammar:
    def __init__(self, lark: Lark, tool: OfferedTool) -> None:
        self._lark = lark
        self._parameters = Parameters(tool, lark.steps)
        self._rules: dict[tuple[object, ...], tuple[str, Schema]] = {}
        self._names: dict[tuple[object, Notation], str] = {}
        self._unwritten: list[tuple[str, object, Notation]] = []  # a queue, since references may form a long chain

    def write(self, notation: Notation) -> str:
        parameters = self._parameters
        choices = [each for each in parameters.choices(parameters.root) if each["type"] == "object"]
        if notation is JSON and len(choices) > _MOST_SPELT_CHOICES:
            arguments = self._json(parameters.root)
        else:
            arguments = self._either([self._object(each, notation, outermost=True) for each in choices])
        for name, schema, its_notation in self._unwritten:
            self._lark.add(f"{name}: {self._union(schema, its_notation)}")
        if parameters.follows_references:
            self._lark.forces_text = False
        self._lark.steps = parameters.steps
        self._lark.relaxed |= parameters.merges_one_of
        return arguments

    def _value(self, schema: object, notation: Notation) -> str:
        """With what follows a value in that notation."""
        schema = self._parameters.target(schema)
        key = (id(schema), notation)
        if key not in self._names:
            self._names[key] = self._lark.new_name()
            self._unwritten.append((self._names[key], schema, notation))
        return self._names[key]

    def _union(self, schema: object, notation: Notation) -> str:
        choices = self._parameters.choices(schema)
        if notation is JSON and len(choices) > _MOST_SPELT_CHOICES:
            return self._json({"anyOf": choices})
        if not notation.quote and len(choices) > _MOST_SPELT_CHOICES and all(map(_is_container, choices)):
            return f"{self._value(schema, JSON)} {self._lark.spell(notation.after_value)}"
        return self._either([self._shared_choice(each, notation) for each in choices])

    def _shared_choice(self, schema: Schema, notation: Notation) -> str:
        """Many unions may lead to one definition, which is written once. It is known by the identity of its values."""
        key = (notation, *((keyword, id(value)) for keyword, value in schema.items()))
        if key not in self._rules:
            rule = self._choice(schema, notation)
            # The schema is kept, so that no id is used again.
            self._rules[key] = self._lark.rule(rule) if len(rule) > _SHORT_RULE_CHARS else rule, schema
        return self._rules[key][0]

    def _choice(self, schema: Schema, notation: Notation) -> str:
        lark, kind = self._lark, schema.get("type")
        inner = notation if notation.quote else JSON
        constants = constants_of(schema)
        if notation is JSON and schema in FREE_STRINGS:
            return self._json_string(schema, '"', _JSON_CHARACTER)
        if notation is JSON and schema and (constants is not None or kind not in ("object", "array")):
            return self._json(schema)
        if constants is not None:
            mistyped = kind and any(type_of(each) != str(kind).replace("integer", "number") for each in constants)
            lark.relaxed |= bool(mistyped) or len(schema.keys() - {"type"}) > 1
            value = self._either([self._constant(each, notation) for each in constants])
        elif kind is None:
            self._leave_unenforced(schema, set())
            return either(self._choice({"type": each}, notation) for each in TYPES)
        elif kind == "string":
            return self._string(schema, notation)
        elif kind == "object":
            value = self._object(schema, inner)
        elif kind == "array":
            value = self._array(schema, inner)
        else:
            value = self._scalar(schema)
        return f"{value} {lark.spell(notation.after_value)}"

    def _scalar(self, schema: Schema) -> str:
        return either([self._json(schema), *map(to_json, _PYTHONS.get(str(schema["type"]), ()))])

    def _object(self, schema: Schema, notation: Notation, outermost: bool = False) -> str:
        lark, properties = self._lark, properties_of(schema)
        listed = schema.get("required")
        required = list(dict.fromkeys(map(str, listed))) if isinstance(listed, list) else []
        keys = [key for key in dict.fromkeys([*required, *properties]) if properties.get(key) is not False]
        if notation is JSON and (self._needs_llguidance(schema, "object") or len(keys) > _MOST_UNORDERED_KEYS):
            return self._json(schema)
        self._leave_unenforced(schema, _SPELT_OUT["object"])
        closed = (properties or (outermost and "properties" in schema)) and "patternProperties" not in schema
        others = schema.get("additionalProperties", False if closed else _ANY)

        def member(key: str, value: object) -> str:
            before, after = lark.spell(notation.before_key), lark.spell(notation.after_key)
            return f"{lark.spell(notation.indent)} {before} {key} {after} {self._value(value, notation)}"

        members = [member(self._key(key, notation), properties.get(key, others or _ANY)) for key in keys]
        other = "" if others is False else member(self._other_key([*properties, *required], notation), others)
        needed = len(set(required).intersection(keys))
        body = self._members(members, needed, other, lark.spell(notation.separator))
        return f"{lark.spell(notation.opening)} {body} {lark.spell(notation.indent)} {lark.spell(notation.closing)}"

    def _members(self, members: list[str], required: int, other: str, separator: str) -> str:
        """In any order: each of the first `required` members once, the rest once at most, and `other` at will."""
        lark, optional = self._lark, "" if required else "?"
        if len(members) > _MOST_UNORDERED_KEYS:
            self._leave_unenforced({"required": True} if required else {}, set())
            members, other = [], lark.rule(either([*members, other] if other else members))
        if not members:
            return other and f"({other} ({separator} {other})*)?"
        if len(members) == 1 and not other:
            return f"({members[0]}){optional}"
        one, more = lark.new_name(), lark.new_name()
        options = [f"{member} {more}::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(members)]
        lark.add(f"{one}::_: " + " | ".join([*options, f"{other} {more}::_"] if other else options))
        any_left = "" if other else f" %if not(is_ones([0:{len(members)}]))"
        lark.add(
            f'{more}::_: {separator} {one}::_{any_left} | ""' + (f" %if is_ones([0:{required}])" if required else "")
        )
        return f"({one}::0x0){optional}"

    def _key(self, key: str, notation: Notation) -> str:
        return to_json(key) if write_key(key, notation) == key else self._constant(key, notation)

    def _other_key(self, listed: list[str], notation: Notation) -> str:
        pattern = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/' if notation is JSON else f"/{BARE_KEY_PATTERN}/"
        taken = either(to_json(write_key(key, notation)) for key in listed)
        return self._lark.terminal(f"{pattern} & ~{taken}" if taken else pattern)

    def _array(self, schema: Schema, notation: Notation) -> str:
        items = schema.get("items", _ANY)
        if notation is JSON and (self._needs_llguidance(schema, "array") or not isinstance(items, dict)):
            return self._json(schema)
        self._leave_unenforced(schema, _SPELT_OUT["array"])
        least, most = self._bounds(schema, "minItems", "maxItems")
        if most == 0 or items is False:
            return '"[" "]"'
        if least > 1:
            self._lark.forces_text = False
        indent = self._lark.spell(notation.indent)
        item = f"{indent} {self._value(_ANY if 'prefixItems' in schema else items, notation)}"
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f"({self._lark.spell(notation.separator)} {item}){count}"
        return f'"[" ({item} {more}){"" if least else "?"} {indent} "]"'

    def _string(self, schema: Schema, notation: Notation) -> str:
        """Not JSON's, so it has no escapes, and cannot hold what ends it."""
        schema = dict(schema)
        self._lark.relaxed |= loosen_lengths(schema)
        pattern = str(schema.get("pattern", ""))
        anchored = self._parameters.tool.strict and pattern.startswith("^") and pattern.endswith("$")
        self._leave_unenforced(schema, _SPELT_OUT["string"] | ({"pattern"} if anchored else set()))
        lark, ends = self._lark, (notation.quote,) if notation.quote else notation.after_value
        opening = lark.spell((notation.quote,))
        least, most = self._bounds(schema, "minLength", "maxLength")
        if not least and most is None and not anchored:
            return (
                self._confirmed(notation)
                if notation.confirming
                else f"{opening} {lark.free_text(ends[-1]).up_to(ends[-1])}"
            )
        ending = [ends[0], *(ends[-1] + each for each in notation.confirming)] if notation.confirming else ends[-1:]
        length = f"/(?s:.{{{max(least, 1)},{'' if most is None else max(most, 1)}}})/"
        if anchored:
            length = f"/(?s:.{{{least},{'' if most is None else most}}})/ & /{regex_to_lark(pattern[1:-1], '')}/"
        text = lark.terminal(f"{length} & ~({ANYTHING} {lark.texts(ending)} {ANYTHING})")
        text += "" if least or anchored else "?"
        return f"{opening} {lark.spell(ends[:1], lead='' if most == 0 else text)}"

    def _confirmed(self, notation: Notation) -> str:
        """A string. Its usual end always ends it, and its short end only where what follows confirms that."""
        lark, usual, short = self._lark, notation.after_value[0], notation.after_value[-1]
        first, later = lark.free_text(short), lark.free_text(short, not_starting=lark.texts(notation.confirming))
        going_on = f"{first.up_to_unless(short, usual)} ({later.up_to_unless(short, usual)})*"
        return lark.rule(f"{first.up_to(usual)} | {going_on} ({later.up_to(usual)})?")

    def _json_string(self, schema: Schema, quote: str, character: str) -> str:
        """One of `FREE_STRINGS`. llguidance's own would hold no tag's token, such as `<think>`."""
        lark, quote, tags = self._lark, to_json(quote), self._lark.tags.in_text()
        run = lark.terminal(f"{lark.terminal(character)}+")
        plain = lark.terminal(f"{quote} {run}{'' if 'minLength' in schema else '?'} {quote}")
        first, last = lark.terminal(f"{quote} {run}?"), lark.terminal(f"{run}? {quote}")
        return lark.rule(f"{plain} | {first} {tags} ({run}? {tags})* {last}") if tags else plain

    def _constant(self, value: Any, notation: Notation) -> str:
        written = write_value(value, notation, inner=True)
        if notation is JSON or not notation.quote:
            return to_json(written)
        texts = (to_json(text) if text else "" for text in written.split(notation.quote))
        return f" {self._lark.spell((notation.quote,))} ".join(texts)

    def _json(self, schema: Schema) -> str:
        source = json.dumps(bundle(schema, self._parameters.root) | {"x-guidance": _SPACING}, separators=(",", ":"))
        self._parameters.take_steps(len(source) // _CHARS_PER_STEP)  # a part that is there already adds no characters
        return self._lark.part(Grammar("json_schema", source, self._parameters.tool.strict, fragment=True))

    def _needs_llguidance(self, schema: Schema, kind: str) -> bool:
        left = schema.keys() - _SPELT_OUT[kind]
        return bool(left if self._parameters.tool.strict else left - _ONLY_CHECKED)

    def _bounds(self, schema: Schema, least_key: str, most_key: str) -> tuple[int, int | None]:
        least, most = schema.get(least_key, 0), schema.get(most_key, _MOST_COUNTED)
        numbers = isinstance(least, int | float) and isinstance(most, int | float)
        if not (numbers and 0 <= least <= min(most, _MOST_COUNTED)):
            raise self._parameters.refusal(f"no value fits its `{least_key}` and `{most_key}`")
        return int(least), int(most) if most < _MOST_COUNTED else None

    def _either(self, options: list[str]) -> str:
        if not options:
            raise self._parameters.refusal("a part of its schema allows no value")
        return either(options)

    def _leave_unenforced(self, schema: Schema, enforced: set[str]) -> None:
        left = sorted(schema.keys() - enforced)
        self._lark.relaxed |= bool(left)
        if self._parameters.tool.strict and left:
            raise self._parameters.refusal(
                f"`{left[0]}` cannot be enforced in this model's call syntax; remove it, or turn `strict` off"
            )


def _is_container(schema: Schema) -> bool:
    return schema.get("type") in ("object", "array")
