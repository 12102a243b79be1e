"""Our end of a streaming call against grpcio's server."""

import asyncio
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
import uvloop

from lockstep.router.engine.http2 import Http2Client


def echo(messages, context):
    yield from messages


def tell_secret(messages, context):
    yield dict(context.invocation_metadata())["secret"].encode()
    yield from messages


def refuse(messages, context):
    context.abort(grpc.StatusCode.INVALID_ARGUMENT, next(messages).decode())


@contextmanager
def serving(host=None, options=()):
    handlers = {each.__name__: grpc.stream_stream_rpc_method_handler(each) for each in (echo, tell_secret, refuse)}
    server = grpc.server(ThreadPoolExecutor(4), options=[("grpc.max_receive_message_length", -1), *options])
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", handlers)])
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        address = f"{host}:0" if host else f"unix:{folder}/server"
        port = server.add_insecure_port(address)
        server.start()
        try:
            yield f"{host}:{port}" if host else address
        finally:
            server.stop(None).wait()


def converse(address, talk, kind=Http2Client):
    """Gives what `talk(connection, the future of its end)` returns."""

    async def run():
        ended = asyncio.get_running_loop().create_future()
        connection = kind(ended.set_result)
        await connection.connect(address)
        try:
            return await asyncio.wait_for(talk(connection, ended), 180)
        finally:
            connection.close()

    return uvloop.run(run())


def echoing(sizes):
    async def talk(connection, ended):
        rng = random.Random(0)
        streams = [connection.call("/test/echo", ()) for _ in range(2)]
        sent = [(rng.choice(streams), rng.randbytes(size)) for size in sizes]
        for stream, message in sent:
            connection.send(stream, message)
        for stream, message in sent:
            assert await stream.messages.get() == message
        assert not ended.done()

    return talk


@pytest.mark.parametrize(
    ("host", "options"),
    [(None, ()), ("127.0.0.1", ()), (None, [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)])],
    ids=["unix", "tcp", "small window"],
)
def test_messages_of_any_size_come_back_whole_and_in_order(host, options):
    with serving(host, options) as address:
        converse(address, echoing([0, 1, 16_379, 16_380, 65_535, 5 << 20, *range(300), 3 << 20]))


def test_the_windows_are_topped_up():
    with serving() as address:
        converse(address, echoing([8 << 20] * 18))  # more than our window on either stream or both together


def test_frames_may_arrive_in_pieces():
    class Trickled(Http2Client):
        def data_received(self, data):
            for index in range(len(data)):
                super().data_received(data[index : index + 1])

    with serving() as address:
        converse(address, echoing([3, 0, 20_000, 7]), Trickled)


@pytest.mark.parametrize("length", [1, 126, 127, 128, 254, 255, 256, 4000])
def test_metadata_and_error_messages_of_any_length(length):
    text = ("a secret, 100% " * 300)[: length - 1] + "!"

    async def talk(connection, ended):
        assert await connection.call("/test/tell_secret", [("secret", text)]).messages.get() == text.encode()
        connection.send(connection.call("/test/refuse", ()), f"{text}é".encode())
        return await ended

    with serving() as address:
        assert converse(address, talk) == f"{text}é"
