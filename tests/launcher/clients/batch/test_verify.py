"""What `lockstep run` stores, `lockstep verify` proves: on other servers, and in later releases."""

import hashlib
import json
import re
import shutil
import struct
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from lockstep.launcher.clients.batch import commands
from tests.launcher.clients.batch.files import read, request, write
from tests.launcher.helpers import light_server
from tests.support.adapters import write_adapter
from tests.support.checkpoints import read_tensors, write_tensors

HERE = Path(__file__).parent
STORED = HERE / "results-v1.jsonl"  # as the first release wrote it for SmolLM2-135M-Instruct; never write it again


def mixed_request(number):
    fields = {"max_tokens": 12, "n": (1, 1, 3, 8)[number % 4]} | ({"seed": number} if number % 3 == 0 else {})
    if number % 2:
        return request(number, f"ab ab ab ab {number}", **fields, **({"temperature": 0} if number % 5 == 0 else {}))
    body = {"messages": [{"role": "user", "content": f"Question {number}"}], **fields}
    if number % 10 == 0:
        body["tools"] = [{"function": {"name": "stop", "parameters": {"type": "object", "properties": {}}}}]
        body |= {"tool_choice": "stop", "max_tokens": 60}
    return {"custom_id": str(number), "url": "/v1/chat/completions", "body": body}


@pytest.mark.stress
def test_200_requests_against_a_limit_of_8_verify_elsewhere_and_not_on_changed_weights(run, tiny_model, tmp_path):
    requests = list(map(mixed_request, range(200)))
    source, output = write(tmp_path / "in.jsonl", requests), tmp_path / "out.jsonl"
    with light_server(tiny_model, "--max-concurrent-requests", 8) as server:
        assert run(commands.run, source, "-o", output, "--url", server.url, "--concurrency", 32).exit_code == 0
        assert server.metric("tgi_request_failure", err="overloaded") > 0
    results = read(output)
    assert [result["custom_id"] for result in results] == [str(number) for number in range(200)]
    for sent, result in zip(requests, results, strict=True):
        reply = (ChatCompletion if "chat" in sent["url"] else Completion).model_validate(result["response"]["body"])
        assert len(reply.choices) == sent["body"]["n"] and reply.choices[0].logprobs is None
        assert result["lockstep"]["request"] == {"url": sent["url"], "body": sent["body"]}
    assert len({result["lockstep"]["seed"] for result in results}) == 200

    with light_server(tiny_model, "--num-shard", 2, "--speculate", 3) as server:
        same = run(commands.verify, output, "--url", server.url, "--concurrency", 1)  # few enough for drafts
        assert server.metric("lockstep_draft_tokens_total") > 0
    assert same.exit_code == 0 and "equal in 200 results" in same.output and "fingerprint is the same" in same.output

    changed = shutil.copytree(tiny_model, tmp_path / "changed")
    tensors = read_tensors(changed)
    tensors["model.embed_tokens.weight"][results[1]["lockstep"]["tokens"][0][3][0]] = 0
    write_tensors(changed, tensors)
    write_adapter(tmp_path / "adapter", tiny_model)
    with light_server(changed, "--lora-adapters", f"a={tmp_path / 'adapter'}") as server:
        # With an adapter, a server minds the model's name.
        source = write(tmp_path / "names.jsonl", [request(0, model="unknown"), request(1)])
        assert run(commands.run, source, "-o", tmp_path / "named.jsonl", "--url", server.url).exit_code == 1
        unknown, known = read(tmp_path / "named.jsonl")
        assert unknown["error"]["message"].startswith("line 1: There is no model") and not known["error"]
        different = run(commands.verify, write(tmp_path / "some.jsonl", results[:8]), "--url", server.url)
    assert different.exit_code == 1
    assert "line 2 ('1') differs; the fingerprint differs" in different.output
    assert "\n  choice 0, token " in different.output
    assert re.search(r"became fp_\w+ \(weights: \w+ became \w+\)\. Both are", different.output)


def test_the_digest_is_as_documented():
    proof = read(STORED)[2]["lockstep"]
    data = b""
    for tokens in proof["tokens"]:
        data += struct.pack("<I", len(tokens))
        for id, logprob, _ in tokens:
            data += struct.pack("<if", -1 if id is None else id, float("-inf") if logprob is None else logprob)
    assert proof["digest"] == "sha256:" + hashlib.sha256(data).hexdigest()


def test_the_checksum_is_as_documented(run, scripted, tmp_path):
    source, output = write(tmp_path / "in.jsonl", [request("é", temperature=1.0)]), tmp_path / "out.jsonl"
    run(commands.run, source, "-o", output, "--url", scripted.url)
    [entry] = read(output)
    stored = entry["lockstep"].pop("checksum")
    del entry["id"], entry["response"]["request_id"], entry["response"]["body"]["id"]
    entry["lockstep"]["request"]["body"]["temperature"] = 1
    text = json.dumps(entry, sort_keys=True, separators=(",", ":"))
    assert stored == "sha256:" + hashlib.sha256(text.encode()).hexdigest()


def test_a_sample_is_repeatable_and_a_file_saved_again_is_read(run, scripted, tmp_path):
    source, output = write(tmp_path / "in.jsonl", [request(n, str(n)) for n in range(50)]), tmp_path / "out.jsonl"
    run(commands.run, source, "-o", output, "--url", scripted.url)
    output.write_text(output.read_text().replace("\n", "\n\n"), encoding="utf-8-sig", newline="\r\n")
    assert run(commands.verify, output, "--url", scripted.url).exit_code == 0
    scripted.script, samples = {str(n): [422] * 9 for n in range(50)}, []
    for seed in (1, 1, 2):
        scripted.calls.clear()
        run(commands.verify, output, "--url", scripted.url, "--sample", 5, "--seed", seed)
        samples.append(set(scripted.calls))
    assert samples[0] == samples[1] != samples[2] and len(samples[0]) == 5


def test_a_model_that_the_server_lacks_leaves_only_its_line_unchecked(run, scripted, tmp_path):
    source, output = write(tmp_path / "in.jsonl", [request(n, str(n)) for n in range(3)]), tmp_path / "out.jsonl"
    run(commands.run, source, "-o", output, "--url", scripted.url)
    scripted.script = {"1": [404]}
    result = run(commands.verify, output, "--url", scripted.url)
    assert result.exit_code == 2 and "line 2 ('1'): not checked" in result.output
    assert "2 results were replayed" in result.output


def test_what_cannot_be_checked_is_neither_verdict(run, scripted, nobody, tmp_path):
    for path, url, message in [
        (STORED, nobody, "cannot reach"),
        (tmp_path / "missing.jsonl", scripted.url, "cannot read"),
        (write(tmp_path / "empty.jsonl", []), scripted.url, "0 results were replayed"),
        (write(tmp_path / "errors.jsonl", read(STORED)[3:]), scripted.url, "2 error lines skipped"),
    ]:
        result = run(commands.verify, path, "--url", url)
        assert result.exit_code == 2 and message in result.output
