"""Starts the replies to a conversation, and reads their tokens as events."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate

from lockstep.router.chat.answer_stops import AnswerStops
from lockstep.router.chat.conversation import Conversation
from lockstep.router.chat.dialect import Dialect
from lockstep.router.chat.events import Event, Finish, Text
from lockstep.router.chat.image_parts import ImageParts
from lockstep.router.chat.prompter import Prompter
from lockstep.router.chat.reply_parser import ReplyParser
from lockstep.router.chat.shape import ReplyShape
from lockstep.router.chat.text_tokens import TextTokens
from lockstep.router.requests.generation import Generation
from lockstep.router.requests.parts import Parts
from lockstep.router.requests.request import DecodedToken, FinishReason, Request
from lockstep.router.requests.ticket import Ticket


class Reply:
    """Read it once: `whole` when the ticket has finished, or through `read_replies`."""

    def __init__(self, generation: Generation, shape: ReplyShape) -> None:
        self.generation = generation
        self.may_call = bool(shape.tools)
        self._parser = ReplyParser(shape)
        self._reading = self._parser.read()
        self.text_tokens = TextTokens(generation, self._parser)

    @property
    def reasoning_tokens(self) -> int:
        """The thought's, with its tags, once the whole reply has been read."""
        chars = self._parser.thought_end
        if self._parser.thinking:
            return self.generation.generated_tokens
        ends = accumulate(len(token.released) for token in self.generation.tokens())
        return chars and next(count for count, end in enumerate(ends, start=1) if end >= chars)

    def whole(self) -> list[Event]:
        return self.read(self.generation.text(), self.generation.finish_reason)

    def read(self, text: str, finish_reason: FinishReason | None) -> list[Event]:
        """The events that this text completes. No event has empty text, and the last is a `Finish`."""
        parser = self._parser
        parser.feed(text, last=finish_reason is not None)
        next(self._reading, None)
        events, parser.events = parser.events, []
        if finish_reason:
            events.append(Finish("tool_calls" if finish_reason != "length" and parser.made_calls else finish_reason))
        return events


async def read_replies(
    ticket: Ticket, replies: Sequence[Reply]
) -> AsyncIterator[Iterator[tuple[int, DecodedToken, list[Event]]]]:
    """Each item has the tokens at hand, with their reply's index and their events. Use it up before the next.

    With no replies, as for a plain prompt, a token is only text.
    """
    async for ready in ticket.stream():
        yield (
            (index, each, replies[index].read(each.released, each.finish_reason) if replies else [Text(each.released)])
            for index, tokens in ready
            for each in tokens
        )


class Chats:
    def __init__(self, parts: Parts) -> None:
        self._settings, self._text, self._turns = parts.settings, parts.text, parts.turns
        self._admission, self._starter, self._images = parts.admission, parts.starter, parts.prompts.images
        self._prompter: Prompter | None = None
        self._probing = asyncio.Lock()

    async def prompter(self) -> Prompter:
        """The first call, which the router makes as it starts, probes the template. A lost probe is tried again."""
        async with self._probing:
            if not self._prompter:
                templates, settings = self._text.templates, self._settings
                dialect = await Dialect.probe(templates, self._text.tokenizer, settings.tool_call_format)
                images = await ImageParts.probe(templates, self._images.expander) if self._images else None
                self._prompter = Prompter(templates, dialect, self._turns, settings.raw_reasoning, images)
        return self._prompter

    async def render(self, ticket: Ticket, conversation: Conversation, request: Request) -> Request:
        """The request, with the conversation as its prompt and the grammar of its reply."""
        return (await (await self.prompter()).prepare(ticket, conversation, request))[0]

    async def start(self, ticket: Ticket, conversation: Conversation, request: Request) -> list[Reply]:
        """One reply for each choice. `request` has all but the prompt."""
        self._admission.admit(ticket, [request])
        rendered, shape = await (await self.prompter()).prepare(ticket, conversation, request)
        rendered = replace(
            rendered,
            find_stops=partial(AnswerStops, shape),
            continues_prompt=shape.continued or bool(shape.text_grammar),  # a grammar's first space is meant
        )
        return [Reply(generation, shape) for generation in await self._starter.start_admitted(ticket, [rendered])]
