"""Writes a grammar in llguidance's Lark. Each method gives an expression, to be put into further rules."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby

from lockstep.router.chat.formats import NAME, Spellings, around_dropped
from lockstep.router.chat.messages import to_json
from lockstep.router.errors import ToolError
from lockstep.router.limits import MAX_GRAMMAR_CHARS
from lockstep.router.text.grammar import Grammar, ThoughtBudget
from lockstep.router.text.tokenizer import Tokenizer

ANYTHING = "/(?s:.*)/"
_TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


class Tags:
    """A tokenizer's added tokens. To llguidance they are no text, so a grammar names each by its id."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.ids = {text: token_id for token_id, text in tokenizer.added_tokens.items()}
        self.padding = '" "?' if tokenizer.pads_first_word else ""  # may begin a reply, and is not part of it
        self._ordinary = sorted(tokenizer.tag_ids - tokenizer.special_ids)
        self._in_text: dict[Spellings, str] = {}

    def split(self, syntax: str) -> list[str | int]:
        """Its tokens, and the texts between them."""
        pieces: list[str | int] = []
        for are_tokens, run in groupby(filter(None, _TAG.split(syntax)), self.ids.__contains__):
            texts = list(run)
            pieces += [self.ids[tag] for tag in texts] if are_tokens else ["".join(texts)]
        return pieces

    def ids_in(self, syntax: Spellings) -> frozenset[int]:
        return frozenset(piece for each in syntax for piece in self.split(each) if isinstance(piece, int))

    def in_text(self, *but: str) -> str:
        """Any that free text may hold, as a Lark token range; empty if there is none."""
        if but not in self._in_text:
            excluded = {piece for syntax in but for piece in self.split(syntax)[:1]}
            ids = [token_id for token_id in self._ordinary if token_id not in excluded]
            runs = [[each for _, each in run] for _, run in groupby(enumerate(ids), lambda pair: pair[1] - pair[0])]
            self._in_text[but] = f"<[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>" if ids else ""
        return self._in_text[but]


