"""Keeps large counts of characters out of llguidance's lexer, which needs new states for each that it counts."""

import re
from typing import NamedTuple

from lockstep.router.limits import MAX_LEXED_CHARS
from lockstep.router.text.grammar.references import Schema

_PIECE_CHARS = 256
_CHARACTER = r"\.|\\[dDsSwW]|\\[pP]\{\w+\}|\[\^?(?:[^\[\]\\]|\\.)+\]"
_RUN = re.compile(rf"(\^?)({_CHARACTER})\{{([0-9]{{1,9}})(,([0-9]{{0,9}}))?\}}(\$?)")


class Run(NamedTuple):
    """A regex that is one class of characters with a count, such as `[a-z ]{1,50000}`."""

    character: str
    least: int
    most: int | None
    anchored: bool


def long_run(pattern: object) -> Run | None:
    found = _RUN.fullmatch(pattern) if isinstance(pattern, str) else None
    if not found:
        return None
    start, character, least, comma, most, end = found.groups()
    run = Run(character, int(least), int(most) if most else None if comma else int(least), bool(start and end))
    largest = run.least if run.most is None else run.most
    return run if run.least <= largest and largest > MAX_LEXED_CHARS else None


def in_pieces(character: str, least: int, most: int | None) -> str:
    """The same run as a Lark rule, in which the parser counts pieces. `character` is escaped for Lark."""

    def piece(fewest: int, chars: int) -> str:
        return f"/(?:{character}){{{fewest},{chars}}}/" if chars else ""

    def pieces(fewest: int, count: int) -> str:
        return f"{piece(_PIECE_CHARS, _PIECE_CHARS)}{{{fewest},{count}}}" if count else ""

    def up_to(chars: int) -> str:
        return f"{piece(1, chars)}?" if chars else ""

    count, rest = divmod(least, _PIECE_CHARS)
    needed = f"{pieces(count, count)} {piece(rest, rest)}"
    if most is None:
        return f"{needed} /(?:{character})+/?"
    count, rest = divmod(most - least, _PIECE_CHARS)
    if not count:
        return f"{needed} {up_to(rest)}"
    return f"{needed} ({pieces(0, count - 1)} {up_to(_PIECE_CHARS - 1)} | {pieces(count, count)} {up_to(rest)})"


def count_by_length(schema: Schema) -> None:
    """Moves a large count from a string's `pattern` to the bounds on its length, which mean the same."""
    run = long_run(schema.get("pattern"))
    least, most = schema.get("minLength", 0), schema.get("maxLength", run and run.most)
    if run and run.anchored and isinstance(least, int) and isinstance(most, int | None):
        schema |= {"pattern": f"^{run.character}*$", "minLength": max(least, run.least)}
        if most is not None:
            schema["maxLength"] = most if run.most is None else min(most, run.most)


def loosen_lengths(schema: Schema) -> bool:
    """Leaves a string's large bounds to the check of the finished reply. Tells whether there were any."""
    count_by_length(schema)
    least, most = schema.get("minLength", 0), schema.get("maxLength", float("inf"))
    if not (isinstance(least, int | float) and isinstance(most, int | float) and least <= most):
        return False  # as it is, it gets refused
    long_most = "maxLength" in schema and most > MAX_LEXED_CHARS
    if long_most:
        del schema["maxLength"]
    if least > MAX_LEXED_CHARS:
        schema["minLength"] = MAX_LEXED_CHARS
    return long_most or least > MAX_LEXED_CHARS
