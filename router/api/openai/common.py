"""The parts of a reply that chat and completions share."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Sequence
from contextlib import aclosing
from itertools import chain

from lockstep.router.api.openai import replies
from lockstep.router.errors import RequestError
from lockstep.router.http import sse
from lockstep.router.http.encoding import pieces
from lockstep.router.http.errors import error_body
from lockstep.router.requests.generation import Generation
from lockstep.router.requests.request import FinishReason, Output, Token
from lockstep.router.requests.service import Service
from lockstep.router.text.tokenizer import Tokenizer

FINISH_REASONS: dict[FinishReason | None, replies.FinishReason | None] = {
    None: None,
    "length": "length",
    "eos_token": "stop",
    "stop_sequence": "stop",
}


def envelope(service: Service, id_prefix: str, kind: str, model: str | None = None) -> replies.Envelope:
    return {
        "id": f"{id_prefix}-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": model or service.settings.model.model_id,
        "system_fingerprint": service.fingerprint,
        "usage": None,
    }


def usage(prompts: Sequence[Generation], completion_tokens: int) -> replies.Usage:
    """`prompts` has one generation of each prompt: a prompt counts once, however many choices it has."""
    prompt_tokens = sum(len(generation.prompt_ids) for generation in prompts)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(generation.cached_tokens for generation in prompts)},
    }


def token_name(tokenizer: Tokenizer, token: Token) -> str:
    """A token's own text, whatever its context. As at OpenAI, part of a character is spelt `bytes:\\xe2\\x80`."""
    text = tokenizer.token_text[token.id]
    return (
        text if text is not None else "bytes:" + "".join(f"\\x{byte:02x}" for byte in tokenizer.token_bytes[token.id])
    )


def openai_error_body(error: RequestError) -> dict[str, object]:
    """The `openai` client reads only `error.message`, and huggingface_hub `error_type`."""
    body = error_body(error)
    details = {"message": body["error"], "type": body["error_type"], "http_status_code": error.status}
    return {"error": details, "error_type": body["error_type"]}


def error_frames(error: RequestError) -> bytes:
    return sse.frame(openai_error_body(error)) + sse.DONE


async def stream_frames(
    generations: Sequence[Generation],
    frames: Sequence[Callable[[list[Output]], Iterable[bytes]]],
    closing_frames: Callable[[], bytes],
) -> AsyncGenerator[bytes, None]:
    """Each generation's outputs through its own `frames`, in the order they come, and then the stream's end."""
    if len(generations) == 1:
        async for outputs in generations[0]:
            end = closing_frames() + sse.DONE if outputs[-1].finish_reason else b""
            for piece in pieces(chain(frames[0](outputs), (end,))):
                yield piece
        return
    async with aclosing(_interleave(generations)) as rounds:
        async for ready in rounds:
            for piece in pieces(part for index, outputs in ready for part in frames[index](outputs)):
                yield piece
    yield closing_frames() + sse.DONE


async def _interleave(
    streams: Sequence[AsyncIterable[list[Output]]],
) -> AsyncGenerator[list[tuple[int, list[Output]]], None]:
    """Nothing is read ahead of the client, so the generations' own bounds on unread output still hold."""
    iterators = [aiter(stream) for stream in streams]
    reads = {index: asyncio.ensure_future(anext(iterator)) for index, iterator in enumerate(iterators)}
    try:
        while reads:
            await asyncio.wait(reads.values(), return_when=asyncio.FIRST_COMPLETED)
            ready = [(index, read.result()) for index, read in reads.items() if read.done()]
            for index, outputs in ready:
                if outputs[-1].finish_reason:
                    del reads[index]
                else:
                    reads[index] = asyncio.ensure_future(anext(iterators[index]))
            yield ready
    finally:
        for read in reads.values():
            if not read.cancel() and not read.cancelled():
                read.exception()  # one failure is enough to report, and asyncio would log each of the others