class Lark:
    """llguidance's lexer takes the longest match and never goes back. So where one text may begin like another, as a
    spelt marker does like free text, it must be one terminal from its first character on."""

    def __init__(self, tags: Tags) -> None:
        # llguidance may write out what alone can follow. Repetitions within repetitions could make that of any length.
        self.forces_text = True
        self.relaxed = False  # it allows more than the schemas that it is written from
        self.steps = 0  # taken through those schemas
        self.tags = tags
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._rules: dict[str, str] = {}
        self._parts: dict[Grammar, str] = {}
        self._count = self._chars = 0

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def add(self, line: str) -> None:
        self._lines.append(line)
        self.spend(len(line))

    def spend(self, chars: int) -> None:
        self._chars += chars
        if self._chars > MAX_GRAMMAR_CHARS:
            raise ToolError(f"the schemas make a grammar of over {MAX_GRAMMAR_CHARS} characters; offer fewer tools")

    def terminal(self, expression: str) -> str:
        if expression not in self._names:
            self._names[expression] = self.new_name().upper()
            self.add(f"{self._names[expression]}: {expression}")
        return self._names[expression]

    def rule(self, expression: str) -> str:
        if expression not in self._rules:
            self._rules[expression] = self.new_name()
            self.add(f"{self._rules[expression]}: {expression}")
        return self._rules[expression]

    def part(self, grammar: Grammar) -> str:
        if grammar not in self._parts:
            self._parts[grammar] = f"@part{len(self._parts)}"
            self.spend(grammar.chars)
        return self._parts[grammar]

    def spell(self, spellings: Spellings, name: str = "", lead: str = "") -> str:
        """Any of the spellings, with `name` filled in. `lead` is a terminal expression that precedes them."""
        split = [self.tags.split(spelling) for spelling in spellings if spelling]
        plain = [pieces[0] for pieces in split if len(pieces) == 1 and isinstance(pieces[0], str)]
        options = [self.terminal(f"{lead} {self.texts(plain, name)}".lstrip())] if plain else []
        for pieces in split:
            if len(pieces) > 1 or isinstance(pieces[0], int):
                items = [f"<[{piece}]>" if isinstance(piece, int) else self._text(piece, name) for piece in pieces]
                if lead:
                    joined = isinstance(pieces[0], str)
                    items[0] = self.terminal(f"{lead} {items[0]}") if joined else f"{lead} {items[0]}"
                options.append(" ".join(items))
        return either(options) + ("?" if options and "" in spellings else "")

    def texts(self, spellings: Iterable[str], name: str = "") -> str:
        """Any of them as a terminal expression. What surrounds the name is written once for all tools."""
        options: list[str] = []
        endings: dict[str, list[str]] = {}
        for spelling in spellings:
            start, _, end = spelling.partition(NAME)
            if start and end:
                endings.setdefault(start, []).append(self._text(end, name))
            else:
                options.append(self._text(spelling, name))
        starts: dict[str, list[str]] = {}
        for start, ends in endings.items():
            starts.setdefault(self.terminal(either(ends)), []).append(to_json(start))
        named = (f"{self.terminal(either(each))} {to_json(name)} {end}" for end, each in starts.items())
        return either([*options, *named])

    def free_text(self, *markers: str, not_starting: str = "", no_tags: Spellings = ()) -> "FreeText":
        """Text without the markers. `not_starting` is a terminal expression."""
        unmarked = f" & ~({ANYTHING} {self.texts(markers)} {ANYTHING})" if markers else ""
        run = self.terminal(f"/(?s:.+)/{unmarked}")
        first = self.terminal(f"{run} & ~({not_starting} {ANYTHING})") if not_starting else run
        return FreeText(self, first, run, self.tags.in_text(*markers, *no_tags))

    def finish(self, start: str, budget: ThoughtBudget | None) -> Grammar:
        options = [] if self.forces_text else ['%llguidance {"no_forcing": true}']
        source = "\n".join([f"start: {start}", *self._lines, *options])
        return Grammar("lark", source, parts=tuple(self._parts), budget=budget, relaxed=self.relaxed)

    def _text(self, piece: str | int, name: str) -> str:
        before, dropped, after = around_dropped(str(piece))
        before, after = (text and to_json(text.replace(NAME, name)) for text in (before, after))
        return self.terminal(f"{before} {self.terminal(f'/{dropped}/')} {after}".strip()) if dropped else before


@dataclass(frozen=True)
class FreeText:
    """Runs of text with tags between them. No run follows another, or a marker could be spelt across the two."""

    lark: Lark
    first_run: str
    run: str
    tags: str

    def whole(self) -> str:
        return self._ending(lambda run: f"{run}?")

    def up_to(self, marker: str) -> str:
        """With the marker, as its token or spelt out."""
        lark = self.lark
        return self._ending(
            lambda run: either([lark.spell((marker,), lead=f"{run}?"), lark.terminal(f"{run}? {lark.texts([marker])}")])
        )

    def up_to_unless(self, marker: str, longer: str) -> str:
        """With a marker that is no token, where that is not the end of `longer`."""
        ended = f"{to_json(marker)}) & ~({ANYTHING} {to_json(longer)})"
        return self._ending(lambda run: self.lark.terminal(f"({run}? {ended}"))

    def _ending(self, last: Callable[[str], str]) -> str:
        if not self.tags:
            return last(self.first_run)
        tagged = f"({self.run}? {self.tags})* {last(self.run)}"
        if self.first_run != self.run:
            tagged = f"{last(self.first_run)} | {self.first_run}? {self.tags} {tagged}"
        return self.lark.rule(tagged)


def either(options: Iterable[str]) -> str:
    listed = " | ".join(dict.fromkeys(options))
    return listed and f"({listed})"
