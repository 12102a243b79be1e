"""Reads a call's arguments in any notation, and gives them out as JSON while they arrive."""

import json
import re

from lockstep.router.chat.conversation import OfferedTool
from lockstep.router.chat.formats import JSON, Notation, Spellings, around_dropped
from lockstep.router.chat.messages import to_json
from lockstep.router.chat.parameters import Parameters, type_of
from lockstep.router.chat.scanner import Give, Reading, Scanner

FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}
_WORD = re.compile(r"([^,:{}\[\]]+)(?=([,:}\]]))")


def pattern(spellings: Spellings) -> str:
    parts = map(around_dropped, sorted(spellings, key=len, reverse=True))
    options = (re.escape(before) + dropped + re.escape(after) for before, dropped, after in parts)
    return f"(?:{'|'.join(options)})"


def read_arguments(scanner: Scanner, notation: Notation, tool: OfferedTool, give: Give) -> Reading[None]:
    """Returns only once they are whole."""
    if notation is JSON:
        return read_json(scanner, give)
    if notation.quote:
        return _read_quoted(scanner, notation, give)
    return _read_tagged(scanner, notation, Parameters(tool), give)


def read_json(scanner: Scanner, give: Give) -> Reading[None]:
    depth, in_string, escaped = 0, False, False
    while True:
        yield from scanner.some()
        for count, char in enumerate(scanner.unread, start=1):
            if escaped:
                escaped = False
            elif char == '"':
                in_string = not in_string
            elif in_string:
                escaped = char == "\\"
            elif char in "{}[]":
                depth += 1 if char in "{[" else -1
                if depth == 0:
                    give(scanner.take(count))
                    return
        give(scanner.take(len(scanner.unread)))


def _read_quoted(scanner: Scanner, notation: Notation, give: Give) -> Reading[None]:
    """Like JSON, but with bare keys, and strings between other quotes."""
    depth, quote = 0, notation.quote
    while True:
        yield from scanner.some()
        if scanner.unread[0] in ",:{}[]":
            mark = scanner.take(1)
            give(f"{mark} " if mark in ",:" else mark)
            depth += (mark == "{") - (mark == "}")
            if depth == 0:
                return
        elif (yield from scanner.peek([quote])):
            scanner.take(len(quote))
            yield from _read_string(scanner, notation, give)
        else:
            word, follower = (yield from scanner.match(_WORD)).groups()
            give(to_json(word) if follower == ":" else FROM_PYTHON.get(word, word))


def _read_tagged(scanner: Scanner, notation: Notation, parameters: Parameters, give: Give) -> Reading[None]:
    """Each value stands bare between tags, so only the schema tells whether `12` is a string."""
    key_or_end = f"{pattern(notation.before_key)}(.*?){pattern(notation.after_key)}|{pattern(notation.closing)}"
    separator = ""
    give("{")
    while (key := (yield from scanner.match(re.compile(key_or_end, re.DOTALL)))[1]) is not None:
        give(f"{separator}{to_json(key)}: ")
        separator, types = ", ", parameters.types_of(key)
        if types == {"string"}:
            yield from _read_string(scanner, notation, give)
        elif "string" not in types and (yield from scanner.peek("{[")):
            yield from read_json(scanner, give)
            yield from scanner.match(re.compile(pattern(notation.after_value)))
        else:
            pieces: list[str] = []
            yield from _read_whole(scanner, notation, pieces.append)
            give(_as_json("".join(pieces), types))
    give("}")


def _read_string(scanner: Scanner, notation: Notation, give: Give) -> Reading[None]:
    give('"')
    yield from _read_whole(scanner, notation, lambda text: give(to_json(text)[1:-1]))
    give('"')


def _read_whole(scanner: Scanner, notation: Notation, give: Give) -> Reading[None]:
    ends = (notation.quote,) if notation.quote else notation.after_value
    while not (yield from scanner.until(ends, give, only_before={ends[-1]: notation.confirming or ("",)})):
        yield


def _as_json(text: str, types: set[str]) -> str:
    candidate = FROM_PYTHON.get(text, text)
    try:
        value = json.loads(candidate)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return to_json(text) if "string" in types else candidate
    return candidate if type_of(value) in types - {"string"} else to_json(text)
