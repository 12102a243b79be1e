"""What one launch records, another with another name and shard count verifies, behind a router too."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import grpc
import pytest
from aiohttp import web

from lockstep.launcher.clients.batch import commands
from lockstep.launcher.clients.check import check
from lockstep.launcher.clients.images import random_image, user_message
from lockstep.proto import lockstep_pb2 as pb
from lockstep.proto.lockstep_pb2_grpc import TextGenerationStub
from lockstep.proto.results import checksum, digest
from tests.launcher.clients.batch.files import write
from tests.launcher.clients.conftest import invoke, serving
from tests.support.rpc import TgiClient, tgi_request
from tests.support.server import Server, wait_until
from tests.support.vision import write_idefics3

LIMITS = ("--max-batch-total-tokens", 16_384, "--max-total-tokens", 2048)
TOOL = {"name": "stop", "parameters": {"type": "object", "properties": {}}}
KINDS = 20


def http_request(number):
    """Its route and body, which has no seed. One that would run for long is for a client that leaves."""
    text, picture = f"Question {number}", random_image(random.Random(number))
    asked = {"model": "old", "messages": [user_message(text, [])], "max_tokens": 8}
    tgi = {"inputs": text, "parameters": {"do_sample": True, "max_new_tokens": 8, "details": True}}
    tools = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required", "max_tokens": 40}
    endless, stream = {"stream": True, "max_tokens": 900, "min_tokens": 900}, {"stream": number // KINDS % 2 == 0}
    return [
        ("/v1/chat/completions", asked | {"n": 2, "logprobs": True}),
        ("/v1/chat/completions", asked | tools | stream),
        ("/v1/chat/completions", asked | {"messages": [user_message(text, [picture])]} | stream),
        ("/v1/chat/completions", asked | endless | {"n": 2}),
        ("/v1/completions", {"model": "old", "prompt": [text, text], "max_tokens": 8} | stream),
        ("/v1/completions", {"prompt": text, "stop": [" the end", "e?"]} | endless),
        ("/v1/completions", {"prompt": text, "max_tokens": 0, "echo": True, "logprobs": 1}),
        ("/v1/responses", {"model": "old", "input": text, "max_output_tokens": 16} | stream),
        ("/v1/messages", asked | stream),
        ("/v1/messages", asked | endless),
        ("/generate", tgi | {"parameters": tgi["parameters"] | {"best_of": 2}}),
        ("/generate_stream", tgi | {"inputs": f"![]({picture}){text}"}),
        ("/", tgi | stream),
        ("/invocations", (asked if number % 3 else tgi) | stream),
        ("/vertex", {"instances": [tgi, asked]}),
        (
            "/inference/v1/generate",
            {"token_ids": [9, 10 + number % 300], "sampling_params": {"max_tokens": 8}} | stream,
        ),
    ][number % KINDS]


def send(server, number):
    if (kind := number % KINDS) < 16:
        url, body = http_request(number)
        with server.post(url, body, stream=True) as reply:
            assert reply.status_code == 200, reply.text
            for count, _ in enumerate(reply.iter_lines(chunk_size=None)):
                if "min_tokens" in body and count > 8:
                    break
    elif kind < 18:
        chat = {"chat": {"messages": [{"role": "user", "content": f"Question {number}"}]}}
        parameters = {"temperature": 1, "max_new_tokens": 8 if kind == 16 else 900, "ignore_eos": True}
        with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
            request = pb.GenerateRequest(prompt=chat if kind == 16 else {"text": "Hi"}, parameters=parameters)
            call = TextGenerationStub(channel).Generate(request)
            list(call) if kind == 16 else (next(call), call.cancel())
    else:
        sampled = {"do_sample": True, "seed": 2**64 - 1 - number}
        with TgiClient(f"127.0.0.1:{server.grpc_port}") as client:
            step = client.start(number, tgi_request(1, "One", 3, sampled), tgi_request(2, f"Two {number}", 6))
            client.finish(step) if kind == 18 else client.ClearCache(id=number)


def lines(folder):
    return [line for path in sorted(folder.iterdir()) for line in path.read_bytes().split(b"\n")[:-1]]


def record(model, folder, count):
    """The launch is killed once the lines are there."""
    with Server(model, *LIMITS, "--grpc-port", 0, "--served-model-name", "old", "--record", folder) as server:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda number: send(server, number), range(count)))
        wait_until(lambda: len(lines(folder)) == count, "every line", 20)
        os.killpg(server.process.pid, signal.SIGKILL)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_idefics3(folder := tmp_path_factory.mktemp("seeing"))
    return folder


@pytest.fixture(scope="module")
def recording(model, tmp_path_factory):
    return record(model, tmp_path_factory.mktemp("recorded") / "lines", 60)


@pytest.fixture(scope="module")
def other(model):
    with Server(model, *LIMITS, "--num-shard", 2, "--served-model-name", "new") as server:
        yield server
    assert "Traceback" not in server.log()


class Router:
    """Like vllm-router and smg at their worst: one route, no headers, its own model, and a rewritten body."""

    def __init__(self, worker):
        self.worker = worker

    async def handle(self, request):
        if request.path == "/workers":
            return web.json_response({"workers": [{"url": self.worker}]})
        if request.path not in ("/info", "/health", "/v1/models", "/v1/completions"):
            return web.Response(status=404)
        body = await request.json() if request.method == "POST" else None
        if body and (body.get("model") != "new" or body.get("seed", 0) >= 2**63):
            return web.Response(status=400)
        async with aiohttp.request(request.method, self.worker + request.path, json=body) as reply:
            return web.Response(status=reply.status, body=await reply.read(), content_type="application/json")


@pytest.fixture(scope="module")
def router(other):
    with serving(Router(other.url)) as served:
        yield served


def verify(server, *paths):
    return invoke(commands.verify, *paths, "--url", server.url)


def check_all_verify(server, folder, count):
    recorded = [json.loads(line)["lockstep"] for line in lines(folder)]
    assert len({each["request"]["url"] for each in recorded}) == 12
    assert sum(each["recording"]["ending"] == "cut" for each in recorded) >= count // 10
    result = verify(server, folder)
    assert result.exit_code == 0 and f"equal in {count} results" in result.output, result.output


def test_60_mixed_requests_verify_on_another_launch(recording, other):
    check_all_verify(other, recording, 60)


@pytest.mark.soak
def test_500_mixed_requests_verify_on_another_launch(model, other, tmp_path):
    check_all_verify(other, record(model, tmp_path / "lines", 500), 500)


def test_the_commands_work_through_a_router(recording, other, router, tmp_path):
    check_all_verify(router, recording, 60)
    bodies = {
        "/generate": {"inputs": "Hi", "parameters": {"max_new_tokens": 4, "do_sample": True, "seed": 2**64 - 1}},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    }
    source = write(tmp_path / "in.jsonl", [{"custom_id": url, "url": url, "body": bodies[url]} for url in bodies])
    ran = invoke(commands.run, source, "-o", tmp_path / "out.jsonl", "--url", router.url)
    assert ran.exit_code == 0, ran.output
    assert "equal in 2 results" in verify(other, tmp_path / "out.jsonl").output
    checked = invoke(check, router.url, "--max-tokens", 4, "--rounds", 1, "--traffic", 1)
    assert checked.exit_code == 0 and "every token and logprob" in checked.output, checked.output


def first(recording, url, ending, streamed):
    for entry in map(json.loads, lines(recording)):
        proof = entry["lockstep"]
        if (proof["request"]["url"], proof["recording"]["ending"], proof["recording"]["streamed"]) == (
            url,
            ending,
            streamed,
        ):
            return entry


def test_an_edited_line_is_reported_even_with_new_hashes(recording, other, tmp_path):
    def relabel(entry):
        entry["custom_id"] = "another"

    def change_token(entry):
        entry["lockstep"]["tokens"][0][-1][0] ^= 1

    def change_text(entry):
        entry["lockstep"]["recording"]["texts"][0] += " and more"

    def shorten_text(entry):
        entry["lockstep"]["recording"]["texts"][0] = ""

    def change_seed(entry):
        entry["lockstep"]["recording"]["prompt_seeds"][0] += 1

    def change_prompt(entry):
        entry["lockstep"]["request"]["body"]["messages"][0]["content"] = "Another"

    def change_reply(entry):
        entry["response"]["body"]["choices"][0]["message"]["content"] = "Yes"

    edited = []
    for edit in (relabel, change_token, change_text, shorten_text, change_seed, change_prompt, change_reply):
        state = ("finished", False) if edit is change_reply else ("cut", True)
        edit(entry := first(recording, "/v1/chat/completions", *state))
        if edit is not relabel:
            entry["lockstep"]["digest"] = digest(entry["lockstep"]["tokens"])
            entry["lockstep"]["checksum"] = checksum(entry)
        edited.append(entry)
    result = verify(other, write(tmp_path / "edited.jsonl", edited))
    assert result.exit_code == 1 and "7 of 7 results differ" in result.output, result.output
    assert "line 1 ('another') was changed after it was written" in result.output


def test_only_a_recordings_last_line_may_be_torn(recording, other, tmp_path):
    one, two, *_ = lines(recording)
    (torn := tmp_path / "lockstep-record-1.jsonl").write_bytes(one + b"\n" + two[:99])
    (whole := tmp_path / "lockstep-record-2.jsonl").write_bytes(two + b"\n")
    result = verify(other, torn, whole)
    assert result.exit_code == 0 and "in 2 results; 1 unfinished last lines skipped" in result.output
    torn.write_bytes(two[:99] + b"\n" + one + b"\n")
    result = verify(other, tmp_path)
    assert result.exit_code == 2 and f"{torn}, line 1: not checked" in result.output


@pytest.mark.parametrize(
    ("sealed", "cause"),
    [
        ({"url": "/tokenize", "body": {}}, "valid `url"),
        ({"url": "/generate", "body": {}}, "inputs"),
        ({"url": "/embed", "body": {}}, "cannot serve /embed"),
        ({"url": "/generate", "body": {"inputs": "a"}, "replay": {"seeds": [-1]}}, "seeds"),
        ({"url": "/lockstep.v1.TextGeneration/Generate", "body": {"a": 1}, "replay": {}}, "GenerateRequest"),
        ({"url": "/generate.v3.TextGenerationService/Prefill", "body": {}}, "needs `replay`"),
    ],
)
def test_a_bad_sealed_request_is_refused(other, sealed, cause):
    reply = other.post("/v1/completions", {"prompt": "a", "sealed_request": json.dumps(sealed)})
    assert reply.status_code in (400, 422) and cause in reply.text
