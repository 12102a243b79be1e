import openai
import pytest
from huggingface_hub import constants

from tests.support.server import TIMEOUT_S


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    """Otherwise the hub's client fetches a list from huggingface.co to build its User-Agent."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture(scope="session")
def connect():
    """Gives OpenAI's own client for a server."""
    return lambda server: openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0, timeout=TIMEOUT_S)


@pytest.fixture(scope="session")
def client(connect, tiny):
    with connect(tiny) as client:
        yield client
