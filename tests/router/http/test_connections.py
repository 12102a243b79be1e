"""The limits that take a minute to reach, shortened: the real HTTP stack, with routes of the test's own."""

import asyncio
import http.client
import json
import re
import threading
from contextlib import ExitStack, suppress
from unittest import mock

import pytest
import requests
import uvloop

from lockstep.proto.settings import ModelSettings, RouterSettings
from lockstep.router.api.errors import TGI_ERRORS
from lockstep.router.errors import GenerationError, Overloaded
from lockstep.router.http import sse
from lockstep.router.http.bodies import Body
from lockstep.router.http.connections import ConnectionLimits, Connections
from lockstep.router.http.dispatch import Dispatcher
from lockstep.router.http.encoding import pieces
from lockstep.router.http.routes import BEARER, ErrorShape, KeyHeader, Route
from lockstep.router.limits import MAX_HEADER_BYTES
from lockstep.router.observability.metrics import Metrics
from lockstep.router.observability.reporter import Reporter
from lockstep.router.requests.parts import Parts
from tests.router.requests.rig import INFO
from tests.support import raw_http
from tests.support.server import TIMEOUT_S, wait_until

LARGE = bytes(24 << 20)  # more than the kernel buffers


class Held(Body):
    kept: list[dict[str, int]] | None = None


class Site:
    def __init__(self):
        self.metrics = Metrics()
        self.stream_closed = threading.Event()
        self.url = None

    def dropped(self, reason):
        found = re.search(rf'dropped_connections_total{{reason="{reason}"}} (\S+)', self.metrics.render().decode())
        return float(found[1]) if found else 0

    def routes(self):
        async def small(exchange, body=None):
            return await exchange.answer("fine")

        async def held(exchange, body):
            return await exchange.stream(silent())

        async def large(exchange):
            return exchange.respond(LARGE, "text/plain")

        async def broken(exchange):
            raise KeyError("a secret")

        async def silent():
            yield [sse.frame("started")]
            await asyncio.Event().wait()

        async def endless():
            try:
                while True:
                    yield [sse.frame("x" * 10_000)]
                    await asyncio.sleep(0)
            finally:
                self.stream_closed.set()

        async def failing():
            yield [sse.frame({"logprob": float("-inf")})]
            raise GenerationError("a rank died")

        def lost_midway():
            yield from range(100_000)
            raise Overloaded()

        async def cut_answer(exchange):
            return await exchange.answer({"items": lost_midway()})

        async def cut_event(exchange):
            return await exchange.stream(in_pieces(lost_midway()))

        async def slow_event(exchange):
            return await exchange.stream(in_pieces(range(100_000)))

        async def in_pieces(items):
            for piece in pieces(sse.frame_parts(items)):
                yield [piece]
                await asyncio.sleep(0.02)

        async def own_ways(exchange, body, thing):
            return await (exchange.stream(failing()) if thing == "stream" else exchange.answer(thing))

        shape = ErrorShape(
            body=lambda error, _: {"oops": error.status}, last_frames=lambda _: b"event: oops\n\n", schema=dict
        )
        handlers = (small, large, broken, cut_answer, cut_event, slow_event)
        return [
            Route("POST", "/small", small, "", Body),
            Route(
                "POST", "/own/{thing}/ways", own_ways, "", Body, auth=(KeyHeader("x-key"), BEARER), error_shape=shape
            ),
            Route("POST", "/held", held, "", Held),
            *(Route("GET", f"/{handler.__name__}", handler, "") for handler in handlers),
            *(
                Route("GET", f"/{frames.__name__}", lambda exchange, frames=frames: exchange.stream(frames()), "")
                for frames in (silent, endless, failing)
            ),
        ]


