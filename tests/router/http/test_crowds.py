"""Overload, disconnects and floods, against a router whose memory is capped."""

import json
import resource
import selectors
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from lockstep.router import limits
from tests.support import raw_http
from tests.support.checkpoints import write_checkpoint
from tests.support.server import Server, wait_until

SLOTS = 4
# Minutes of work, so that a request is sure to be running for as long as a test needs it.
ENDLESS = {"inputs": "Once", "parameters": {"max_new_tokens": 130_000}}
SHORT = {"inputs": "Once", "parameters": {"max_new_tokens": 2}}
ROUTER_HEADROOM_BYTES = 384 << 20


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=1 << 17)
    with Server(
        model, "--max-concurrent-requests", SLOTS, "--threads", 1, "--max-batch-total-tokens", 1 << 18
    ) as server:
        router = psutil.Process(server.router_pid())
        cap = router.memory_info().data + ROUTER_HEADROOM_BYTES
        router.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        yield server


@pytest.fixture
def server(launch):
    logged = len(launch.log())
    yield launch
    wait_until(lambda: in_flight(launch) == 0 and launch.metric("lockstep_kv_used_blocks") == 0, "every release")
    wait_until(lambda: launch.metric("lockstep_held_bytes") == 0, "an empty budget")
    assert launch.get("/health").ok
    assert "ERROR" not in launch.log()[logged:], launch.log()[logged:]


