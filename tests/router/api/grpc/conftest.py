import pytest

from tests.support.rpc import KEY
from tests.support.server import SMALL_CACHE, Server


@pytest.fixture(scope="session")
def socket_path(tmp_path_factory):
    return tmp_path_factory.mktemp("rpc") / "tgi-0"


@pytest.fixture(scope="session")
def guarded(tiny_model, socket_path):
    """The tiny model again: with a key, a Unix socket, speculation and room for four requests."""
    flags = ["--grpc-port", 0, "--grpc-uds", socket_path, "--api-key", KEY, "--speculate", 4, "--threads", 1]
    flags += ["--max-concurrent-requests", 4, *SMALL_CACHE]
    with Server(tiny_model, *flags) as server:
        yield server
    assert server.process.returncode == 0
    assert "Traceback" not in server.log()
