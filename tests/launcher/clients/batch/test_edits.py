"""Results of every API verify, and no edit of one does."""

import json
import random
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests

from lockstep.launcher.clients.batch import commands, sender
from lockstep.proto.identity import fingerprint
from lockstep.proto.release import VERSION
from lockstep.proto.results import VOLATILE, checksum
from tests.launcher.clients.batch.edits import edits
from tests.launcher.clients.batch.files import read, write
from tests.launcher.clients.conftest import invoke
from tests.support.server import TIMEOUT_S

SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}
ASKED = [{"role": "user", "content": "Switch on the lamp in the hall, and then say that you have. " * 2}]
CHAT = {"messages": ASKED, "max_tokens": 3}
CALL, TOOL = CHAT | {"max_tokens": 30}, {"name": "lamp", "parameters": SCHEMA}
BODIES = {
    "chat": ("/v1/chat/completions", CHAT | {"n": 2, "logprobs": True, "top_logprobs": 1, "stream": True}),
    "chat's call": ("/v1/chat/completions", CALL | {"tools": [{"function": TOOL}], "tool_choice": "lamp"}),
    "greedy": (
        "/v1/completions",
        {"prompt": "One two", "max_tokens": 2, "temperature": 0, "echo": True, "logprobs": 0},
    ),
    "score": ("/v1/completions", {"prompt": ["One two", "Three"], "max_tokens": 0, "echo": True, "logprobs": 0}),
    "response": ("/v1/responses", {"input": ASKED, "max_output_tokens": 3}),
    "response's call": (
        "/v1/responses",
        {
            "input": ASKED,
            "max_output_tokens": 30,
            "tools": [{"type": "function", **TOOL}],
            "tool_choice": {"type": "function", "name": "lamp"},
        },
    ),
    "message": ("/v1/messages", CHAT),
    "message's call": (
        "/v1/messages",
        CALL | {"tools": [{"name": "lamp", "input_schema": SCHEMA}], "tool_choice": {"type": "tool", "name": "lamp"}},
    ),
    "generate": ("/generate", {"inputs": "One", "parameters": {"max_new_tokens": 3, "do_sample": True}}),
    "best": (
        "/generate",
        {"inputs": "One", "parameters": {"max_new_tokens": 2, "do_sample": True, "best_of": 2, "details": True}},
    ),
    "refused": ("/v1/messages", CHAT | {"temperature": -1}),
}
# No replay can confirm these, so only the checksum guards them. Many edits of a request leave its answer as it is.
UNCONFIRMED = re.compile(r"custom_id|response.body.model|lockstep.(line|request|release|commit|checksum)")