@pytest.fixture
def send(server):
    """Sends bytes on a new connection, which stays open until the test closes it or ends."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as connections:

        def send(data):
            connection = connections.enter_context(raw_http.connect(server.url))
            connection.sendall(data)
            return connection

        yield send


def in_flight(server):
    gauges = ("tgi_queue_size ", "tgi_batch_current_size ")
    return sum(float(line.split()[1]) for line in server.get("/metrics").text.splitlines() if line.startswith(gauges))


def answered(connections):
    with selectors.DefaultSelector() as selector:
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(0)]


def fill_slots(server, send):
    holders = [send(raw_http.post(("/generate", "/generate_stream")[index % 2], ENDLESS)) for index in range(SLOTS)]
    wait_until(lambda: in_flight(server) == SLOTS, "full slots")
    return holders


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_a_disconnect_cancels(server, send, path):
    dropped = server.metric("tgi_request_failure", err="dropped")
    connection = send(raw_http.post(path, ENDLESS))
    wait_until(lambda: server.metric("lockstep_kv_used_blocks") > 1, "some output")
    connection.close()
    wait_until(lambda: server.metric("tgi_request_failure", err="dropped") == dropped + 1, "the cancellation")


def test_the_excess_gets_429_while_the_rest_run_and_later_requests_succeed(server, send):
    holders = fill_slots(server, send)
    excess = [send(raw_http.post(("/generate", "/generate_stream")[index % 2], SHORT)) for index in range(16)]
    for reply in map(raw_http.read_reply, excess):
        assert (reply.status, reply.json()) == (429, {"error": "Model is overloaded", "error_type": "overloaded"})
    assert in_flight(server) == SLOTS
    for holder in holders:
        holder.close()
    wait_until(lambda: in_flight(server) == 0, "free slots")
    later = [send(raw_http.post("/generate", SHORT)) for _ in range(SLOTS)]
    assert [reply.status for reply in map(raw_http.read_reply, later)] == [200] * SLOTS


@pytest.mark.parametrize(("busy", "status"), [(SLOTS, 429), (SLOTS - 1, 422)])
def test_a_huge_prompt_is_refused_while_health_answers_and_streams_flow(server, send, busy, status):
    holders = fill_slots(server, send)
    for holder in holders[2 : 2 + SLOTS - busy]:
        holder.close()
    wait_until(lambda: in_flight(server) == busy, "the slots")
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(server.post, "/generate", {"inputs": "word " * 300_000})
        while True:
            assert server.get("/health").ok
            raw_http.read_until(holders[1], b"data: ")
            if huge.done():
                break
    assert huge.result().status_code == status


def test_idle_connections_cannot_lock_others_out(server, send):
    stream = send(raw_http.post("/generate_stream", ENDLESS))
    raw_http.read_until(stream, b"data: ")
    idle = []
    for _ in range(limits.MAX_CONNECTIONS // 100 + 2):
        idle += [send(b"") for _ in range(100)]
        assert server.get("/health").ok
    assert psutil.Process(server.router_pid()).num_fds() < limits.MAX_CONNECTIONS + 100
    assert raw_http.read_reply(idle[0]).status in (429, 408)  # whichever limit it met first
    assert server.post("/generate", SHORT).ok
    assert in_flight(server) == 1


def test_bodies_in_flight_are_bounded_and_small_requests_go_on(server, send):
    body = json.dumps({**SHORT, "padding": "x" * 1_900_000}).encode()
    kv_tokens = server.get("/info").json()["max_batch_total_tokens"]
    most = (limits.BUDGET_BYTES["cpu"] + limits.BUDGET_BYTES_PER_KV_TOKEN * kv_tokens) * 3 // 4 // (len(body) - 1)
    count = ROUTER_HEADROOM_BYTES // len(body) + 20  # more than the router could hold
    unfinished = raw_http.post("/generate", body)[:-1]
    uploads = []
    for index in range(count):
        uploads.append(send(unfinished))
        if index % 20 == 0:
            assert server.get("/health").ok
            assert server.post("/generate", SHORT).ok
    wait_until(lambda: len(answered(uploads)) >= count - most, "the refusals")
    refusals = [raw_http.read_reply(connection) for connection in answered(uploads)]
    assert any(reply.status == 429 and "requests in flight hold" in reply.json()["error"] for reply in refusals)
    assert {reply.status for reply in refusals} <= {429, 408}
    for connection in uploads:
        connection.close()
    wait_until(lambda: raw_http.read_reply(send(unfinished + b"}")).status == 200, "the budget to be free again")


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        pytest.param("/generate", {"inputs": "a", "parameters": {"stop": [0] * 600_000}}, 422, id="wrong items"),
        pytest.param("/generate", {"inputs": "a", "x": [{}] * 450_000}, 422, id="objects"),
        pytest.param("/generate", {**SHORT, "x": ["["] * 350_000}, 200, id="strings"),
        pytest.param("/vertex", {"instances": [{}] * 90_000}, 422, id="instances"),
        pytest.param("/v1/completions", {"prompt": [0.5] * 350_000}, 422, id="union"),
    ],
)
def test_bodies_that_swell_when_parsed(server, send, path, body, status):
    connections = [send(raw_http.post(path, body)) for _ in range(SLOTS)]
    assert server.get("/health").ok
    for reply in map(raw_http.read_reply, connections):
        assert reply.status == status
        assert len(reply.body) < 1000


def test_sigterm_refuses_new_work_and_finishes_the_rest(tiny_model):
    with Server(tiny_model, "--threads", 1) as server, raw_http.connect(server.url) as running:
        body = {"inputs": "Once", "parameters": {"max_new_tokens": 50}}
        expected = server.post("/generate", body).json()
        (shard,) = map(psutil.Process, server.shard_pids())
        shard.suspend()
        running.sendall(raw_http.post("/generate", body))
        wait_until(lambda: in_flight(server) == 1, "admission")
        server.process.send_signal(signal.SIGTERM)
        server.wait_for_log("Draining: finishing")
        wait_until(lambda: server.post("/generate", {"inputs": "a " * 4000}).status_code == 503, "a refusal")
        health = server.get("/health")
        assert (health.status_code, health.json()) == (503, {"error": "unhealthy", "error_type": "healthcheck"})
        shard.resume()
        assert raw_http.read_reply(running).json() == expected
        assert server.wait() == 0
