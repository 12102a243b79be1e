"""What every way of installing is checked with."""

import subprocess

from lockstep.proto.client import Client
from tests.launcher.helpers import answer

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "response_format": {"type": "regex", "value": "yes|no"}}


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def assert_serves_everything(server, expected):
    assert answer(server) == expected
    assert server.post("/v1/chat/completions", CHAT).json()["choices"][0]["message"]["content"] in ("yes", "no")
    assert server.get("/docs").ok and server.get("/metrics").ok
    with Client(f"127.0.0.1:{server.grpc_port}") as client:
        assert client.info().model_id == server.get("/info").json()["model_id"]
