"""Arguments written as in a Python call, `(city="Paris", days=[1, None])`: the grammar, and how they are read.

Templates mix Python's literals with JSON's, so a value may be either.
"""

import codecs
import json
import re
from typing import Any

from lockstep.router.chat.argument_grammar import FREE_STRINGS, ArgumentGrammar, unicode_escape
from lockstep.router.chat.argument_parser import FROM_PYTHON
from lockstep.router.chat.formats import KEYWORD_PATTERN, Notation, write_key
from lockstep.router.chat.lark import either
from lockstep.router.chat.messages import to_json
from lockstep.router.chat.scanner import Give, Reading, Scanner
from lockstep.router.text.grammar.references import Schema

_DICT = Notation()
_QUOTES = "\"'"
_ESCAPE = r"\\[^ux]|\\x[0-9a-fA-F]{2}|" + unicode_escape(r"\\")
_ONE_ESCAPE = re.compile(_ESCAPE)
_PIECES = {quote: re.compile(rf"(?:[^{quote}\\]+|{_ESCAPE})+|{quote}") for quote in _QUOTES}
_WORD = re.compile(r"([^,=)}\]]+)(?=([,=)}\]]))")
_AS_JSON = {"(": "{", ")": "}", "=": ": ", ":": ": ", ",": ", ", " ": ""} | {mark: mark for mark in "{}[]"}


class PythonGrammar(ArgumentGrammar):
    def _object(self, schema: Schema, notation: Notation, outermost: bool = False) -> str:
        return super()._object(schema, notation if outermost else _DICT, outermost)

    def _key(self, key: str, notation: Notation) -> str:
        return self._constant(key, notation) if notation is _DICT else to_json(write_key(key, notation))

    def _other_key(self, listed: list[str], notation: Notation) -> str:
        quoted = either(rf"/{quote}[^{quote}\\\x00-\x1f]*{quote}/" for quote in _QUOTES)
        taken = either(self._key(key, notation) for key in listed)
        return self._lark.terminal(
            (quoted if notation is _DICT else f"/{KEYWORD_PATTERN}/") + (taken and f" & ~{taken}")
        )

    def _constant(self, value: Any, notation: Notation) -> str:
        spellings = [to_json(value)]
        if isinstance(value, str):
            spellings.append("'" + to_json(value)[1:-1].replace(r"\"", '"').replace("'", r"\'") + "'")
        elif value is None or isinstance(value, bool):
            spellings.append(str(value))
        return either(map(to_json, spellings))

    def _string(self, schema: Schema, notation: Notation) -> str:
        """One with further constraints is JSON's, since llguidance enforces them only there."""
        if schema not in FREE_STRINGS:
            return self._json(schema)
        return either(self._json_string(schema, quote, rf"/[^{quote}\\]|{_ESCAPE}/") for quote in _QUOTES)


def read_python(scanner: Scanner, give: Give) -> Reading[None]:
    while True:
        yield from scanner.some()
        if scanner.unread[0] in _QUOTES:
            yield from _read_string(scanner, give)
        elif scanner.unread[0] in _AS_JSON:
            if written := _AS_JSON[mark := scanner.take(1)]:
                give(written)
            if mark == ")":
                return
        else:
            word, follower = (yield from scanner.match(_WORD)).groups()
            give(to_json(word) if follower == "=" else FROM_PYTHON.get(word, word))


def _read_string(scanner: Scanner, give: Give) -> Reading[None]:
    quote = scanner.take(1)
    give('"')
    while (piece := (yield from scanner.match(_PIECES[quote]))[0]) != quote:
        give(to_json(_ONE_ESCAPE.sub(_unescaped, piece))[1:-1])
    give('"')


def _unescaped(escape: re.Match[str]) -> str:
    """As in Python, a backslash that escapes nothing stays."""
    if escape[0][1] in "'x":
        return codecs.decode(escape[0], "unicode_escape")
    return json.loads(f'"{escape[0]}"') if escape[0][1] in '"\\/bfnrtu' else escape[0]
