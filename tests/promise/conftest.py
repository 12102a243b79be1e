import pytest

from tests.promise.answers import SMALL_FLAGS, write_small_model
from tests.support.server import Server


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    return write_small_model(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def plain(small_model):
    """Gives the answers to compare with: one shard, one thread, no cache, no speculation, asked one at a time."""
    with Server(small_model, *SMALL_FLAGS, "--speculate", 0, env={"PREFIX_CACHING": "0"}) as server:
        yield server
