"""Starts the replies to a conversation, and reads their tokens as events."""

from lockstep.router.chat.conversation import Conversation, render, tool_use
from lockstep.router.chat.events import CallStart, Event, Finish, Text
from lockstep.router.chat.thoughts import ThoughtParser
from lockstep.router.chat.tool_parser import ToolCallParser
from lockstep.router.requests.generation import Generation
from lockstep.router.requests.request import FinishReason, Request
from lockstep.router.requests.service import Service
from lockstep.router.requests.ticket import Ticket


class Reply:
    """Read it once: `whole` when the ticket has finished, or `read` for each token of the ticket's stream."""

    def __init__(self, generation: Generation, calls: ToolCallParser | None, thoughts: ThoughtParser | None) -> None:
        self.generation = generation
        self.may_call = calls is not None
        self.reasoning_tokens = 0  # of those read so far
        self._calls = calls
        self._thoughts = thoughts

    def whole(self) -> list[Event]:
        return self.read(self.generation.text(), self.generation.finish_reason)

    def read(self, text: str, finish_reason: FinishReason | None) -> list[Event]:
        """The events that this text completes. No event has empty text, and the last is a `Finish`."""
        last = finish_reason is not None
        events: list[Event] = self._calls.feed(text, last) if self._calls else [Text(text)] if text else []
        if self._thoughts:
            # Text comes before the calls, so the first call also ends a thought that was left open.
            said = "".join(event.text for event in events if isinstance(event, Text))
            calls = [event for event in events if not isinstance(event, Text)]
            events = self._thoughts.feed(said, last or any(isinstance(each, CallStart) for each in calls)) + calls
        if finish_reason:
            called = finish_reason != "length" and self._calls and self._calls.made_calls
            events.append(Finish("tool_calls" if called else finish_reason))
        return events


async def start_chat(service: Service, ticket: Ticket, conversation: Conversation, request: Request) -> list[Reply]:
    """One reply for each choice. `request` has all but the prompt."""
    service.admit(ticket, [request])
    rendered = await render(service, ticket, conversation, request)
    use = tool_use(service, conversation)
    thinks = conversation.separate_reasoning and request.grammar is None  # a grammar leaves no room for a thought
    return [
        Reply(generation, ToolCallParser(use) if use else None, ThoughtParser(str(rendered.prompt)) if thinks else None)
        for generation in await service.start(ticket, [rendered])
    ]
