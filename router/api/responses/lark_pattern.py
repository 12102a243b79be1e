"""A custom tool's Lark grammar as one regex.

The model writes the tool's input as a string argument, escaped in whichever way its call format has. A regex can be
held to under any escaping, and a grammar cannot.
"""

import json
import re
from collections.abc import Iterator

_MOST_NESTED = 64
_MOST_GROWTH = 64  # each use of a rule is a copy of it

_INT, _LETTER = "[0-9]+", "[A-Za-z]"
_DECIMAL, _EXPONENT = rf"(?:{_INT}\.[0-9]*|\.{_INT})", f"[eE][+-]?{_INT}"
_FLOAT = f"(?:{_INT}{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": _INT,
    "SIGNED_INT": f"[+-]?{_INT}",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|{_INT}",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|{_INT})",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": _LETTER,
    "WORD": f"{_LETTER}+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_TOKEN = re.compile(
    rf"""(?P<blank>[ \t\r]++|(?://|\#)[^\n]*+)
    |(?P<head>\n[ \t]*+[?!]?(?P<defined>\w++)(?:\.-?\d++)?[ \t]*+:)
    |(?P<range>(?P<first>{_STRING})\.\.(?P<last>{_STRING}))
    |(?P<string>(?P<quoted>{_STRING})(?P<any_case>i\b)?)
    |(?P<regex>/(?P<source>(?:[^/\\\n]|\\.)++)/(?P<flags>[ims]*+))
    |(?P<count>[~{{][ ]*+(?P<least>\d++)(?P<more>(?:\.\.|,)[ ]*+(?P<most>\d*+))?}}?)
    |(?P<imports>%import[ ]++common(?:\.(?P<one>\w++)(?:[ ]*+->[ ]*+(?P<alias>\w++))?|[ ]*+\((?P<many>[\w, ]++)\)))
    |(?P<ignore>%ignore\b)
    |(?P<label>->[ ]*+\w++|\n)
    |(?P<name>\w++)
    |(?P<operator>[()\[\]|?*+])
    |(?P<other>.)""",
    re.VERBOSE,
)
_OPERATORS = {"(": "(?:", "[": "(?:", "]": ")?"}
_IGNORED = "%IGNORE"


def lark_pattern(grammar: str) -> str:
    """Raises ValueError."""
    return _Rules(grammar).whole()


class _Rules:
    def __init__(self, grammar: str) -> None:
        self._bodies: dict[str, list[re.Match[str]]] = {}
        self._patterns: dict[str, str] = {}
        self._ignored = ""
        self._chars_left = _MOST_GROWTH * len(grammar)
        body: list[re.Match[str]] = []
        for token in _TOKEN.finditer(f"\n{grammar}"):
            if token.lastgroup == "other":
                raise ValueError(f"cannot read the grammar at {grammar[token.start() - 1 :][:30]!r}")
            if token.lastgroup == "head":
                body = self._bodies[token["defined"]] = []
            elif token.lastgroup == "ignore":
                body = self._bodies.setdefault(_IGNORED, [])
                body += _TOKEN.finditer("|" if body else "")
            elif token.lastgroup == "imports":
                for name in set((token["one"] or token["many"]).replace(",", " ").split()) & _COMMON.keys():
                    self._patterns[token["alias"] or name] = _COMMON[name]
            elif token.lastgroup not in ("blank", "label"):
                body.append(token)

    def whole(self) -> str:
        if _IGNORED in self._bodies:
            self._ignored = f"(?:{self._pattern(_IGNORED, ())})*"
        return f"{self._ignored}(?:{self._pattern('start', ())})"

    def _pattern(self, name: str, users: tuple[str, ...]) -> str:
        if name in users or len(users) > _MOST_NESTED:
            raise ValueError(f"the rule `{name[:60]}` is recursive; write its repetition with `*` or `+`")
        if name not in self._patterns:
            if name not in self._bodies:
                raise ValueError(f"the grammar does not define `{name[:60]}`")
            pieces = []
            for piece in self._pieces(name, (*users, name)):
                pieces.append(piece)
                self._chars_left -= len(piece)
                if self._chars_left < 0:
                    raise ValueError("the grammar is too long once its rules are written out; simplify it")
            self._patterns[name] = "".join(pieces)
        return self._patterns[name]

    def _pieces(self, name: str, users: tuple[str, ...]) -> Iterator[str]:
        for token in self._bodies[name]:
            if token.lastgroup == "operator":
                yield _OPERATORS.get(token[0], token[0])
            elif token.lastgroup == "count":
                yield f"{{{token['least']}{',' + token['most'] if token['more'] else ''}}}"
            else:
                pattern = self._pattern(token[0], users) if token.lastgroup == "name" else _literal(token)
                # What is ignored may follow each terminal of a rule, but may not stand inside a terminal.
                spaced = self._ignored and not name.isupper() and (token.lastgroup != "name" or token[0].isupper())
                yield f"(?:(?:{pattern}){self._ignored})" if spaced else f"(?:{pattern})"


def _literal(token: re.Match[str]) -> str:
    if token.lastgroup == "range":
        return f"[{_escaped(token['first'])}-{_escaped(token['last'])}]"
    if token.lastgroup == "string":
        pattern, flags = _escaped(token["quoted"]), token["any_case"]
    else:
        pattern, flags = token["source"], token["flags"]
    return f"(?{flags}:{pattern})" if flags else pattern


def _escaped(quoted: str) -> str:
    """Python's own escapes are not all valid in llguidance's dialect."""
    return re.sub(r"[\\.+*?()|\[\]{}^$\x00-\x1f-]", lambda char: rf"\x{ord(char[0]):02x}", json.loads(quoted))
