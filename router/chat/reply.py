"""Starts the replies to a conversation, and reads their tokens as events."""

from itertools import accumulate

from lockstep.router.chat.conversation import Conversation, prepare
from lockstep.router.chat.events import Event, Finish
from lockstep.router.chat.reply_parser import ReplyParser
from lockstep.router.chat.shape import ReplyShape
from lockstep.router.requests.generation import Generation
from lockstep.router.requests.request import FinishReason, Request
from lockstep.router.requests.service import Service
from lockstep.router.requests.ticket import Ticket


class Reply:
    """Read it once: `whole` when the ticket has finished, or `read` for each token of the ticket's stream."""

    def __init__(self, generation: Generation, shape: ReplyShape) -> None:
        self.generation = generation
        self.may_call = bool(shape.tools)
        self._parser = ReplyParser(shape)
        self._reading = self._parser.read()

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


async def start_chat(service: Service, ticket: Ticket, conversation: Conversation, request: Request) -> list[Reply]:
    """One reply for each choice. `request` has all but the prompt."""
    service.admit(ticket, [request])
    rendered, shape = await prepare(service, ticket, conversation, request)
    return [Reply(generation, shape) for generation in await service.start(ticket, [rendered])]
