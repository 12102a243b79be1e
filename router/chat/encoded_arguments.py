"""Arguments that a model writes as a JSON string, which holds their JSON: the grammar, and how they are read."""

import json
import re
from typing import Any

from lockstep.router.chat.argument_grammar import FREE_STRINGS, PLAIN_CHARACTER, ArgumentGrammar, unicode_escape
from lockstep.router.chat.formats import Notation
from lockstep.router.chat.lark import either
from lockstep.router.chat.messages import to_json
from lockstep.router.chat.scanner import Give, Reading, Scanner
from lockstep.router.text.grammar.counts import loosen_lengths
from lockstep.router.text.grammar.references import Schema

_ENCODED = Notation(indent=("", *(r"\n" + "  " * depth for depth in range(9))), quote=r"\"")
_QUOTE = to_json(_ENCODED.quote)
_INNER_ESCAPE = r'\\\\(\\["\\]|[\/bfnrt])|' + unicode_escape(r"\\\\")
_OUTER_ESCAPE = "/" + unicode_escape(r"\\") + r"/ & ~/\\u00[0-7]./"  # not of ASCII, which might be JSON's syntax
_CHARACTER = f"/{PLAIN_CHARACTER}|{_INNER_ESCAPE}/ | ({_OUTER_ESCAPE})"
_PIECE = re.compile(r'(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB]).{4}|\\u[dD][89abAB].{8})+|"')


class EncodedGrammar(ArgumentGrammar):
    """Not for a strict tool, since it enforces less of a schema than plain JSON's grammar does."""

    def write_string(self) -> str:
        quote = to_json('"')
        return f"{quote} {self.write(_ENCODED)} {quote}"

    def _scalar(self, schema: Schema) -> str:
        return self._json(schema)

    def _key(self, key: str, notation: Notation) -> str:
        return self._constant(key, notation)

    def _other_key(self, listed: list[str], notation: Notation) -> str:
        taken = either(self._key(key, notation) for key in listed)
        return self._lark.terminal(f"({_QUOTE} /{PLAIN_CHARACTER}*/ {_QUOTE})" + (taken and f" & ~{taken}"))

    def _constant(self, value: Any, notation: Notation) -> str:
        return to_json(to_json(to_json(value))[1:-1])

    def _string(self, schema: Schema, notation: Notation) -> str:
        if schema in FREE_STRINGS:
            return self._json_string(schema, notation.quote, _CHARACTER)
        lark, schema = self._lark, dict(schema)
        lark.relaxed |= loosen_lengths(schema)
        self._leave_unenforced(schema, {"type", "minLength", "maxLength"})
        least, most = self._bounds(schema, "minLength", "maxLength")
        text = "" if most == 0 else f"{lark.terminal(_CHARACTER)}{{{least},{'' if most is None else most}}}"
        return lark.terminal(f"{_QUOTE} {text} {_QUOTE}")


def read_encoded(scanner: Scanner, give: Give) -> Reading[None]:
    """From the opening quote on."""
    scanner.take(1)
    while (piece := (yield from scanner.match(_PIECE))[0]) != '"':
        give(json.loads(f'"{piece}"'))
