"""What describes a way of writing thoughts and calls. A grammar, a parser and a writer follow from it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.router.chat.messages import Call, to_json

Spellings = tuple[str, ...]  # the ways to write one thing, the usual way first

# These stand, in a spelling, for the tool's name, and for an id or a number of the model's own, which is dropped.
NAME, ID, NUMBER = "{name}", "{id}", "{number}"
ID_PATTERN = "[A-Za-z0-9]{9}"
_DROPPED = {ID: ID_PATTERN, NUMBER: "[0-9]{1,6}"}
KEYWORD_PATTERN = r"""[^\s,:=<>(){}\[\]"']+"""
BARE_KEY_PATTERN = r"[^\s,:<>{}\[\]]+( [^\s,:<>{}\[\]]+)*"


@dataclass(frozen=True)
class ThoughtTags:
    opening: str
    closing: str
    then: str = ""  # follows the closing tag


@dataclass(frozen=True, kw_only=True)
class Notation:
    """How arguments are written. The defaults are JSON's, spaced as by the templates' `tojson` or not at all.

    Free whitespace would let a weak model pad without end.
    """

    opening: Spellings = ("{",)
    before_key: Spellings = ("",)
    after_key: Spellings = (": ", ":")
    after_value: Spellings = ("",)
    # The last `after_value` may also stand inside a string, so it ends one only if one of these comes next.
    confirming: Spellings = ()
    separator: Spellings = (", ", ",")
    closing: Spellings = ("}",)
    indent: Spellings = ("",)  # before a key, an item or a closing bracket
    quote: str = '"'  # any other has no escapes, and is not put around plain keys. With none, inner values are JSON
    python: bool = False  # they are a call's keyword arguments, whose values are Python's literals or JSON's


JSON = Notation()


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A reply is `thought + text + marker + before + CALL + between + CALL ... + after`.

    A CALL is `head + arguments + tail`, or `unnamed_head + arguments + late_name + tail`.
    """

    signs: Spellings  # a template that holds all of these uses this format
    marker: str
    needs_token: bool = (
        False  # the signs count only if the marker is a token. A distilled model may have just the signs
    )
    # Each stands in its place, or a lone one starts a head that lacks it. They are text unless a call follows.
    loose_markers: Spellings = ()
    before: Spellings = ("",)
    head: Spellings = (f'{{"name": "{NAME}", "arguments": ',)
    unnamed_head: Spellings = ()
    late_name: Spellings = ()
    arguments: Notation = JSON
    encoded_arguments: bool = False  # they may also be written as a JSON string that holds their JSON
    tail: Spellings = ("}",)
    between: Spellings = ()  # none: a reply has one call at most
    after: Spellings = ("",)
    end_tag: str = ""  # what closes the marker. With one, a reply may end with calls inside its thought
    never_mentioned: bool = False  # the marker starts a call in a thought too, whatever follows it
    marker_optional: bool = False  # where no text precedes the calls
    before_text: Spellings = ()
    thought: ThoughtTags | None = None
    one_call_a_message: bool = False  # in a history
    short_ids: bool = False  # the template refuses a call id that is not of ID_PATTERN
    history_id: str = ""  # the model copies the ids of earlier calls, so they must be spelt like this

    @property
    def shares_marker(self) -> bool:
        """One marker stands before all of a reply's calls."""
        return bool(self.between) and self.marker not in self.between[0]

    @property
    def tagged_ends(self) -> Spellings:
        """Those of `after` that can end calls inside a thought."""
        return tuple(each for each in self.after if each.endswith(self.end_tag))

    def spell_name(self, name: str) -> str:
        return to_json(name)[1:-1] if f'"{NAME}"' in self.head[0] else name

    def heads_after(self, marker: str, heads: Spellings) -> Spellings:
        """What is left of them, or comes up to their end, once `marker` or a loose one has been written."""
        if self.head[0].startswith(marker):
            return tuple(head.removeprefix(marker) for head in heads)
        return tuple(before + head for before in self.before for head in heads)

    def write(self, calls: Sequence[Call]) -> str:
        written = [
            self.head[0].replace(NUMBER, str(number)).replace(NAME, self.spell_name(call.name))
            + write_value(call.arguments, self.arguments)
            + self.tail[0]
            for number, call in enumerate(calls)
        ]
        between = self.between[0] if self.between else self.marker
        return ("" if self.marker_optional else self.marker + self.before[0]) + between.join(written) + self.after[0]


def around_dropped(spelling: str) -> tuple[str, str, str]:
    """What precedes the model's own id or number, a regular expression for that, and what follows it."""
    for place, expression in _DROPPED.items():
        before, found, after = spelling.partition(place)
        if found:
            return before, expression, after
    return spelling, "", ""


def write_key(key: str, notation: Notation) -> str:
    plain = KEYWORD_PATTERN if notation.python else BARE_KEY_PATTERN
    bare = notation is not JSON and (not notation.quote or re.fullmatch(plain, key))
    return key if bare else write_value(key, notation, inner=True)


def write_value(value: Any, notation: Notation, inner: bool = False) -> str:
    if inner and notation.python:
        return str(value) if value is None or isinstance(value, bool) else to_json(value)
    if notation is JSON or (inner and not notation.quote and not isinstance(value, str)):
        return to_json(value)
    if isinstance(value, str):
        return notation.quote + value + notation.quote
    separator = notation.separator[0]
    if isinstance(value, list):
        return f"[{separator.join(write_value(item, notation, True) for item in value)}]"
    if not isinstance(value, dict):
        return to_json(value)
    before, after, end = notation.before_key[0], notation.after_key[0], notation.after_value[0]
    members = (
        f"{before}{write_key(key, notation)}{after}{write_value(item, notation, True)}{end}"
        for key, item in value.items()
    )
    return notation.opening[0] + separator.join(members) + notation.closing[0]
