"""Control tokens frame turns, thoughts and calls. Only a chat template may write them; a client's text stays text.

A template may cut, join and trim what a client sent, so no search of that text could find every spelling. We mark our
own instead: a character that no valid text holds goes before each control token in the template, and whatever comes
out without one is text.
"""

import json
import re
from array import array
from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate
from typing import Any, Self

from lockstep.router.errors import InvalidRequest

# Both are lone surrogates.
MARK = "\udbfe"
NAME_MARK = "\udbff"  # before a bare bracket, as in `'<|' + role + '|>'`: only some names may follow
MARKS = re.compile(f"([{MARK}{NAME_MARK}])")

ROLES = ("system", "developer", "user", "assistant", "model", "tool", "function", "ipython", "observation")
_TAG = re.compile(r"\s*[^\w\s].*[^\w\s]\s*")
_FRAMING_WORD = re.compile(rf"[|｜]|(?<![a-z])(think|turn|arg|{'|'.join(ROLES)})s?(?![a-z])", re.IGNORECASE)
_HTML = re.compile(
    r"</?([abipsu]|h[1-6r]|t[dhr]|[ou]l|li|br|em|su[bp]|div|img|pre|body|code|html|span|table|t(head|body|foot)"
    r"|strong|caption|blockquote) ?/?>"
)


class Prompt(str):
    """A rendered conversation. Its control tokens are at `starts[i]:stops[i]`, and all the rest is text."""

    starts: "array[int]"
    stops: "array[int]"

    def __new__(cls, text: str, starts: Iterable[int] = (), stops: Iterable[int] = ()) -> Self:
        prompt = super().__new__(cls, text)
        prompt.starts, prompt.stops = array("I", starts), array("I", stops)
        return prompt

    def __str__(self) -> str:
        return self  # a plain copy would be read as a raw prompt

    def __sizeof__(self) -> int:
        return super().__sizeof__() + self.starts.__sizeof__() + self.stops.__sizeof__()


class ControlTokens:
    def __init__(self, spellings: Iterable[str] = ()) -> None:
        self.spellings = frozenset(spellings)
        self._firsts = {token[0] for token in self.spellings}
        self._sizes = sorted(set(map(len, self.spellings)), reverse=True)

    def at(self, text: str, position: int) -> str:
        """The longest that starts there; empty if none does."""
        for size in self._sizes:
            if (token := text[position : position + size]) in self.spellings:
                return token
        return ""

    def mark(self, own: str) -> str:
        """For short texts of ours or of the model's files, never a client's."""
        parts, position = [], 0
        while position < len(own):
            token = self.at(own, position) if own[position] in self._firsts else ""
            parts.append(MARK + token if token else own[position])
            position += len(token) or 1
        return "".join(parts)

    def extended(self, prompt: Prompt, marked: str) -> Prompt:
        first, *pieces = marked.split(MARK)
        starts = list(accumulate(map(len, pieces), initial=len(prompt) + len(first)))[:-1]
        stops = [start + len(self.at(piece, 0)) for start, piece in zip(starts, pieces, strict=True)]
        return Prompt("".join((prompt, first, *pieces)), [*prompt.starts, *starts], [*prompt.stops, *stops])


def find_control_tokens(added: Mapping[str, bool], templates: Collection[str]) -> ControlTokens:
    """`added` tells of each added token whether it is special. Many a tag that frames a turn or a call is not."""

    def frames(token: str) -> bool:
        if not _TAG.fullmatch(token) or not re.search(r"[^\W_]|\|.+\|", token) or _HTML.fullmatch(token):
            return False
        return bool(_FRAMING_WORD.search(token)) or any(token in source for source in templates)

    return ControlTokens(token for token, special in added.items() if token.strip() and (special or frames(token)))


def check_unmarked(sent: Any) -> None:
    """For all that a client sent, before any text of ours joins it. JSON's escapes can spell a lone surrogate."""
    try:
        text = json.dumps(sent, ensure_ascii=False, check_circular=False, default=repr)
    except RecursionError:
        raise InvalidRequest("the conversation is nested too deeply") from None
    if MARK in text or NAME_MARK in text:
        raise InvalidRequest("the conversation is not valid Unicode: it has a lone surrogate")
