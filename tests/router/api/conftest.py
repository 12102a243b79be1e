import anthropic
import openai
import pytest

from tests.support.server import TIMEOUT_S


@pytest.fixture(scope="session")
def connect():
    """Gives OpenAI's own client for a server."""
    return lambda server: openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0, timeout=TIMEOUT_S)


@pytest.fixture(scope="session")
def client(connect, tiny):
    with connect(tiny) as client:
        yield client


@pytest.fixture(scope="session")
def connect_anthropic():
    def connect(server, **key):
        return anthropic.Anthropic(base_url=server.url, max_retries=0, timeout=TIMEOUT_S, **(key or {"api_key": "-"}))

    return connect
