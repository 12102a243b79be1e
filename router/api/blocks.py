"""A reply as a list of blocks that open, grow and close. Responses and Messages both stream in that form."""

from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from lockstep.router.chat.events import Arguments, CallStart, Event, Finish, Reasoning
from lockstep.router.chat.reply import Reply, read_replies
from lockstep.router.requests.request import DecodedToken
from lockstep.router.requests.ticket import Ticket


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    tokens: range  # of the generation: those that were read while it was the last block
    call: CallStart | None = None
    parts: list[str] = field(default_factory=list)  # of its text, or of its call's arguments
    cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)


@dataclass
class Opened:
    block: Block


@dataclass
class Grew:
    block: Block
    text: str
    tokens: range


@dataclass
class Closed:
    block: Block


Change = Opened | Grew | Closed


class Blocks:
    def __init__(self, reply: Reply) -> None:
        self.reply = reply
        self.all: list[Block] = []
        self.finish: Finish | None = None
        self._tokens_read = 0
        self._tokens_placed = 0

    async def changes(self, ticket: Ticket) -> AsyncGenerator[Iterator[Change], None]:
        """Those of the tokens at hand. Use each change before taking the next, which alters its block."""
        async for tokens in read_replies(ticket, [self.reply]):
            yield self._read(tokens)

    async def read_all(self, ticket: Ticket) -> None:
        async for changes in self.changes(ticket):
            list(changes)

    def _read(self, tokens: Iterable[tuple[int, DecodedToken, list[Event]]]) -> Iterator[Change]:
        for _, _, events in tokens:
            self._tokens_read += 1
            for event in events:
                if isinstance(event, Finish):
                    if not self.all:  # clients take the first block for granted
                        yield from self._open("text")
                    self.finish, self.all[-1].cut_short = event, event.reason == "length"
                    yield Closed(self.all[-1])
                elif isinstance(event, CallStart):
                    yield from self._open("call", event)
                else:
                    if not isinstance(event, Arguments):
                        kind: Literal["reasoning", "text"] = "reasoning" if isinstance(event, Reasoning) else "text"
                        if not self.all or self.all[-1].kind != kind:
                            yield from self._open(kind)
                    yield self._grow(event.text)

    def _open(self, kind: Literal["reasoning", "text", "call"], call: CallStart | None = None) -> Iterator[Change]:
        if self.all:
            yield Closed(self.all[-1])
            self._tokens_placed = max(self._tokens_placed, self._tokens_read - 1)  # those between are markers
        self.all.append(Block(len(self.all), kind, range(self._tokens_placed, self._tokens_placed), call))
        yield Opened(self.all[-1])

    def _grow(self, text: str) -> Grew:
        block, new = self.all[-1], range(self._tokens_placed, self._tokens_read)
        block.parts.append(text)
        block.tokens, self._tokens_placed = range(block.tokens.start, new.stop), new.stop
        return Grew(block, text, new)
