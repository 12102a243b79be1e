"""Mixed requests, and their answers in a form that can be compared bit for bit."""

import contextlib
import itertools
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import requests

from tests.support.server import TIMEOUT_S, wait_until

CLIENTS = 12


def _mixed_requests():
    draw = random.Random(0)
    for chat, stream, sampled, _ in itertools.product((False, True), (False, True), (False, True), range(3)):
        text = " ".join(draw.choices(["the", "same", "answer", "under", "any", "load"], k=draw.randint(5, 80)))
        body = {"model": "chat", "stream": stream, "max_tokens": draw.randint(20, 60), "temperature": 0}
        if sampled:
            body |= {"temperature": 0.9, "seed": draw.getrandbits(62)}
        if chat:
            messages = [{"role": "user", "content": text}]
            yield "/v1/chat/completions", body | {"messages": messages, "logprobs": True, "top_logprobs": 2}
        else:
            yield "/v1/completions", body | {"prompt": text, "logprobs": 2}


REQUESTS = list(_mixed_requests())


@dataclass
class Answer:
    tokens: list = field(default_factory=list)  # each with its logprob and its top logprobs
    finish_reason: str | None = None

    def add(self, reply):
        for choice in reply["choices"]:
            if (scores := choice.get("logprobs")) and "tokens" in scores:
                self.tokens += zip(scores["tokens"], scores["token_logprobs"], scores["top_logprobs"], strict=True)
            elif scores:
                self.tokens += scores["content"]
            self.finish_reason = choice["finish_reason"] or self.finish_reason


def ask(url, path, body):
    """A stream that is cut has no finish reason. Any other failure raises."""
    answer = Answer()
    with requests.post(url + path, json=body, stream=True, timeout=TIMEOUT_S) as response:
        assert response.status_code == 200, response.text
        if not body["stream"]:
            answer.add(response.json())
            return answer
        with contextlib.suppress(requests.exceptions.ChunkedEncodingError):
            for line in response.iter_lines(chunk_size=None):
                if line.startswith(b"data: {") and "error" not in (frame := json.loads(line.removeprefix(b"data:"))):
                    answer.add(frame)
    return answer


class Traffic:
    """Clients that ask without a pause until the block ends. `answers` holds (index in REQUESTS, answer)."""

    def __init__(self, url):
        self._url, self._done, self._turns = url, threading.Event(), itertools.count()
        self.answers = []

    def __enter__(self):
        self._pool = ThreadPoolExecutor(CLIENTS)
        self._clients = [self._pool.submit(self._keep_asking) for _ in range(CLIENTS)]
        return self

    def __exit__(self, *exception):
        self._done.set()
        self._pool.shutdown()
        for client in self._clients:
            client.result()

    def wait_for_a_round(self):
        count = len(self.answers) + len(REQUESTS)
        wait_until(lambda: len(self.answers) >= count or self._done.is_set(), "more answers")

    def _keep_asking(self):
        try:
            while not self._done.is_set():
                index = next(self._turns) % len(REQUESTS)
                self.answers.append((index, ask(self._url, *REQUESTS[index])))
        finally:
            self._done.set()
