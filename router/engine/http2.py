"""The client's end of gRPC calls that stream both ways, directly on the event loop.

grpc.aio passes each message through four threads. For a step and its result that is 0.2 ms or more of CPU per
rank, which lowers the router's token rate by a tenth at 32 streams. Long-lived calls to our own shards
need little of HTTP/2 (RFC 9113): data frames, flow control and acknowledgements. Every other call uses grpc.aio.
"""

import asyncio
import struct
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import cast
from urllib.parse import unquote

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = struct.Struct(">IBI")  # 24 bits of length and 8 of type; flags; stream
_SETTING = struct.Struct(">HI")
_MESSAGE = struct.Struct(">BI")  # gRPC's prefix: whether it is compressed, and the length

_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_END_STREAM = _ACK = 1
_END_HEADERS, _PADDED = 4, 8
_INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 4, 5

_DEFAULT_WINDOW = 65_535
_DEFAULT_FRAME_SIZE = 16_384
_OUR_WINDOW = 1 << 26  # only the results of two steps can be on their way, so they need no back-pressure
_OUR_FRAME_SIZE = 1 << 20


@dataclass
class Stream:
    """Stream 0 stands for the connection, which has windows too."""

    number: int
    window: int  # the bytes that the server will still take
    unacknowledged: int = 0  # the bytes received since its window was last topped up
    partial: bytearray = field(default_factory=bytearray)
    messages: asyncio.Queue[bytes] = field(default_factory=asyncio.Queue)