@pytest.fixture
def serve():
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    cleanup = ExitStack()

    async def start(budget_bytes=8 << 20, api_keys=(), **bounds):
        site = Site()
        settings = RouterSettings(instance_id="test", model=ModelSettings(model_id="test", path=""), api_keys=api_keys)
        with mock.patch("lockstep.router.requests.parts.GrammarCompiler"):
            parts = Parts(settings, mock.Mock(identity=INFO.identity), mock.Mock(), INFO, Reporter(site.metrics))
        parts.budget.limit_bytes = budget_bytes
        dispatcher = Dispatcher(site.routes(), TGI_ERRORS, parts, site.metrics)
        connections = Connections(ConnectionLimits(sweep_s=0.02, **bounds), parts.budget, site.metrics)
        listener = await loop.create_server(connections.factory(dispatcher.handle), "127.0.0.1", 0)
        cleanup.callback(connections.close)
        cleanup.callback(listener.close)
        site.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        return site

    async def stop():
        cleanup.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    yield lambda **bounds: asyncio.run_coroutine_threadsafe(start(**bounds), loop).result(TIMEOUT_S)
    asyncio.run_coroutine_threadsafe(stop(), loop).result(TIMEOUT_S)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.mark.parametrize("sent", [b"", b"GET /small HTTP/1.1\r\nhost:"])
def test_headers_that_never_end(serve, sent):
    reply = raw_http.exchange(serve(header_s=0.3).url, sent)
    assert (reply.status, reply.json()["error"]) == (408, "The request's headers did not arrive within 0.3 s")


def test_dripping_headers_buys_no_time(serve):
    site = serve(header_s=0.3)
    with raw_http.connect(site.url) as connection, suppress(ConnectionError):
        connection.sendall(b"GET /small HTTP/1.1\r\nslow: ")
        wait_until(lambda: connection.sendall(b"a") or site.dropped("header_time"), "the drop")
    assert site.dropped("header_time") == 1


