import asyncio
from collections import Counter
from contextlib import ExitStack

import pytest
from aiohttp import web

from lockstep.proto.identity import fingerprint
from tests.launcher.clients.conftest import serving


class ScriptedServer:
    """Answers each prompt with itself as one token. `script` has, by prompt, the statuses that come before that."""

    def __init__(self):
        self.script, self.calls, self.healthy = {}, Counter(), True
        self.hold = {}  # a prompt is not answered before this many requests have come
        self.in_flight = self.most_in_flight = self.received = 0

    async def handle(self, request):
        if request.path == "/info":
            return web.json_response({"max_concurrent_requests": 8, "num_replicas": 2})
        if request.path == "/v1/models":
            return web.json_response({"data": []})
        if request.path not in ("/health", "/v1/completions"):
            return web.Response(status=404)
        if not self.healthy or request.path == "/health":
            return web.Response(status=200 if self.healthy else 503)
        prompt = (await request.json())["prompt"]
        self.received += 1
        if statuses := self.script.get(prompt):
            self.calls[prompt] += 1
            return web.json_response({"error": f"scripted {statuses[0]}"}, status=statuses.pop(0))
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        while self.received < self.hold.get(prompt, 0):
            await asyncio.sleep(0.01)
        self.in_flight -= 1
        proof = {"release": "0.2.0", "fingerprint": fingerprint({}), "tokens": [[[1, -0.5, prompt]]]}
        return web.json_response({"id": "cmpl-1", "choices": [{"text": prompt}], "lockstep": proof})


@pytest.fixture
def scripted():
    with ExitStack() as servers:
        yield servers.enter_context(serving(ScriptedServer()))
