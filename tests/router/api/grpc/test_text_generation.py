"""lockstep.v1.TextGeneration: its Python clients, foreign ones, statuses, health and reflection."""

import asyncio
import json
import shutil
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from lockstep.proto import lockstep_pb2 as pb
from lockstep.proto.client import AsyncClient, Chat, Client
from tests.support.rpc import KEY, TgiClient, frozen, ids_of, refused, tgi_request
from tests.support.server import TIMEOUT_S, wait_until

PROMPT = "Once upon a time"
QUESTION = [{"role": "user", "content": "Où est Paris?"}]


def target(server):
    return f"127.0.0.1:{server.grpc_port}"


@pytest.fixture(scope="module")
def client(tiny):
    with Client(target(tiny)) as client:
        yield client


def ids(reply):
    return [token.id for token in reply.tokens]


def test_one_seeded_request_gives_the_same_ids_through_all_four_apis(tiny, client):
    sampling = {"temperature": 0.8, "top_p": 0.9, "top_k": 500, "repetition_penalty": 1.1, "seed": 2**63 + 5}
    native = tiny.generate(PROMPT, max_new_tokens=24, **sampling)["details"]["tokens"]
    expected = [token["id"] for token in native]
    assert len(set(expected)) > 12

    body = {"prompt": PROMPT, "max_tokens": 24, "return_token_ids": True, **sampling}
    assert tiny.post("/v1/completions", body).json()["choices"][0]["token_ids"] == expected
    assert ids(client.generate(PROMPT, max_new_tokens=24, **sampling)) == expected
    with TgiClient(target(tiny)) as tgi:
        generations = tgi.finish(tgi.start(0, tgi_request(0, PROMPT, 24, sampling)))[0]
    assert ids_of(generations) == expected
    assert [each.tokens.logprobs[0] for each in generations] == pytest.approx([each["logprob"] for each in native])
    assert ids(client.generate(PROMPT, max_new_tokens=24, **{**sampling, "seed": 1})) != expected


def test_a_grammar_gives_the_same_answer_with_speculation(client, guarded):
    # Repetitive, so that there are drafts; with a choice in each round, so that some are wrong and some are illegal.
    rounds = r"( one two three (four|five|six)){12}"
    schema = json.dumps({"type": "array", "items": {"enum": ["one two three", "one two five"]}, "minItems": 8})
    cases = [{"regex": rounds}, {"regex": rounds, "temperature": 1}, {"json_schema": schema, "temperature": 1}]
    with Client(target(guarded), api_key=KEY) as speculating:
        for case in cases:
            options = {"max_new_tokens": 120, "seed": 4, "top_n_tokens": 2, **case}
            assert speculating.generate(PROMPT, **options).tokens == client.generate(PROMPT, **options).tokens
    assert guarded.metric("lockstep_accepted_draft_tokens_total") > 0


def test_text_chat_and_ids_are_one_prompt(tiny, client):
    tokenized = client.tokenize(Chat(QUESTION))
    over_http = tiny.post("/chat_tokenize", {"messages": QUESTION}).json()
    assert tokenized.text == over_http["templated_text"]
    spans = [(token["id"], token["start"], token["stop"]) for token in over_http["tokenize_response"]]
    assert [(token.id, token.start, token.stop) for token in tokenized.tokens] == spans
    first, *others = (
        client.generate(each, max_new_tokens=6) for each in (Chat(QUESTION), tokenized.text, ids(tokenized))
    )
    assert [other.tokens for other in others] == [first.tokens] * 2
    assert not client.tokenize(Chat(QUESTION, {"add_generation_prompt": False})).text.endswith("assistant\n")


def test_a_stream_opens_with_the_prompt_and_closes_with_the_finish(client):
    options = {"regex": "red green blue pink", "stop": ["green blue"], "temperature": 1, "prompt_logprobs": True}
    first, *rest = messages = list(client.stream(PROMPT, top_n_tokens=2, **options))
    assert "".join(message.text for message in messages) == "red "
    assert [token.HasField("logprob") for token in first.prompt_tokens] == [False, True, True, True]
    assert not any(message.prompt_tokens for message in rest)
    assert [message.HasField("finish") for message in messages] == [False] * len(rest) + [True]
    finish, tokens = messages[-1].finish, [token for message in messages for token in message.tokens]
    assert (finish.reason, finish.prompt_tokens) == (pb.FINISH_REASON_STOP_SEQUENCE, 4)
    assert finish.generated_tokens == len(tokens)
    assert list(client.generate(PROMPT, top_n_tokens=2, seed=finish.seed, **options).tokens) == tokens


def test_the_async_client_agrees(tiny, client):
    async def ask():
        async with AsyncClient(target(tiny)) as other:
            return await other.generate(PROMPT, max_new_tokens=6), await other.tokenize(PROMPT), await other.info()

    assert asyncio.run(ask()) == (client.generate(PROMPT, max_new_tokens=6), client.tokenize(PROMPT), client.info())
    assert client.info().max_total_tokens == tiny.get("/info").json()["max_total_tokens"]


def test_the_client_imports_nothing_heavy():
    script = "import sys, lockstep.proto.client; print({'torch', 'pydantic', 'aiohttp'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


