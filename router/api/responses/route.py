"""POST /v1/responses."""

from collections.abc import AsyncGenerator, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any

from aiohttp import web

from lockstep.router.api.blocks import Blocks, Change, Closed, Grew
from lockstep.router.api.errors import RESPONSES_ERRORS, openai_error
from lockstep.router.api.headers import answer_headers, name_ignored, stream_headers
from lockstep.router.api.responses import replies
from lockstep.router.api.responses.body import ResponseRequest
from lockstep.router.api.responses.custom import InputReader
from lockstep.router.api.responses.output import Output
from lockstep.router.chat.reply import Chats
from lockstep.router.errors import RequestError
from lockstep.router.http import sse
from lockstep.router.http.routes import Exchange, Route

_STEMS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


async def create_response(exchange: Exchange, body: ResponseRequest, chats: Chats) -> web.StreamResponse:
    ticket = exchange.ticket
    ticket.id = f"resp_{ticket.id}"
    name_ignored(exchange, body.ignored())
    [reply] = await chats.start(ticket, body.to_conversation(), body.to_request(exchange.settings))
    blocks = Blocks(reply)
    output = Output(exchange, body, blocks)

    if not body.stream:
        await blocks.read_all(ticket)
        return await exchange.answer(output.response(), answer_headers(exchange, ticket.generations))

    events = _Events(output)

    async def rounds() -> AsyncGenerator[Iterable[bytes], None]:
        yield chain(events.of_response("created"), events.of_response("in_progress"))
        async for changes in blocks.changes(ticket):
            yield chain.from_iterable(map(events.of_change, changes))
        yield chain(events.of_response(), [sse.DONE])

    exchange.error_shape = replace(exchange.error_shape, last_frames=events.of_failure)
    headers = stream_headers(exchange, ticket.generations)
    return await exchange.stream(rounds(), headers, keep_alive=partial(events.of_response, "in_progress"))


class _Events:
    """The frames of one stream, numbered in the order in which they are taken."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._numbers = count()
        self._input = InputReader()  # of the custom call that is open

    def of_response(self, moment: str | None = None, error: RequestError | None = None) -> Iterator[bytes]:
        response = self._output.response(error)
        yield from self._event(f"response.{moment or response['status']}", response=response)

    def of_failure(self, error: RequestError) -> bytes:
        """OpenAI's API has the details in the event itself, and Open Responses under `error`."""
        details = openai_error(error)
        alarm = self._event("error", error=details, code=details["code"], message=details["message"], param=None)
        return b"".join([*alarm, *self.of_response(error=error), sse.DONE])

    def of_change(self, change: Change) -> Iterator[bytes]:
        output, block = self._output, change.block
        place: dict[str, Any] = {"item_id": output.item_id(block), "output_index": block.index}
        if not block.call:
            place["content_index"] = 0
        custom = output.is_custom(block)
        stem = "response.custom_tool_call_input" if custom else _STEMS[block.kind]

        def scores(tokens: range) -> dict[str, Any]:
            return {"logprobs": output.logprobs(tokens)} if block.kind == "text" else {}

        if isinstance(change, Grew):
            if delta := self._input.read(change.text) if custom else change.text:
                yield from self._event(f"{stem}.delta", **place, delta=delta, **scores(change.tokens))
        elif isinstance(change, Closed):
            if custom:
                self._input = InputReader()
                yield from self._event(f"{stem}.done", **place, input=InputReader().read(block.text))
            elif block.call:
                yield from self._event(f"{stem}.done", **place, arguments=block.text)
            else:
                yield from self._event(f"{stem}.done", **place, text=block.text, **scores(block.tokens))
                yield from self._event("response.content_part.done", **place, part=output.part(block))
            yield from self._event("response.output_item.done", output_index=block.index, item=output.item(block))
        else:
            item = output.item(block, opening=True)
            yield from self._event("response.output_item.added", output_index=block.index, item=item)
            if not block.call:
                yield from self._event("response.content_part.added", **place, part=output.part(block))

    def _event(self, type: str, **fields: Any) -> Iterator[bytes]:
        return sse.named_frame_parts({"type": type, "sequence_number": next(self._numbers), **fields})


ROUTE = Route(
    "POST",
    "/v1/responses",
    create_response,
    "Answer a conversation, as OpenAI's Responses API does with `store: false`",
    body=ResponseRequest,
    response=replies.Response,
    events=replies.ResponseEvent,
    example={"input": "What is deep learning?", "max_output_tokens": 20},
    error_shape=RESPONSES_ERRORS,
    generates=True,
)