class Http2Client(asyncio.Protocol):
    """It ends as a whole: `on_end` gets the reason once, as soon as the socket or any call is closed by the server."""

    def __init__(self, on_end: Callable[[str], None]) -> None:
        self._on_end: Callable[[str], None] | None = on_end
        self._whole = Stream(0, _DEFAULT_WINDOW)
        self._streams = {0: self._whole}
        self._initial_window = _DEFAULT_WINDOW
        self._unsent: deque[tuple[Stream, memoryview]] = deque()
        self._unparsed = bytearray()

    async def connect(self, address: str) -> None:
        """`address` is "unix:PATH", quoted as in a URI, or "HOST:PORT". Raises OSError."""
        loop = asyncio.get_running_loop()
        if address.startswith("unix:"):
            await loop.create_unix_connection(
                lambda: self, unquote(address.removeprefix("unix:"), errors="surrogateescape")
            )
        else:
            host, _, port = address.rpartition(":")
            await loop.create_connection(lambda: self, host.strip("[]"), int(port))

    def call(self, path: str, metadata: Iterable[tuple[str, str]]) -> Stream:
        stream = Stream(2 * len(self._streams) - 1, self._initial_window)
        self._streams[stream.number] = stream
        headers = [(":method", "POST"), (":scheme", "http"), (":path", path), (":authority", "localhost")]
        headers += [("content-type", "application/grpc"), ("te", "trailers"), *metadata]
        block = b"".join(b"\0" + _literal(name) + _literal(value) for name, value in headers)
        self._write(_HEADERS, _END_HEADERS, stream.number, block)
        return stream

    def send(self, stream: Stream, message: bytes) -> None:
        """Never waits. Messages leave in the order given, whichever their streams."""
        self._unsent.append((stream, memoryview(_MESSAGE.pack(0, len(message)) + message)))
        self._flush()

    def close(self) -> None:
        self._on_end = None
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(_PREFACE)
        settings = _SETTING.pack(_INITIAL_WINDOW_SIZE, _OUR_WINDOW) + _SETTING.pack(_MAX_FRAME_SIZE, _OUR_FRAME_SIZE)
        self._write(_SETTINGS, 0, 0, settings)
        self._write(_WINDOW_UPDATE, 0, 0, (_OUR_WINDOW - _DEFAULT_WINDOW).to_bytes(4))

    def connection_lost(self, error: Exception | None) -> None:
        self._end("its connection closed" + (f" ({error})" if error else ""))

    def data_received(self, data: bytes) -> None:
        unparsed = self._unparsed
        unparsed += data
        while len(unparsed) >= _FRAME.size:
            head, flags, number = _FRAME.unpack_from(unparsed)
            end = _FRAME.size + (head >> 8)
            if len(unparsed) < end:
                return
            payload = unparsed[_FRAME.size : end]
            del unparsed[:end]
            self._take_frame(head & 0xFF, flags, self._streams[number], payload)

    def _take_frame(self, kind: int, flags: int, stream: Stream, payload: bytearray) -> None:
        if kind == _DATA:
            self._acknowledge(stream, len(payload))
            self._acknowledge(self._whole, len(payload))
            _take_data(stream, payload[1 : len(payload) - payload[0]] if flags & _PADDED else payload)
        elif kind == _WINDOW_UPDATE:
            stream.window += int.from_bytes(payload)
            self._flush()
        elif kind == _SETTINGS and not flags & _ACK:
            self._take_settings(dict(_SETTING.iter_unpack(payload)))
        elif kind == _PING and not flags & _ACK:
            self._write(_PING, _ACK, 0, payload)
        elif kind == _HEADERS and flags & _END_STREAM:
            self._end(_status_message(payload) or "it ended its stream of steps")
        elif kind in (_RST_STREAM, _GOAWAY):
            self._end("it closed its stream of steps")

    def _take_settings(self, settings: dict[int, int]) -> None:
        growth = settings.get(_INITIAL_WINDOW_SIZE, self._initial_window) - self._initial_window
        self._initial_window += growth
        for stream in self._streams.values():
            if stream is not self._whole:
                stream.window += growth
        self._write(_SETTINGS, _ACK, 0, b"")
        self._flush()

    def _acknowledge(self, stream: Stream, count: int) -> None:
        stream.unacknowledged += count
        if stream.unacknowledged >= _OUR_WINDOW // 2:
            self._write(_WINDOW_UPDATE, 0, stream.number, stream.unacknowledged.to_bytes(4))
            stream.unacknowledged = 0

    def _flush(self) -> None:
        frames: list[bytes | memoryview] = []
        while self._unsent:
            stream, data = self._unsent[0]
            count = min(len(data), stream.window, self._whole.window, _DEFAULT_FRAME_SIZE)
            if count <= 0:
                break
            stream.window -= count
            self._whole.window -= count
            frames += _FRAME.pack(count << 8 | _DATA, 0, stream.number), data[:count]
            if count < len(data):
                self._unsent[0] = stream, data[count:]
            else:
                self._unsent.popleft()
        if frames and self._on_end:
            self._transport.write(b"".join(frames))

    def _write(self, kind: int, flags: int, number: int, payload: bytes | bytearray) -> None:
        if self._on_end:
            self._transport.write(_FRAME.pack(len(payload) << 8 | kind, flags, number) + payload)

    def _end(self, reason: str) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end(reason)


def _take_data(stream: Stream, data: bytearray) -> None:
    partial = stream.partial
    partial += data
    while len(partial) >= _MESSAGE.size and len(partial) >= (end := _MESSAGE.size + _MESSAGE.unpack_from(partial)[1]):
        stream.messages.put_nowait(bytes(partial[_MESSAGE.size : end]))
        del partial[:end]


def _literal(text: str) -> bytes:
    """A string without Huffman coding, after its length (RFC 7541, 5.1 and 5.2)."""
    data = text.encode()
    if len(data) < 127:
        return bytes([len(data)]) + data
    length, rest = [127], len(data) - 127
    while rest >= 128:
        length.append(rest % 128 + 128)
        rest //= 128
    return bytes([*length, rest]) + data


def _status_message(trailers: bytearray) -> str | None:
    """gRPC's servers send it as a plain literal. It only words an error, so any other coding is passed over."""
    _, found, rest = trailers.partition(_literal("grpc-message"))
    if not found or not rest or rest[0] > 127:
        return None
    length, start = rest[0], 1
    more = length == 127
    while more:
        length += rest[start] % 128 << 7 * (start - 1)
        more = rest[start] >= 128
        start += 1
    return unquote(rest[start : start + length].decode(errors="replace"))