FOREIGN_CLIENT = """
import sys, grpc, lockstep_pb2 as pb, lockstep_pb2_grpc as stubs
request = pb.GenerateRequest(prompt={"text": sys.argv[2]}, parameters={"max_new_tokens": 6})
print([token.id for reply in stubs.TextGenerationStub(grpc.insecure_channel(sys.argv[1])).Generate(request)
       for token in reply.tokens])
"""


def test_a_stub_built_from_the_proto_alone_works(tiny, client, tmp_path):
    shutil.copy(Path(pb.__file__).with_name("lockstep.proto"), tmp_path)
    protoc = ["-m", "grpc_tools.protoc", "-I.", "--python_out=.", "--grpc_python_out=.", "lockstep.proto"]
    subprocess.run([sys.executable, *protoc], cwd=tmp_path, check=True)
    printed = subprocess.check_output([sys.executable, "-c", FOREIGN_CLIENT, target(tiny), PROMPT], cwd=tmp_path)
    assert json.loads(printed) == ids(client.generate(PROMPT, max_new_tokens=6))


def test_reflection_describes_every_service(guarded):
    with grpc.insecure_channel(target(guarded)) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        pool = DescriptorPool(database)
        methods = {name: set(pool.FindServiceByName(name).methods_by_name) for name in database.get_services()}
    assert methods["lockstep.v1.TextGeneration"] == {"Generate", "Tokenize", "Info"}
    assert "Prefill" in methods["generate.v3.TextGenerationService"]
    assert "Check" in methods["grpc.health.v1.Health"]


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_works_by_reflection(tiny, client):
    body = json.dumps({"prompt": {"text": PROMPT}, "parameters": {"max_new_tokens": 1}})
    command = ["grpcurl", "-plaintext", "-d", body, target(tiny), "lockstep.v1.TextGeneration/Generate"]
    assert json.loads(subprocess.check_output(command))["text"] == client.generate(PROMPT, max_new_tokens=1).text


def test_health_needs_no_key(guarded):
    with grpc.insecure_channel(target(guarded)) as channel:
        health = HealthStub(channel)
        assert health.Check(HealthCheckRequest(), timeout=TIMEOUT_S).status == HealthCheckResponse.SERVING
        watch = health.Watch(HealthCheckRequest(service="lockstep.v1.TextGeneration"), timeout=TIMEOUT_S)
        assert next(watch).status == HealthCheckResponse.SERVING
        with refused("NOT_FOUND"):
            health.Check(HealthCheckRequest(service="other"), timeout=TIMEOUT_S)


@pytest.mark.parametrize("key", [None, KEY.lower(), KEY + "4"])
def test_both_services_need_the_exact_key(guarded, socket_path, key):
    for address in (target(guarded), f"unix://{socket_path}"):
        with Client(address, api_key=key) as ours, refused("UNAUTHENTICATED"):
            ours.generate(PROMPT)
        with TgiClient(address, key) as tgis, refused("UNAUTHENTICATED"):
            tgis.ClearCache()


@pytest.mark.parametrize(
    ("prompt", "parameters", "complaint"),
    [
        ("", {}, "empty"),
        ([49152], {}, "token id 49152"),
        (Chat([]), {}, "`messages`"),
        (PROMPT, {"temperature": float("nan")}, "`temperature`"),
        (PROMPT, {"max_new_tokens": 0}, "`max_new_tokens`"),
        (PROMPT, {"regex": "(" + "é" * 9000}, "grammar is not valid"),
    ],
)
def test_a_bad_request_is_an_invalid_argument(client, prompt, parameters, complaint):
    with refused("INVALID_ARGUMENT", complaint):
        client.generate(prompt, **parameters)


def test_the_payload_limit_holds(client):
    with refused("RESOURCE_EXHAUSTED"):
        client.tokenize("a" * 2_000_001)


def test_cancelling_and_deadlines_free_their_places(guarded):
    def dropped():
        return guarded.metric("tgi_request_failure", err="dropped")

    request = pb.GenerateRequest(prompt={"text": PROMPT}).SerializeToString()
    before, received = dropped(), guarded.metric("tgi_request_count")
    with Client(target(guarded), api_key=KEY) as client, grpc.insecure_channel(target(guarded)) as channel:
        generate = channel.unary_stream("/lockstep.v1.TextGeneration/Generate")
        with frozen(guarded):
            calls = [generate(request, metadata=[("authorization", f"Bearer {KEY}")]) for _ in range(4)]
            wait_until(lambda: guarded.metric("tgi_request_count") == received + 4, "four requests")
            with refused("RESOURCE_EXHAUSTED", "overloaded"):
                client.generate(PROMPT)
            for call in calls:
                call.cancel()
            wait_until(lambda: dropped() == before + 4, "the cancelled requests to end")

            def expire_one():
                # On a busy machine the deadline may pass before the request arrives.
                with refused("DEADLINE_EXCEEDED"):
                    client.generate(PROMPT, timeout=0.2)
                return dropped() > before + 4

            wait_until(expire_one, "a request past its deadline to end")
        wait_until(lambda: guarded.metric("tgi_queue_size") + guarded.metric("tgi_batch_current_size") == 0)
        assert client.generate(PROMPT, max_new_tokens=2).finish.generated_tokens == 2
