"""Files that Lockstep 0.1.0 wrote, which are never written again. Those named `flat` are of the flat model."""

import random
import shutil
from pathlib import Path

import pytest
from aiohttp import ClientSession, web

from lockstep.launcher.clients.batch import commands, version1
from lockstep.proto.results import PROOF_MEMBER, VOLATILE
from tests.launcher.clients.batch.edits import edits
from tests.launcher.clients.batch.files import read, request, write
from tests.launcher.clients.batch.flat_model import write_flat_model
from tests.launcher.clients.batch.test_edits import UNCONFIRMED, resealed, unnoticed
from tests.launcher.clients.conftest import serving
from tests.launcher.helpers import light_server

HERE = Path(__file__).parent
REAL, FLAT = HERE / "results-v1.jsonl", HERE / "flat-results-v1.jsonl"
INSTALL = "install the release that gave them, Lockstep 0.1.0 (commit a9ac3c9)"


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    with light_server(write_flat_model(tmp_path_factory.mktemp("flat"))) as server:
        yield server


@pytest.fixture
def verify(run, flat, tmp_path):
    return lambda *entries: run(commands.verify, write(tmp_path / "some.jsonl", entries), "--url", flat.url)


def test_they_verify_with_their_own_seeds_and_sampling(verify):
    result = verify(*read(FLAT), *read(HERE / "flat-results-v1-with-generation-config.jsonl"))
    assert result.exit_code == 0 and "equal in 8 results; 1 error lines skipped" in result.output
    assert "The model's name differs: ./flat became" in result.output


def test_the_day_of_the_reply_is_the_templates(verify):
    entry = read(FLAT)[0]
    entry["response"]["body"]["created"] -= 86400
    assert "`response.body.prompt_token_ids[" in verify(entry).output


@pytest.mark.parametrize(
    ("token", "now", "was", "rebuilt"),
    [(" Yes", "Yes", " Yes", " Yes"), ("Yes", "Yes", " Yes", "Yes"), (" Yes", " Yes", "  Yes", " Yes")],
)
def test_a_chat_gets_back_only_the_space_that_its_first_token_has(token, now, was, rebuilt):
    reply = {"choices": [{"message": {"content": now}}], PROOF_MEMBER: {"tokens": [[(7, -1.0, token)]]}}
    version1._restore_padding(reply, {"choices": [{"message": {"content": was}}]})
    assert reply["choices"][0]["message"]["content"] == rebuilt


def test_an_edited_answer_differs(verify):
    rng = random.Random(3)
    changed = [
        (path, entry)
        for result in read(FLAT)[:5]
        for path, entry in edits(result, rng)
        if path not in VOLATILE and not UNCONFIRMED.match(path)
    ]
    # Earlier builds of 0.1.0 did not write these, so their absence says nothing.
    optional = {"seed", "prompt_token_ids", "completion_tokens_details"}
    assert {path.rpartition(".")[2] for path in unnoticed(verify, rng.sample(changed, 200))} <= optional


def test_a_real_models_keep_their_tokens_and_name_the_release_that_has_their_logprobs(run, real):
    result = run(commands.verify, REAL, "--url", real.url)
    assert result.exit_code == 1 and "3 of 3 results differ; 2 error lines skipped" in result.output
    places = [line for line in result.output.splitlines() if line.startswith("  ")]
    assert len(places) == 3 and all("): logprob " in place or "': logprob " in place for place in places)
    assert INSTALL in result.output


def test_they_resume_and_what_is_appended_verifies_with_them(run, flat, nobody, tmp_path):
    copy = shutil.copy(REAL, tmp_path / "real.jsonl")
    assert "3 of 5 requests" in run(commands.run, HERE / "requests.jsonl", "-o", copy, "--url", nobody).output
    assert copy.read_bytes() == REAL.read_bytes()

    source = write(tmp_path / "in.jsonl", [*read(HERE / "flat-requests.jsonl"), request("new", n=2)])
    output = shutil.copy(FLAT, tmp_path / "out.jsonl")
    assert "8 of 9 requests" in run(commands.run, source, "-o", output, "--url", flat.url).output
    assert output.read_bytes().startswith(FLAT.read_bytes()) and read(output)[-1]["lockstep"]["version"] == 2
    assert run(commands.verify, output, "--url", flat.url).exit_code == 0


def test_a_server_that_gives_no_proof_verifies_them_and_no_later_ones(run, flat, tmp_path):
    class GivesNoProof:
        async def handle(self, request):
            body = await request.json() | {"return_proof": False} if request.can_read_body else None
            async with (
                ClientSession() as session,
                session.request(request.method, flat.url + request.path, json=body) as reply,
            ):
                return web.Response(status=reply.status, body=await reply.read())

    run(commands.run, write(tmp_path / "in.jsonl", [request(0)]), "-o", tmp_path / "new.jsonl", "--url", flat.url)
    completions = write(tmp_path / "old.jsonl", read(FLAT)[2:])
    with serving(GivesNoProof()) as old:
        assert run(commands.verify, completions, "--url", old.url).exit_code == 0
        result = run(commands.verify, tmp_path / "new.jsonl", "--url", old.url)
    assert result.exit_code == 2 and "A 0.1.0 server can only verify results of format version 1" in result.output


def test_a_later_result_replays_with_its_own_date(run, flat, verify, tmp_path):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "return_token_ids": True}
    line = {"custom_id": "0", "url": "/v1/chat/completions", "body": body | {"template_date": "2020-02-29"}}
    run(commands.run, write(tmp_path / "in.jsonl", [line]), "-o", tmp_path / "out.jsonl", "--url", flat.url)
    [entry] = read(tmp_path / "out.jsonl")
    entry["lockstep"]["request"]["body"] = body  # as if it had been answered on that day
    assert verify(resealed(entry)).exit_code == 0
    entry["lockstep"]["template_date"] = "2020-03-01"
    assert verify(resealed(entry)).exit_code == 1
