"""Seeded requests for every API, each reduced to the part of its answer that must never change."""

import json
from collections.abc import Callable
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

import grpc

from lockstep.proto import generate_pb2, generate_pb2_grpc
from lockstep.proto.client import Client
from tests.support import raw_http
from tests.support.server import TIMEOUT_S

WORDS = ["the", "a", "of", "river", "stone", "light", "über", "龘", "🦜", "runs", "slowly", "and", "then", "7", "\n"]
SCHEMA = {"properties": {"n": {"type": "integer"}, "ok": {"type": "boolean"}}, "required": ["n", "ok"]}
TOOL = {"type": "function", "function": {"name": "count", "parameters": SCHEMA}}
ADAPTERS = ("a", "b")
CLEAR_STATUSES = {429: "overloaded", 424: "generation", 503: "unavailable"}
CLEAR_CODES = {
    grpc.StatusCode.RESOURCE_EXHAUSTED: "overloaded",
    grpc.StatusCode.INTERNAL: "generation",
    grpc.StatusCode.UNAVAILABLE: "unavailable",
}
INVALID = [
    b'{"inputs": "a", "parameters": {"top_k": 0.5}}',
    b'{"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "(ab"}}}',
    b'{"inputs": "%b"}' % (b"word " * 5000),
    b'{"inputs": "\\ud83e"',
    b"[" * 1000,
]


class Refused(Exception):
    """A clear error that load or a fault explains. Any other exception is a finding."""


@dataclass(frozen=True, eq=False)
class Case:
    kind: str
    # Takes the server and a function to call between reads, which may dawdle or raise.
    ask: Callable


def catalogue(random, size):
    prefixes = [_text(random, random.randint(20, 80)) for _ in range(4)]
    makers = [_native, _native_stream, _completion, _chat_stream, _tool_call, _long_grammar, _vertex, _grpc, _tgi_grpc]
    return [
        Case(maker.__name__.lstrip("_"), maker(random, random.choice(prefixes) + _text(random, random.randint(1, 30))))
        for maker in (makers[index % len(makers)] for index in range(size))
    ]


def send_invalid(server, random):
    reply = raw_http.exchange(server.url, raw_http.post("/generate_stream", random.choice(INVALID)))
    assert reply.status in (400, 422, 429), reply
    assert reply.json()["error"]


def send_and_leave(server, random, linger):
    """Hangs up on an unstreamed request, half the time before all of it is sent."""
    request = raw_http.post("/generate", {"inputs": _text(random, 40)})
    with raw_http.connect(server.url) as connection:
        connection.sendall(request[: random.choice([len(request), random.randrange(len(request))])])
        linger()


def _text(random, words):
    return " ".join(random.choices(WORDS, k=words))


def _parameters(random):
    choices = [
        {},
        {"temperature": 0.8, "top_k": 4},  # repeats itself, so drafts are made
        {"temperature": 1.2, "top_p": 0.9, "repetition_penalty": 1.1},
        {"do_sample": True, "grammar": {"type": "regex", "value": "(stone |river )+"}},
        {"do_sample": True, "grammar": {"type": "json", "value": SCHEMA}},
        {"typical_p": 0.8, "stop": ["ing"], "watermark": True},
    ]
    common = {"seed": random.getrandbits(64), "max_new_tokens": random.randint(1, 96), "details": True}
    return {**common, "top_n_tokens": random.choice([0, 0, 3]), **random.choice(choices)}


def _openai(random, **body):
    model = random.choice(["tgi", *ADAPTERS])
    return {"model": model, "seed": random.getrandbits(63), "max_tokens": random.randint(1, 64), **body}


def _native(random, prompt):
    parameters = {**_parameters(random), "decoder_input_details": random.random() < 0.3}
    return partial(post, "/generate", {"inputs": prompt, "parameters": parameters})


def _native_stream(random, prompt):
    def ask(server, pace):
        frames = _events("/generate_stream", body, server, pace)
        assert frames[-1]["details"], "the stream ended without its last frame or an error"
        return frames

    body = {"inputs": prompt, "parameters": _parameters(random)}
    return ask


def _completion(random, prompt):
    body = _openai(random, prompt=prompt, n=random.randint(1, 2), logprobs=2, echo=random.random() < 0.3)
    return lambda server, pace: post("/v1/completions", body, server, pace)["choices"]


