"""--record, as a client and the folder see it. `lockstep verify` on a recording is tested with the other clients."""

import json
import os
import re
import resource
import signal
import stat

import grpc
import psutil
import pytest

from lockstep.proto import lockstep_pb2 as pb
from lockstep.proto.lockstep_pb2_grpc import TextGenerationStub
from lockstep.proto.results import RECORDING_GLOB, StoredResult, checksum
from lockstep.proto.runtime.errors import StartupError
from lockstep.router.recording.files import Files, check_folder
from tests.support.rpc import KEY, TgiClient, ids_of, tgi_request
from tests.support.server import Server, wait_until

AUTH = {"authorization": f"Bearer {KEY}"}
HI = [{"role": "user", "content": "Hi"}]
SALT = "pepper-456"
WHOLE = {
    "/": {"inputs": "Hi", "parameters": {"max_new_tokens": 5, "do_sample": True, "best_of": 2}},
    "/v1/completions": {"prompt": ["Hi", "Hi"], "n": 2, "max_tokens": 5},
    "/v1/chat/completions": {"messages": HI, "max_tokens": 600, "logprobs": True, "top_logprobs": 5},
    "/v1/messages": {"model": "tgi", "messages": HI, "max_tokens": 5},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/invocations": {"prompt": "Hi", "max_tokens": 5},
    "/vertex": {"instances": [{"messages": HI, "max_tokens": 5}, {"messages": HI, "max_tokens": 3}]},
    "/inference/v1/generate": {"token_ids": [5, 6], "sampling_params": {"max_tokens": 5}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("record") / "calls"


@pytest.fixture(scope="module")
def server(tiny_model, folder):
    flags = ["--record", folder, "--api-key", KEY, "--grpc-port", 0, "--max-batch-total-tokens", 16384, "--threads", 1]
    with Server(tiny_model, *flags) as server:
        yield server
        post(server, "/v1/completions", {"prompt": "Hi", "max_tokens": 1}, "last")
    assert find(folder, "last"), "a clean exit writes what is queued"
    assert "Traceback" not in server.log()


def post(server, url, body, name, headers=None, **options):
    response = server.post(url, body, headers={**AUTH, "x-request-id": name, **(headers or {})}, **options)
    assert response.status_code == 200, response.text
    return response


def find(folder, name):
    lines = [line for path in folder.glob(RECORDING_GLOB) for line in path.read_bytes().split(b"\n")[:-1]]
    return next((entry for entry in map(json.loads, lines) if entry["custom_id"] == name), None)


def recorded(folder, name):
    entry = wait_until(lambda: find(folder, name), f"the line of {name}", 60)
    assert StoredResult.of(entry) and entry["lockstep"]["checksum"] == checksum(entry)
    return entry


def replay(server, url, body, name, pin):
    sealed = json.dumps({"url": url, "body": body, "replay": pin})
    return post(server, "/v1/completions", {"prompt": "any", "sealed_request": sealed}, name)


def replayed(server, entry, **changes):
    stored, recording = entry["lockstep"], entry["lockstep"]["recording"]
    cuts = [None if why else len(each) for why, each in zip(recording["finish_reasons"], stored["tokens"], strict=True)]
    pin = {"seeds": recording["prompt_seeds"], "template_date": stored["template_date"], "max_tokens": cuts}
    name, request = f"again {entry['custom_id']}", stored["request"]
    reply = replay(server, request["url"], request["body"] | changes, name, pin).json()
    return (reply[0] if isinstance(reply, list) else reply)["lockstep"]


def counted(server, outcome):
    return float(
        re.search(rf'^lockstep_recorded_total{{.*outcome="{outcome}".*}} (\S+)', server.get("/metrics").text, re.M)[1]
    )


def writer(server):
    helpers = psutil.Process(server.router_pid()).children
    return wait_until(lambda: next((each for each in helpers() if "recording" in " ".join(each.cmdline())), None))


@pytest.mark.parametrize("url", WHOLE)
def test_an_unseeded_call_is_stored_as_it_was_sent_and_replays(server, folder, url):
    reply = post(server, url, WHOLE[url] | {"cache_salt": SALT}, url).json()
    entry = recorded(folder, url)
    stored = entry["lockstep"]
    assert stored["request"] == {"url": url, "body": WHOLE[url]}
    assert (entry["response"]["body"], stored["recording"]["ending"]) == (reply, "finished")
    proof = replayed(server, entry)
    assert all(stored["tokens"]) and proof == {name: (stored | stored["recording"])[name] for name in proof}


def test_a_cut_stream_is_stored_as_far_as_it_went(server, folder):
    body = {"prompt": "Hi", "max_tokens": 2000, "min_tokens": 2000, "stream": True, "return_token_ids": True}
    with post(server, "/v1/completions", body, "cut", stream=True) as response:
        first = json.loads(next(response.iter_lines()).removeprefix(b"data:"))["choices"][0]
    entry = recorded(folder, "cut")
    stored = entry["lockstep"]
    assert (entry["response"], stored["recording"]["ending"]) == (None, "cut")
    assert [stored["tokens"][0][0][0]] == first["token_ids"] and len(stored["tokens"][0]) < 2000
    assert replayed(server, entry, stream=False)["tokens"] == stored["tokens"]
    again = recorded(folder, "again cut")["lockstep"]  # a replay is no way round the recording
    assert (again["tokens"], again["recording"]["finish_reasons"]) == (stored["tokens"], [None])


def test_a_replay_gives_the_date(server):
    reply = replay(server, "/v1/messages", WHOLE["/v1/messages"], "date", {"template_date": "2020-02-29"}).json()
    assert reply["lockstep"]["template_date"] == "2020-02-29"


@pytest.mark.parametrize("pin", ["seeds", {"seeds": [1, 2]}, {"seeds": [-1]}, {"max_tokens": [1, 1]}, {"x": 1}])
def test_a_wrong_replay_is_refused(server, pin):
    sealed = json.dumps({"url": "/generate", "body": {"inputs": "Hi"}, "replay": pin})
    response = server.post("/v1/completions", {"prompt": "any", "sealed_request": sealed}, headers=AUTH)
    assert response.status_code == 422 and re.search("`(replay|sealed_request)", response.text)


def test_both_grpc_services_are_recorded(server, folder):
    target = f"127.0.0.1:{server.grpc_port}"
    request = pb.GenerateRequest(prompt={"text": "Hi"}, parameters={"max_new_tokens": 4, "cache_salt": SALT})
    with grpc.insecure_channel(target) as channel:
        messages = list(TextGenerationStub(channel).Generate(request, metadata=[*AUTH.items(), ("x-request-id", "v1")]))
    stored = recorded(folder, "v1")["lockstep"]
    assert stored["request"]["body"] == {"prompt": {"text": "Hi"}, "parameters": {"max_new_tokens": 4}}
    assert [each[:2] for each in stored["tokens"][0]] == [[t.id, t.logprob] for m in messages for t in m.tokens]

    with TgiClient(target, KEY) as client:
        client.options["metadata"].append(("x-request-id", "v3"))
        step = client.start(1, tgi_request(1, "Hi", 3), tgi_request(2, "Ho", 9))
        client.FilterBatch(batch_id=1, request_ids=[1])
        sent = client.finish(step)
    stored = recorded(folder, "v3")["lockstep"]
    assert [[token[0] for token in each] for each in stored["tokens"]] == [ids_of(sent[1]), ids_of(sent[2])]
    assert (stored["recording"]["finish_reasons"], stored["recording"]["ending"]) == (["length", None], "cut")


def test_the_files_are_private_and_hold_no_secret(server, folder):
    post(server, "/generate", {"inputs": "Hi", "parameters": {"max_new_tokens": 1, "cache_salt": SALT}}, "secret")
    recorded(folder, "secret")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    for path in folder.iterdir():
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert KEY not in path.read_text() and SALT not in path.read_text()


def test_a_failed_write_is_counted_and_leaves_no_torn_line(server, folder):
    body = {"prompt": "Hi", "max_tokens": 1}
    post(server, "/v1/completions", body, "before")
    recorded(folder, "before")
    helper, size = writer(server), max(folder.glob(RECORDING_GLOB)).stat().st_size
    helper.rlimit(resource.RLIMIT_FSIZE, (size + 100, resource.RLIM_INFINITY))
    post(server, "/v1/completions", body, "lost")
    wait_until(lambda: counted(server, "write_failed") == 1 and "not recorded: File too large" in server.log())
    helper.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    post(server, "/v1/completions", body, "after")
    assert recorded(folder, "after") and not find(folder, "lost")


def test_a_stalled_writer_holds_up_no_request_and_a_dead_one_is_replaced(server, folder):
    helper, body = writer(server), {"prompt": "Hi", "max_tokens": 1, "padding": "x" * 1_900_000}
    helper.send_signal(signal.SIGSTOP)
    try:
        for index in range(19):
            post(server, "/v1/completions", body, f"large {index}")
        assert counted(server, "queue_full") == 2
    finally:
        helper.kill()
    assert recorded(folder, "large 16") and find(folder, "large 0")


def test_launches_share_a_size_and_delete_only_the_oldest_recordings(tmp_path):
    others = [tmp_path / "notes.jsonl", tmp_path / "lockstep-record-kept.jsonl"]
    for path in others:
        path.write_bytes(b"x" * 20_000)
        os.utime(path, (0, 0))
    launches = [Files(tmp_path, 16_000), Files(tmp_path, 16_000)]
    for number in range(500):
        with (files := launches[number % 2]).turn():
            files.append(b"%099d\n" % number)
        ours = [path for path in tmp_path.glob(RECORDING_GLOB) if path not in others]
        assert sum(path.stat().st_size for path in ours) <= 16_000
    assert {int(line) for path in ours for line in path.read_bytes().split()} >= set(range(400, 500))
    assert all(path.exists() for path in others)


def test_a_folder_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="--record"):
        check_folder(tmp_path / "file")
