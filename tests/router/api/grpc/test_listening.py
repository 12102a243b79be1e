"""Who gets a port or a path, and what happens to gRPC clients when a launch ends."""

import asyncio
import re
import signal
import socket

import grpc
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from lockstep.proto.client import Client
from lockstep.proto.runtime.errors import StartupError
from lockstep.router.api.grpc.unix_socket import UnixRelay
from tests.support.checkpoints import write_checkpoint
from tests.support.rpc import KEY, TgiClient, refused, tgi_request
from tests.support.server import TIMEOUT_S, Server


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("small"), vocab_size=300)


def listen_once(path):
    async def listen():
        relay = UnixRelay(str(path), on_disconnect=lambda peer: None)
        await relay.listen()
        await relay.close()

    asyncio.run(listen())


@pytest.mark.parametrize("flag", ["--grpc-uds", "--grpc-port"])
def test_a_second_launch_is_refused_what_the_first_holds(small_model, guarded, socket_path, flag):
    value = socket_path if flag == "--grpc-uds" else guarded.grpc_port
    second = Server(small_model, flag, value, "--threads", 1).start()
    try:
        assert second.wait() == 1
    finally:
        second.kill()
    assert flag in second.log().splitlines()[-1]
    assert "Connected" not in second.log()
    with Client(f"unix://{socket_path}", api_key=KEY) as client:
        assert client.info().max_concurrent_requests == 4


def test_a_launch_that_starts_at_the_same_time_cannot_share_either(guarded, socket_path):
    """It would have passed the launcher's early check, and so meets the router's own."""
    with pytest.raises(StartupError, match="Another launch is serving"):
        listen_once(socket_path)
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", guarded.grpc_port), reuse_port=True).close()
    with Client(f"unix://{socket_path}", api_key=KEY) as client:
        assert client.info().max_concurrent_requests == 4


def test_the_socket_behind_the_path_serves_only_the_relay(guarded):
    connections = psutil.Process(guarded.router_pid()).net_connections("unix")
    [name] = {each.laddr[1:] for each in connections if re.fullmatch("@lockstep-[0-9a-f]+", each.laddr)}
    with Client(f"unix-abstract:{name}", api_key=KEY) as client, refused("PERMISSION_DENIED"):
        client.info()


def test_only_a_dead_socket_is_replaced(tmp_path):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as foreign:
        foreign.bind(str(path))
        foreign.listen()
        with pytest.raises(StartupError, match="Another server is listening"):
            listen_once(path)
    assert path.is_socket()
    listen_once(path)
    assert not list(tmp_path.iterdir())

    path.write_text("precious")
    with pytest.raises(StartupError, match="not a socket"):
        listen_once(path)
    assert path.read_text() == "precious"


@pytest.mark.parametrize("name", ["missing/s", "s" * 120])
def test_an_impossible_path_names_the_flag(tmp_path, name):
    with pytest.raises(StartupError, match="--grpc-uds"):
        listen_once(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_abandoned_batches_and_watchers_do_not_hold_up_a_drain(small_model, tmp_path):
    path = tmp_path / "s"
    # Longer than the test waits, so only the batches' expiry can end the drain.
    flags = ["--graceful-termination-timeout", 10 * TIMEOUT_S, "--grpc-port", 0, "--grpc-uds", path, "--threads", 1]
    with (
        Server(small_model, *flags) as server,
        TgiClient(f"127.0.0.1:{server.grpc_port}") as over_tcp,
        TgiClient(f"unix://{path}") as over_unix,
    ):
        for client in (over_tcp, over_unix):
            client.start(0, tgi_request(0, "a", 2000))
        watch = HealthStub(over_tcp.channel).Watch(HealthCheckRequest(), timeout=10 * TIMEOUT_S)
        assert next(watch).status == HealthCheckResponse.SERVING
        server.process.send_signal(signal.SIGTERM)
        server.wait_for_log("Draining")
        with pytest.raises(grpc.RpcError) as refusal:
            over_tcp.start(1, tgi_request(0, "a", 1))
        # gRPC itself says CANCELLED to a call that arrives just as the port closes.
        assert refusal.value.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
        assert server.wait() == 0
    assert not list(tmp_path.iterdir())
    assert "Traceback" not in server.log()
