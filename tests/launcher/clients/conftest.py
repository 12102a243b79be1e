"""A small server that is not Lockstep, with the faults that the tools must notice."""

import asyncio
import json
import socket
import threading
from contextlib import ExitStack, contextmanager

import pytest
from aiohttp import web
from typer import Typer
from typer.testing import CliRunner


class OtherServer:
    """Answers `max_tokens` words. Its faults:

    drift: a logprob moves at token 3, and token 5 changes, when other requests are in flight. cache: a logprob moves
    when it has seen the prompt before. mute: no logprobs. plain: no usage. short: half the tokens. cut: streams break
    off. busy: every third request gets 429. empty: no tokens. rogue: of its three replicas, the last
    has another first logprob. down: of three, the middle one is down.
    """

    def __init__(self, faults, api_key):
        self.faults, self.api_key = faults, api_key
        self.bodies, self.in_flight, self.most_in_flight, self.calls = [], 0, 0, 0
        self.hold_until = 0  # requests in flight, before any but a warm-up is answered
        self.keys_seen, self.moved_to = set(), None
        self._full = asyncio.Event()

    async def handle(self, request):
        self.keys_seen.add(request.headers.get("Authorization"))
        if self.moved_to:
            raise web.HTTPTemporaryRedirect(self.moved_to + request.path)
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.Response(status=401)
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "other"}]})
        replica = request.headers.get("x-replica", "0")
        if request.path == "/info" and {"rogue", "down"} & set(self.faults):
            return web.json_response({"num_replicas": 3})
        if "down" in self.faults and replica == "1":
            return web.json_response({"error": "replica 1 is down"}, status=503)
        if request.path not in ("/v1/completions", "/v1/chat/completions"):
            return web.Response(status=404, text="<html>Not found</html>")
        self.calls += 1
        if "busy" in self.faults and self.calls % 3 == 0:
            return web.json_response({"error": {"message": "too busy"}}, status=429)
        body = await request.json()
        seen = body in self.bodies
        self.bodies.append(body)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            if self.in_flight >= self.hold_until:
                self._full.set()
            if body.get("ignore_eos"):
                await self._full.wait()
            return self._stream(body) if body.get("stream") else self._answer(body, seen, replica)
        finally:
            self.in_flight -= 1

    def _answer(self, body, seen, replica):
        count = 0 if "empty" in self.faults else body["max_tokens"]
        tokens, logprobs = [f" w{n}" for n in range(count)], [-1.0] * count
        # Traffic is told by the prompts seen, not by timing, so that the test cannot miss it.
        crowded = len({json.dumps(each) for each in self.bodies}) > 3
        if "drift" in self.faults and crowded and count >= 5:
            logprobs[2], tokens[4] = -1.0000001, " other"
        if ("cache" in self.faults and seen) or ("rogue" in self.faults and replica == "2"):
            logprobs[0] = -1.5
        if "messages" in body:
            scores = {"content": [{"token": t, "logprob": p} for t, p in zip(tokens, logprobs, strict=True)]}
            choice = {"message": {"content": "".join(tokens)}}
        else:
            scores, choice = {"tokens": tokens, "token_logprobs": logprobs}, {"text": "".join(tokens)}
        choice["logprobs"] = None if "mute" in self.faults else scores
        return web.json_response({"choices": [choice]}, headers={"x-replica": replica})

    def _stream(self, body):
        count = body.get("max_tokens", 2) // (2 if "short" in self.faults else 1)
        frames = [{"choices": [{"text": "w", "delta": {"content": f"w{n}\x1b[2J"}}]} for n in range(count)]
        if "cut" not in self.faults or body.get("prompt") == "Hello":
            frames[-1]["choices"][0]["finish_reason"] = "stop"
        if "plain" not in self.faults:
            usage = {"prompt_tokens": len(body.get("prompt", "").split()), "completion_tokens": count}
            frames.append({"choices": [], "usage": usage})
        lines = [": comment", *(f"data: {json.dumps(frame)}" for frame in frames), "data: [DONE]"]
        return web.Response(text="".join(f"{line}\r\n\r\n" for line in lines), content_type="text/event-stream")


@contextmanager
def serving(server):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", server.handle)
    runner, loop = web.AppRunner(app, shutdown_timeout=1), asyncio.new_event_loop()
    listener = socket.create_server(("127.0.0.1", 0))
    server.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, listener).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.fixture
def other():
    with ExitStack() as servers:
        yield lambda *faults, api_key=None: servers.enter_context(serving(OtherServer(faults, api_key)))


@pytest.fixture
def nobody():
    """The URL of a port that is ours, and on which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def invoke(command, *arguments, input=None, key=None):
    app = Typer(rich_markup_mode=None)  # plain errors, whatever the terminal's width
    app.command()(command)
    words = [str(argument) for argument in arguments]
    return CliRunner().invoke(app, words, input=input, env={"LOCKSTEP_API_KEY": key}, catch_exceptions=False)


@pytest.fixture
def run():
    return invoke
