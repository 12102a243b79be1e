"""The router with grpc.aio in place of its own HTTP/2 client, to measure what that client saves."""

import asyncio
import sys
from collections.abc import Callable, Iterable
from typing import Any
from unittest.mock import patch

import grpc

from lockstep.router.__main__ import main
from lockstep.router.engine.http2 import Stream


class LibraryClient:
    """`Http2Client`'s interface, with no handling of failures."""

    def __init__(self, on_end: Callable[[str], None]) -> None:
        self._unsent: dict[int, asyncio.Queue[bytes]] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def connect(self, address: str) -> None:
        self._channel = grpc.aio.insecure_channel(address, [("grpc.http2.bdp_probe", 0)])

    def call(self, path: str, metadata: Iterable[tuple[str, str]]) -> Stream:
        method: Any = self._channel.stream_stream(path)
        call, stream = method(metadata=tuple(metadata)), Stream(len(self._unsent), 0)
        unsent = self._unsent[stream.number] = asyncio.Queue()

        async def write() -> None:
            while True:
                await call.write(await unsent.get())

        async def read() -> None:
            async for message in call:
                stream.messages.put_nowait(message)

        self._tasks += [asyncio.create_task(write()), asyncio.create_task(read())]
        return stream

    def send(self, stream: Stream, message: bytes) -> None:
        self._unsent[stream.number].put_nowait(message)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()


if __name__ == "__main__":
    with patch("lockstep.router.engine.shards.Http2Client", LibraryClient):
        sys.exit(main())