@pytest.fixture(scope="module")
def stored(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    lines = [{"custom_id": name, "url": url, "body": body} for name, (url, body) in BODIES.items()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sender, "secrets", SimpleNamespace(randbits=random.Random(0).getrandbits))
        ran = invoke(commands.run, write(folder / "in.jsonl", lines), "-o", folder / "out.jsonl", "--url", tiny.url)
    assert f"{len(lines) - 1} of {len(lines)} requests are answered" in ran.output
    return {result["custom_id"]: result for result in read(folder / "out.jsonl")}


@pytest.fixture
def verify(run, tiny, tmp_path):
    return lambda *entries: run(commands.verify, write(tmp_path / "edited.jsonl", entries), "--url", tiny.url)


def resealed(entry):
    """As a forger who has read the docs would leave it."""
    if isinstance(entry.get("lockstep"), dict):
        entry["lockstep"]["checksum"] = checksum(entry)
    return entry


def relabel(entry, **parts):
    """As a server with these parts would have written it."""
    proof = entry["lockstep"]
    proof["identity"] |= parts
    proof["fingerprint"] = fingerprint(proof["identity"])
    return proof


def unnoticed(verify, changed):
    """The paths of the edits that `verify` does not name."""
    named = {int(number) for number in re.findall(r"^line (\d+)", verify(*(each for _, each in changed)).output, re.M)}
    return {path for number, (path, _) in enumerate(changed, 1) if number not in named}


def test_every_api_is_answered_with_its_tokens_and_verified(stored, verify, tiny):
    result = verify(*stored.values())
    assert result.exit_code == 0 and f"equal in {len(stored) - 1} results; 1 error lines skipped" in result.output
    info = requests.get(f"{tiny.url}/info", timeout=TIMEOUT_S).json()
    for name in ("chat", "response", "message", "generate"):
        proof = stored[name]["lockstep"]
        assert "lockstep" not in stored[name]["response"]["body"] and len(proof["tokens"][0]) == 3
        assert (proof["release"], proof["fingerprint"]) == (VERSION, info["system_fingerprint"])
        assert proof["identity"] == info["identity"] and fingerprint(info["identity"]) == proof["fingerprint"]
        assert proof["seeds"][0] == proof["seed"] and bool(proof["template_date"]) == (name != "generate")
    proof = stored["generate"]["lockstep"]
    plain = tiny.generate("One", max_new_tokens=3, do_sample=True, seed=proof["seed"])["details"]["tokens"]
    assert [token[:2] for token in proof["tokens"][0]] == [[token["id"], token["logprob"]] for token in plain]


def test_no_edit_outside_the_volatile_members_passes(stored, verify):
    rng = random.Random(1)
    changed = [edit for entry in stored.values() for edit in edits(entry, rng)]
    assert unnoticed(verify, changed) == set(VOLATILE) - {"response.body.request_id"}  # only recordings have it
    for _, entry in rng.sample([edit for edit in changed if edit[0] not in VOLATILE], 20):
        assert verify(stored["chat"], entry).exit_code != 0
    docs = (Path(__file__).parents[4] / "docs/batch.md").read_text()
    assert all(f"`{path.removeprefix('response.body.')}`" in docs for path in VOLATILE)


def test_a_new_checksum_does_not_hide_an_edited_answer(stored, verify):
    rng = random.Random(2)
    changed = [
        (path, resealed(entry))
        for result in stored.values()
        if not result["error"]
        for path, entry in edits(result, rng)
        if path not in VOLATILE
        and not UNCONFIRMED.match(path)
        # A greedy answer does not depend on its seed.
        and not (path == "lockstep.seed" and result["custom_id"] == "greedy")
    ]
    assert unnoticed(verify, rng.sample(changed, 500)) == set()


def test_a_result_turned_into_an_error_line(stored, verify):
    error = {"code": "server_error", "message": "line 1: it failed", "line": 1}
    answer = stored["message"]
    bare = stored["refused"]["lockstep"] | {"request": answer["lockstep"]["request"]}
    for entry in [
        answer | {"error": error},
        answer | {"error": error, "response": None},
        answer | {"error": error, "response": None, "lockstep": bare},
        answer | {"error": error, "response": None, "lockstep": bare | {"version": 1}},
        resealed(json.loads(json.dumps(answer | {"error": error, "response": None}))),
    ]:
        result = verify(stored["chat"], entry)
        assert result.exit_code == 1 and "line 2 ('message') was changed after it was written" in result.output


@pytest.mark.parametrize(
    ("edit", "status", "message"),
    [
        (lambda r: r["response"]["body"].update(generated_text="Lyon"), 1, "generated_text`, character 1: 'Lyon' be"),
        (lambda r: r["response"]["body"].update(text="Lyon"), 1, '`response.body.text`: "Lyon" became nothing'),
        (lambda r: r["lockstep"]["tokens"][0].pop(), 1, "its digest is not that of its tokens"),
        (lambda r: r["lockstep"]["request"]["body"]["parameters"].update(max_new_tokens=4), 1, "token 4: the end be"),
        (lambda r: r["lockstep"]["request"]["body"]["parameters"].update(best_of=2), 1, "1 choices became 2"),
        (lambda r: r["lockstep"]["request"]["body"].update(inputs=""), 2, "the server did not answer it"),
        (lambda r: r["lockstep"]["request"].update(url="/pause"), 2, "lockstep.request.url"),
        (lambda r: r["lockstep"].update(request=None), 2, "it has no request"),
        (lambda r: r["lockstep"].update(version=1), 1, "version 1 had no such `url`"),
        (lambda r: r["lockstep"].update(version=3), 2, "its format is version 3"),
        (lambda r: r["lockstep"].update(fingerprint="old"), 1, "its fingerprint is not that of its identity"),
        (lambda r: relabel(r, kv_cache_dtype="old"), 0, "(kv_cache_dtype: old became int16). Both are"),
        (lambda r: relabel(r, later="1"), 0, "(later: 1 became none)"),
        (lambda r: relabel(r, config="old").update(release="0.1.9", commit="abc"), 0, "0.1.9 (commit abc)"),
    ],
)
def test_what_is_said_of_a_difference(stored, verify, edit, status, message):
    edit(entry := json.loads(json.dumps(stored["generate"])))
    result = verify(resealed(entry))
    assert result.exit_code == status and message in result.output


def test_another_json_writer_is_no_edit_but_a_repeated_member_is(stored, run, tiny, tmp_path):
    entry = json.loads(json.dumps(stored["response"]).replace('"temperature": 1.0', '"temperature": 1'))
    (path := tmp_path / "saved.jsonl").write_text(text := json.dumps(entry, sort_keys=True))
    assert run(commands.verify, path, "--url", tiny.url).exit_code == 0
    path.write_text(text.replace('"text": "', '"text": "forged", "text": "'))
    assert "two members of one name" in run(commands.verify, path, "--url", tiny.url).output


def test_the_proof_on_other_routes(tiny):
    def post(path, **fields):
        body = {"inputs": "One", "parameters": {"max_new_tokens": 2}, "return_proof": True, **fields}
        return requests.post(tiny.url + path, json=body, timeout=TIMEOUT_S)

    assert post("/").json()[0]["lockstep"] == post("/generate").json()["lockstep"]
    assert "not supported when streaming" in post("/", stream=True).json()["error"]
    assert "lockstep" not in post("/tokenize").text
