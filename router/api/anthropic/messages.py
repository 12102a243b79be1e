"""POST /v1/messages and /v1/messages/count_tokens."""

import hashlib
from collections.abc import AsyncGenerator, Iterable, Iterator
from itertools import chain
from typing import Any

import orjson
from aiohttp import web

from lockstep.router.api.anthropic import replies
from lockstep.router.api.anthropic.bodies import MessagesRequest
from lockstep.router.api.blocks import Block, Blocks, Change, Closed, Grew
from lockstep.router.api.errors import ANTHROPIC_ERRORS
from lockstep.router.api.headers import answer_headers, name_ignored, served_name, stream_headers
from lockstep.router.chat.reply import Chats
from lockstep.router.http import sse
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.requests.caller import BEARER, X_API_KEY
from lockstep.router.requests.catalog import Catalog
from lockstep.router.requests.prompts import Prompts

_STOP_REASONS: dict[str, replies.StopReason] = {
    "eos_token": "end_turn",
    "length": "max_tokens",
    "stop_sequence": "stop_sequence",
    "tool_calls": "tool_use",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


async def create_message(exchange: Exchange, body: MessagesRequest, chats: Chats) -> web.StreamResponse:
    ticket = exchange.ticket
    ticket.id = f"msg_{ticket.id}"
    name_ignored(exchange, body.ignored())
    [reply] = await chats.start(ticket, body.to_conversation(), body.to_request(exchange.settings))
    blocks = Blocks(reply)

    def message() -> replies.AnthropicMessage:
        return {
            "id": ticket.id,
            "type": "message",
            "role": "assistant",
            "model": served_name(exchange),
            "content": map(_content, blocks.all) if blocks.finish else [],
            **_ending(blocks),
            "usage": _usage(blocks),
            "seed": ticket.seed,
        }

    if not body.stream:
        await blocks.read_all(ticket)
        return await exchange.answer(message(), answer_headers(exchange, ticket.generations))

    async def rounds() -> AsyncGenerator[Iterable[bytes], None]:
        started = False
        async for changes in blocks.changes(ticket):
            # With the first token, since only then is it known how much of the prompt was cached.
            opening = () if started else _event("message_start", message=message())
            started = True
            yield chain(opening, chain.from_iterable(map(_events, changes)))
        yield chain(_event("message_delta", delta=_ending(blocks), usage=_usage(blocks)), _event("message_stop"))

    return await exchange.stream(rounds(), stream_headers(exchange, ticket.generations), lambda: _event("ping"))


async def count_tokens(
    exchange: Exchange, body: MessagesRequest, chats: Chats, prompts: Prompts, catalog: Catalog
) -> web.StreamResponse:
    catalog.check_name(body.model)
    ticket = exchange.ticket
    rendered = await chats.render(ticket, body.to_conversation(), body.to_request(exchange.settings))
    pieces = await prompts.pieces(ticket, rendered)
    return await exchange.answer(replies.TokenCount(input_tokens=len(pieces)))


def _content(block: Block) -> replies.ContentBlock:
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": _input(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _signature(block) if block.parts else ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> object:
    """As the model wrote it, so that no long number is rounded. A call that was cut short has none."""
    try:
        orjson.loads(arguments)
    except ValueError:
        return {}
    return orjson.Fragment(arguments)


def _signature(block: Block) -> str:
    """It proves nothing, but clients drop a thought that has none from their history."""
    return hashlib.sha256(block.text.encode()).hexdigest()


def _ending(blocks: Blocks) -> replies.Ending:
    reason = _STOP_REASONS[blocks.finish.reason] if blocks.finish else None
    stop = blocks.reply.generation.stop_string if reason == "stop_sequence" else None
    return {"stop_reason": reason, "stop_sequence": stop}


def _usage(blocks: Blocks) -> replies.MessageUsage:
    generation = blocks.reply.generation
    return {
        "input_tokens": len(generation.job.prompt) - generation.cached_tokens,
        "cache_read_input_tokens": generation.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": generation.generated_tokens if blocks.finish else 0,
        "output_tokens_details": {"thinking_tokens": blocks.reply.reasoning_tokens},
    }


def _events(change: Change) -> Iterator[bytes]:
    block = change.block
    if isinstance(change, Grew):
        kind, key = _DELTAS[block.kind]
        yield from _event("content_block_delta", index=block.index, delta={"type": kind, key: change.text})
    elif isinstance(change, Closed):
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _signature(block)}
            yield from _event("content_block_delta", index=block.index, delta=delta)
        yield from _event("content_block_stop", index=block.index)
    else:
        yield from _event("content_block_start", index=block.index, content_block=_content(block))


def _event(type: str, **fields: Any) -> Iterator[bytes]:
    return sse.named_frame_parts({"type": type, **fields})


_KEYS = (X_API_KEY, BEARER)
_EXAMPLE = {"messages": [{"role": "user", "content": "What is deep learning?"}], "max_tokens": 20}

ROUTES = (
    Route(
        "POST",
        "/v1/messages",
        create_message,
        "Answer a conversation, as Anthropic's API does",
        body=MessagesRequest,
        response=replies.AnthropicMessage,
        events=replies.MessageEvent,
        example=_EXAMPLE,
        auth=_KEYS,
        error_shape=ANTHROPIC_ERRORS,
        generates=True,
    ),
    Route(
        "POST",
        "/v1/messages/count_tokens",
        count_tokens,
        "Count the tokens of a conversation's prompt",
        body=MessagesRequest,
        response=replies.TokenCount,
        example=_EXAMPLE,
        auth=_KEYS,
        error_shape=ANTHROPIC_ERRORS,
    ),
)