def test_headers_in_many_pieces_count_together(serve):
    site = serve()
    with raw_http.connect(site.url) as connection, suppress(ConnectionError):
        connection.sendall(b"\r\n\r\nGET /small HTTP/1.1\r\n")
        for index in range(100):
            connection.sendall(b"h%d: %b\r\n" % (index, b"a" * (MAX_HEADER_BYTES // 50)))
    wait_until(lambda: site.dropped("header_size") == 1, "the drop")


def test_a_body_that_never_ends(serve):
    reply = raw_http.exchange(serve(body_s=0.3).url, raw_http.post_head("/small", 100) + b"{")
    assert (reply.status, reply.json()["error"]) == (408, "The request's body did not arrive within 0.3 s")


def test_a_body_that_waits_to_be_parsed_is_not_late(serve, monkeypatch):
    monkeypatch.setattr("lockstep.router.requests.turns._LEAST_PAUSE_S", 3)
    assert raw_http.exchange(serve(body_s=1).url, raw_http.post("/small", {"x": "a" * 70_000})).status == 200


def test_a_connection_between_requests_is_not_held_to_those_times(serve):
    site = serve(header_s=TIMEOUT_S, body_s=0.3)
    with raw_http.connect(site.url) as kept:
        kept.sendall(raw_http.get("/small"))
        assert raw_http.read_reply(kept).status == 200
        assert raw_http.exchange(site.url, raw_http.post_head("/small", 100)).status == 408
        kept.sendall(raw_http.get("/small") + raw_http.get("/nowhere"))
        assert b'"fine"' in raw_http.read_until(kept, b"not_found")


def test_the_longest_waiter_makes_room_and_a_running_stream_never_does(serve):
    site = serve(max_connections=2, header_s=TIMEOUT_S)
    with ExitStack() as stack:
        first, waiter = (stack.enter_context(raw_http.connect(site.url)) for _ in range(2))
        first.sendall(raw_http.get("/silent"))
        raw_http.read_until(first, b"started")
        second = stack.enter_context(raw_http.connect(site.url))
        reply = raw_http.read_reply(waiter)
        assert (reply.status, reply.json()["error"]) == (429, "Too many connections: the limit is 2")
        second.sendall(raw_http.get("/silent"))
        raw_http.read_until(second, b"started")
        assert raw_http.exchange(site.url, b"").status == 429
        assert site.dropped("connections") == 2


def test_a_stalled_reader_is_dropped_and_its_stream_closed(serve):
    site = serve(stalled_s=0.3)
    with raw_http.connect(site.url, receive_buffer=4096) as connection:
        connection.sendall(raw_http.get("/endless"))
        assert site.stream_closed.wait(TIMEOUT_S)
        assert site.dropped("stalled_reader") == 1


def test_unread_answers_are_bounded_over_all_connections(serve):
    site = serve(budget_bytes=len(LARGE) * 5 // 4, stalled_s=TIMEOUT_S)
    with ExitStack() as stack:
        readers = [stack.enter_context(raw_http.connect(site.url, receive_buffer=65536)) for _ in range(4)]
        for reader in readers:
            reader.sendall(raw_http.get("/large"))
        wait_until(lambda: site.dropped("unsent_output") == 3, "the drops")
        bodies = []
        for reader in readers:
            with suppress(ConnectionError, http.client.HTTPException):
                bodies.append(raw_http.read_reply(reader).body)
        assert bodies == [LARGE]


def test_a_route_has_its_own_key_header_error_shape_and_path_parameters(serve):
    url = serve(api_keys=("sesame",)).url

    def post(path, body=b"{}", **headers):
        return raw_http.exchange(url, raw_http.post(path, body, **headers))

    assert post("/own/a%20b/c/ways", x_key="sesame").json() == "a b/c"
    assert post("/own/a/ways", authorization="Bearer sesame").json() == "a"
    assert post("/small", x_key="sesame").json()["error_type"] == "unauthorized"
    assert post("/own/a/ways", x_key="Sesame").json() == {"oops": 401}
    assert post("/own/a/ways", b"{", x_key="sesame").json() == {"oops": 400}
    assert raw_http.exchange(url, raw_http.get("/own/a/ways")).json() == {"oops": 405}
    assert post("/own/stream/ways", x_key="sesame").body.endswith(b"}\n\nevent: oops\n\n")


@pytest.mark.parametrize(("field", "statuses"), [("kept", {200, 429}), ("ignored", {200})])
def test_a_running_request_counts_for_what_its_parsed_body_keeps(serve, field, statuses):
    site, seen = serve(), set()
    request = raw_http.post("/held", {field: [{"a": 1}] * 10_000})  # 100 kB, and 2 MB once parsed
    with ExitStack() as stack:
        for _ in range(6):
            connection = stack.enter_context(raw_http.connect(site.url))
            connection.sendall(request)
            seen.add(int(raw_http.read_until(connection, b"\r\n").split()[1]))
        assert raw_http.exchange(site.url, raw_http.post("/small", {})).status == 200
    assert seen == statuses


@pytest.mark.parametrize("path", ["/cut_answer", "/cut_event"])
def test_an_answer_lost_while_it_is_sent_does_not_look_complete(serve, path):
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        requests.get(serve().url + path, timeout=TIMEOUT_S)


def test_no_comment_falls_inside_a_large_event(serve, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.005)
    lines = requests.get(serve().url + "/slow_event", timeout=TIMEOUT_S).text.splitlines()
    (event,) = [line for line in lines if line not in ("", ":")]
    assert json.loads(event.removeprefix("data: ")) == list(range(100_000))


def test_requests_piled_up_behind_a_running_one_are_bounded(serve):
    site = serve()
    with raw_http.connect(site.url) as connection, suppress(ConnectionError):
        connection.sendall(raw_http.get("/silent"))
        raw_http.read_until(connection, b"started")
        connection.sendall(raw_http.post("/small", bytes(4 * MAX_HEADER_BYTES)))
        wait_until(lambda: site.dropped("pipelining"), "the drop")
    assert site.dropped("pipelining") == 1


def test_a_quiet_stream_gets_comments(serve, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_S", 0.05)
    with raw_http.connect(serve().url) as connection:
        connection.sendall(raw_http.get("/silent"))
        assert b"started" in raw_http.read_until(connection, b"3\r\n:\n\n\r\n" * 2)


def test_a_failure_in_a_stream_is_its_last_frame(serve):
    frames = raw_http.exchange(serve().url, raw_http.get("/failing")).body
    assert frames == (
        b'data: {"logprob":null}\n\n'
        b'data: {"error":"Request failed during generation: a rank died","error_type":"generation"}\n\n'
    )


def test_a_bug_is_a_500_that_tells_the_log_and_not_the_client(serve, caplog):
    reply = raw_http.exchange(serve().url, raw_http.get("/broken"))
    assert (reply.status, set(reply.json())) == (500, {"error", "error_type"})
    assert b"a secret" not in reply.body
    assert "a secret" in caplog.text
