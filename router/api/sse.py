"""Server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

import orjson
from aiohttp import web

from lockstep.router.api.errors import error_body
from lockstep.router.errors import RequestError

KEEP_ALIVE_S = 15.0
DONE = b"data: [DONE]\n\n"
HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}

# Valid inside a JSON string, but clients that use `str.splitlines` would cut the frame there.
_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]


def frame(payload: Any) -> bytes:
    """One event. NaN and infinite numbers become null."""
    data = orjson.dumps(payload)
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS:
            data = data.replace(raw, escaped)
    return b"data: %b\n\n" % data


def native_error(error: RequestError) -> bytes:
    return frame(error_body(error))


async def send(
    request: web.BaseRequest,
    response: web.StreamResponse,
    batches: AsyncGenerator[bytes, None],
    error_frames: Callable[[RequestError], bytes],
) -> None:
    """Write each batch of frames at once. A failure after the status line becomes the stream's last frames."""
    writer = await response.prepare(request)
    assert writer is not None
    written_at = time.monotonic()

    async def keep_alive() -> None:
        nonlocal written_at
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(written_at + KEEP_ALIVE_S - time.monotonic())
                if time.monotonic() >= written_at + KEEP_ALIVE_S:
                    written_at = time.monotonic()
                    # Never wait here: cancelling this task would cancel the wait that it shares with the stream.
                    await writer.write(b":\n\n", drain=False)  # type: ignore[call-arg]

    comments = asyncio.create_task(keep_alive())
    try:
        async with aclosing(batches):
            async for batch in batches:
                await writer.write(batch)
                written_at = time.monotonic()
    except RequestError as error:
        await writer.write(error_frames(error))
    finally:
        comments.cancel()
