"""How long /health waits while a burst of the largest conversations arrives."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection

from benchmarks.router.streaming import Router

_TURN = [{"role": "user", "content": "And then?"}, {"role": "assistant", "content": "Nothing."}]
_CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at": "this"}'}}
CONVERSATIONS: dict[str, list] = {
    "text": _TURN,
    "tool calls": [{"role": "assistant", "tool_calls": [_CALL]}, {"role": "tool", "tool_call_id": "1", "content": "A"}],
}


@dataclass(frozen=True)
class Waits:
    slowest_s: float
    # The most CPU time that the router spent during one probe: what a probe waits on a machine with a core to spare.
    busiest_s: float
    statuses: Counter[int]  # of the chats


def measure(router: Router, conversation: str, bodies: int = 100, messages: int = 10_000) -> Waits:
    body = json.dumps({"messages": CONVERSATIONS[conversation] * (messages // 2), "max_tokens": 1}).encode()
    slowest_s = busiest_s = 0.0
    with ThreadPoolExecutor(bodies) as pool:
        chats = [pool.submit(_status, router, "/v1/chat/completions", body) for _ in range(bodies)]
        while not all(chat.done() for chat in chats):
            began, spent = time.perf_counter(), router.cpu_seconds()
            if (status := _status(router, "/health")) != 200:
                raise SystemExit(f"/health answered {status}")
            slowest_s = max(slowest_s, time.perf_counter() - began)
            busiest_s = max(busiest_s, router.cpu_seconds() - spent)
            time.sleep(0.02)
    return Waits(slowest_s, busiest_s, Counter(chat.result() for chat in chats))


def _status(router: Router, path: str, body: bytes | None = None) -> int:
    """On a new connection, as a probe comes."""
    with closing(HTTPConnection("127.0.0.1", router.port)) as connection:
        connection.request("POST" if body else "GET", path, body, {"content-type": "application/json"})
        return connection.getresponse().status
