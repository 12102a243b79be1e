"""Server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing, suppress
from typing import Any

import orjson
from aiohttp import web

from lockstep.router.errors import RequestError
from lockstep.router.http.encoding import PIECE_BYTES, json_parts, pieces
from lockstep.router.requests.turns import Turns

KEEP_ALIVE_S = 10.0  # so that even a busy router is never quiet for 15
DONE = b"data: [DONE]\n\n"
HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}

# Valid inside a JSON string, but clients that use `str.splitlines` would cut the frame there.
_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]


def frame(payload: Any) -> bytes:
    """One event. NaN and infinite numbers become null."""
    return b"data: %b\n\n" % _on_one_line(orjson.dumps(payload, default=list))


def frame_parts(payload: Any) -> Iterator[bytes]:
    """One event that may be large: see `json_parts`."""
    yield b"data: "
    yield from map(_on_one_line, json_parts(payload))
    yield b"\n\n"


def named_frame_parts(payload: dict[str, Any]) -> Iterator[bytes]:
    """Likewise, for the APIs that repeat a payload's `type` as the event's name."""
    parts = frame_parts(payload)
    yield b"event: %b\n%b" % (payload["type"].encode(), next(parts))
    yield from parts


def comment() -> Iterator[bytes]:
    """Keeps a connection open. The idle timers of some clients count only events."""
    yield b":\n\n"


def _on_one_line(data: bytes) -> bytes:
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS:
            data = data.replace(raw, escaped)
    return data


async def send(
    request: web.BaseRequest,
    response: web.StreamResponse,
    rounds: AsyncGenerator[Iterable[bytes], None],
    error_frames: Callable[[RequestError], bytes],
    keep_alive: Callable[[], Iterable[bytes]],
    turns: Turns,
) -> None:
    """Writes each round at once, or in pieces if it is large. A failure becomes the stream's last frames.

    A stream that has been quiet for a while gets the frame of `keep_alive`.
    """
    writer = await response.prepare(request)
    assert writer is not None
    written_at = time.monotonic()
    inside_frame = False

    async def fill_silences() -> None:
        nonlocal written_at
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(written_at + KEEP_ALIVE_S - time.monotonic())
                if time.monotonic() >= written_at + KEEP_ALIVE_S:
                    written_at = time.monotonic()
                    # Not behind unsent bytes, which would pile up for a client that has stopped reading.
                    if not inside_frame and request.transport and not request.transport.get_write_buffer_size():
                        # Never wait here: cancelling this task would cancel the wait that it shares with the stream.
                        await writer.write(b"".join(keep_alive()), drain=False)  # type: ignore[call-arg]

    filler = asyncio.create_task(fill_silences())
    try:
        async with aclosing(rounds):
            async for parts in rounds:
                for piece in pieces(parts):
                    inside_frame = not piece.endswith(b"\n")
                    await writer.write(piece)
                    written_at = time.monotonic()
                    if len(piece) >= PIECE_BYTES:
                        await turns.wait()  # more is at hand, and a write waits only for a reader that is behind
    except RequestError as error:
        if inside_frame:
            raise
        await writer.write(error_frames(error))
    finally:
        filler.cancel()