def _chat_stream(random, prompt):
    def ask(server, pace):
        *chunks, done = _events("/v1/chat/completions", body, server, pace)
        assert done == "[DONE]"
        choices = [chunk["choices"][0] for chunk in chunks]
        logprobs = [entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]]
        return "".join(choice["delta"].get("content") or "" for choice in choices), logprobs

    body = _openai(random, messages=[{"role": "user", "content": prompt}], stream=True, logprobs=True)
    return ask


def _tool_call(random, prompt):
    def ask(server, pace):
        (choice,) = post("/v1/chat/completions", body, server, pace)["choices"]
        return [call["function"] for call in choice["message"].get("tool_calls") or []], choice["logprobs"]

    messages = [{"role": "user", "content": prompt}]
    body = _openai(random, messages=messages, tools=[TOOL], tool_choice="required", max_tokens=48, logprobs=True)
    return ask


def _long_grammar(random, prompt):
    """Their lexers grow with every token, so matchers are dropped and built again all the time."""
    bounded = {"type": "string", "minLength": 4000, "maxLength": random.choice([100_000, random.randint(5000, 9000)])}
    grammar = random.choice([{"type": "json", "value": bounded}, {"type": "regex", "value": r"[\w ]{100000}!"}])
    parameters = {"grammar": grammar, "do_sample": True, "seed": random.getrandbits(64), "max_new_tokens": 300}
    return partial(post, "/generate", {"inputs": prompt[-60:], "parameters": {**parameters, "details": True}})


def _vertex(random, prompt):
    instances = [{"inputs": prompt, "parameters": _parameters(random)} for _ in range(2)]
    return partial(post, "/vertex", {"instances": instances})


def _grpc(random, prompt):
    def ask(server, pace):
        tokens = []
        with (
            _clear_grpc_errors(),
            Client(f"127.0.0.1:{server.grpc_port}") as client,
            closing(client.stream(prompt, timeout=TIMEOUT_S, **parameters)) as messages,
        ):
            for message in messages:
                tokens += [(token.id, token.logprob) for token in message.tokens]
                pace()
        assert message.HasField("finish")
        return tokens

    parameters = {"seed": random.getrandbits(64), "temperature": 0.9, "max_new_tokens": random.randint(1, 96)}
    return ask


def _tgi_grpc(random, prompt):
    def ask(server, pace):
        # Batches belong to a connection, which channels of one process would otherwise share.
        options = [("grpc.use_local_subchannel_pool", 1)]
        with _clear_grpc_errors(), grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", options) as channel:
            stub = generate_pb2_grpc.TextGenerationServiceStub(channel)
            reply = stub.Prefill(generate_pb2.PrefillRequest(batch={"id": 1, "requests": [request]}), timeout=TIMEOUT_S)
            steps = list(reply.generations)
            try:
                while reply.HasField("batch"):
                    pace()
                    reply = stub.Decode(generate_pb2.DecodeRequest(batches=[reply.batch]), timeout=TIMEOUT_S)
                    steps += reply.generations
            finally:
                stub.ClearCache(generate_pb2.ClearCacheRequest(), timeout=TIMEOUT_S)
        return [pair for step in steps for pair in zip(step.tokens.ids, step.tokens.logprobs, strict=True)]

    neutral = {"temperature": 1, "top_p": 1, "typical_p": 1, "repetition_penalty": 1}
    request = generate_pb2.Request(
        inputs=prompt,
        truncate=200,
        parameters={**neutral, "do_sample": True, "seed": random.getrandbits(64)},
        stopping_parameters={"max_new_tokens": random.randint(1, 32)},
    )
    return ask


def post(path, body, server, pace=None):
    response = server.post(path, body)
    _check_status(response)
    return response.json()


def _events(path, body, server, pace):
    events = []
    with server.post(path, body, stream=True) as response:
        _check_status(response)
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b"data: "):
                events.append("[DONE]" if line == b"data: [DONE]" else json.loads(line[6:]))
                if "error" in events[-1]:
                    assert "replica" in str(events[-1]["error"]), events[-1]
                    raise Refused("generation")
                pace()
    return events


def _check_status(response):
    if response.status_code in CLEAR_STATUSES:
        assert response.status_code == 429 or "replica" in response.text, response.text
        raise Refused(CLEAR_STATUSES[response.status_code])
    assert response.status_code == 200, response.text


@contextmanager
def _clear_grpc_errors():
    try:
        yield
    except grpc.RpcError as error:
        if error.code() not in CLEAR_CODES or not any(word in error.details() for word in ("replica", "overloaded")):
            raise
        raise Refused(CLEAR_CODES[error.code()]) from None
