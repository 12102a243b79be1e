import pytest


@pytest.fixture
def env(hub, tmp_path):
    return hub.env(tmp_path)
