"""Small requests whose answers are tens of megabytes."""

import json
import random

import grpc
import pytest

from lockstep.proto import lockstep_pb2 as pb
from lockstep.proto.client import Client
from lockstep.proto.lockstep_pb2_grpc import TextGenerationStub
from tests.shard.planning.test_memory import status_bytes
from tests.support.checkpoints import write_checkpoint
from tests.support.rpc import TgiClient, tgi_request
from tests.support.server import Server, wait_until

CHOICES = 64
GROWTH_BYTES = 48 << 20  # as Python objects, each of these answers takes over twice that
PROMPT = random.Random(0).choices(range(3, 300), k=1500)
SCORED = {"prompt": PROMPT, "echo": True, "logprobs": 5, "max_tokens": 1, "temperature": 0}
CHAT = {
    "messages": [{"role": "user", "content": "Hi"}],
    "logprobs": True,
    "top_logprobs": 5,
    "max_tokens": 1000,
    "ignore_eos": True,
    "temperature": 0,
}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=300, max_position_embeddings=1 << 14)
    with Server(model, "--threads", 1, "--max-batch-total-tokens", 1 << 17, "--grpc-port", 0) as server:
        yield server, status_bytes(server.router_pid(), "VmHWM")


@pytest.fixture
def server(launch):
    server, peak_at_start = launch
    yield server
    assert status_bytes(server.router_pid(), "VmHWM") - peak_at_start < GROWTH_BYTES
    wait_until(lambda: server.metric("lockstep_held_bytes") == 0, "an empty budget")


def choices(response):
    assert response.status_code == 200, response.text
    if response.headers["content-type"] == "application/json":
        return response.json()["choices"]
    events = [line.removeprefix(b"data: ") for line in response.content.split(b"\n") if line.startswith(b"data: {")]
    return sorted((json.loads(event)["choices"][0] for event in events), key=lambda choice: choice["index"])


@pytest.mark.parametrize(
    ("path", "body", "stream", "tokens"),
    [
        ("/v1/completions", SCORED, False, len(PROMPT) + 1),
        ("/v1/completions", SCORED, True, len(PROMPT) + 1),
        ("/v1/chat/completions", CHAT, False, CHAT["max_tokens"]),
    ],
)
def test_many_choices_with_top_lists(server, path, body, stream, tokens):
    (alone,) = choices(server.post(path, body))
    assert len(alone["logprobs"].get("tokens") or alone["logprobs"]["content"]) == tokens
    together = choices(server.post(path, {**body, "n": CHOICES, "stream": stream}))
    assert [choice["index"] for choice in together] == list(range(CHOICES))
    assert all({**choice, "index": 0} == alone for choice in together)


def test_a_prompt_is_scored_once_for_all_its_choices(server):
    body = {**SCORED, "prompt": PROMPT[::-1], "logprobs": 0, "n": 8}
    cached = server.metric("lockstep_cached_prompt_tokens_total")
    assert len({json.dumps(choice["logprobs"]) for choice in choices(server.post("/v1/completions", body))}) == 1
    assert server.metric("lockstep_cached_prompt_tokens_total") - cached == 7 * (len(PROMPT) // 16 * 16)


def test_a_small_answer_has_a_length(server):
    response = server.post("/v1/completions", {**SCORED, "prompt": PROMPT[:9]})
    assert int(response.headers["content-length"]) == len(response.content)


def test_long_grpc_replies_are_whole_in_one_message(server):
    text, target = "7" * 5000, f"127.0.0.1:{server.grpc_port}"
    expected = server.generate(text, max_new_tokens=1, decoder_input_details=True)["details"]["prefill"]
    ids, logprobs = ([token[key] for token in expected] for key in ("id", "logprob"))
    with Client(target) as client, TgiClient(target) as tgi:
        assert [span.id for span in client.tokenize(text).tokens] == ids
        first, *rest = client.stream(text, max_new_tokens=100, ignore_eos=True, prompt_logprobs=True, top_n_tokens=5)
        [scored] = tgi.start(0, tgi_request(0, text, 1, prefill_logprobs=True)).generations
    assert [(token.id, len(token.top)) for token in first.prompt_tokens[1:]] == [(id, 5) for id in ids[1:]]
    assert [token.logprob for token in first.prompt_tokens[1:]] == scored.prefill_tokens.logprobs[1:] == logprobs[1:]
    assert not any(message.prompt_tokens for message in rest)


def test_a_grpc_reply_is_in_the_budget_until_its_client_takes_it(server):
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    parameters = {"max_new_tokens": 1, "prompt_logprobs": True, "top_n_tokens": 5}
    request = pb.GenerateRequest(prompt={"token_ids": {"ids": PROMPT * 3}}, parameters=parameters)
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", options) as channel:
        size = next(TextGenerationStub(channel).Generate(request)).ByteSize()
        wait_until(lambda: server.metric("lockstep_held_bytes") == 0, "an empty budget")
        unread = TextGenerationStub(channel).Generate(request)
        wait_until(lambda: server.metric("lockstep_held_bytes") > 3 * size, "the reply to be counted")
        assert next(unread).ByteSize() == size
