"""The commands, on models that embed, rerank and classify."""

import json
from typing import get_args

import pytest
from aiohttp import web

from lockstep.launcher.clients.batch import results
from lockstep.launcher.clients.batch.commands import run as run_batch
from lockstep.launcher.clients.batch.commands import verify
from lockstep.launcher.clients.batch.requests import BadLine
from lockstep.launcher.clients.chat import chat
from lockstep.launcher.clients.check import check
from lockstep.launcher.tools.bench import bench
from lockstep.proto.results import PoolingUrl, checksum
from lockstep.router.api.table import ROUTES_BY_KIND
from tests.launcher.clients.batch.files import read, request, write
from tests.launcher.clients.conftest import serving

KINDS = [
    ("embedder", "embedding", "embeddings"),
    ("reranker", "reranker", "rerank"),
    ("classifier", "classifier", "predict"),
]
each_kind = pytest.mark.parametrize(("server", "kind", "api"), KINDS, indirect=["server"])


@pytest.fixture
def server(request):
    return request.getfixturevalue(request.param)


def examples(kind):
    routes = [route for route in ROUTES_BY_KIND[kind] if route.path in get_args(PoolingUrl)]
    return [{"custom_id": route.path, "url": route.path, "body": route.example} for route in routes]


@each_kind
def test_run_stores_each_routes_own_reply_and_verify_replays_it(run, tmp_path, server, kind, api):
    lines, output = examples(kind), tmp_path / "out.jsonl"
    source = write(tmp_path / "in.jsonl", [*lines, request("generating")])
    assert run(run_batch, source, "-o", output, "--url", server.url).exit_code == 1
    *stored, refused = read(output)
    assert "cannot serve /v1/completions" in refused["error"]["message"]
    for line, result in zip(lines, stored, strict=True):
        body, direct = result["response"]["body"], server.post(line["url"], line["body"]).json()
        assert body == (direct | {"id": body["id"]} if "id" in body else direct)
        assert result["lockstep"]["seed"] is None
    verified = run(verify, output, "--url", server.url)
    assert verified.exit_code == 0 and f"every vector and score is equal in {len(lines)} results" in verified.output


def test_verify_finds_one_changed_component(run, tmp_path, embedder):
    output = tmp_path / "out.jsonl"
    run(run_batch, write(tmp_path / "in.jsonl", examples("embedding")[:1]), "-o", output, "--url", embedder.url)
    [entry] = read(output)
    entry["response"]["body"]["data"][0]["embedding"][5] += 1e-8
    assert "was changed after it was written" in run(verify, write(output, [entry]), "--url", embedder.url).output
    entry["lockstep"]["checksum"] = checksum(entry)
    verified = run(verify, write(output, [entry]), "--url", embedder.url)
    assert verified.exit_code == 1 and "`response.body.data[0].embedding[5]`" in verified.output


def test_a_file_resumes_whose_release_could_not_read_these_urls(run, tmp_path, embedder):
    lines, output = examples("embedding"), tmp_path / "out.jsonl"
    old = results.failure(BadLine(1, "`url` must be one of ...", lines[0]["custom_id"]), "invalid_line", "").encode()
    output.write_bytes(old)
    assert run(run_batch, write(tmp_path / "in.jsonl", lines), "-o", output, "--url", embedder.url).exit_code == 1
    assert output.read_bytes().startswith(old)
    assert [bool(each["error"]) for each in read(output)] == [True, False, False]


@each_kind
def test_check(run, server, kind, api):
    result = run(check, server.url, "--rounds", 1, "--traffic", 2, "--seed", 1)
    assert result.exit_code == 0
    assert f"SAME: every vector and score was equal in 15 repeats (through the {api} API" in result.output


class PaddingServer:
    """A text's vector moves with the size of its batch."""

    async def handle(self, request):
        if request.path != "/v1/embeddings":
            return web.Response(status=404)
        texts = (await request.json())["input"]
        vectors = [[len(text), 1 + 1e-7 * (len(texts) > 8)] for text in texts]
        return web.json_response({"data": [{"index": i, "embedding": each} for i, each in enumerate(vectors)][::-1]})


def test_check_finds_a_vector_that_depends_on_its_batch(run):
    with serving(PaddingServer()) as other:
        result = run(check, other.url, "--api", "embeddings")
    assert result.exit_code == 1 and "DIFFERENT: 3 of 21" in result.output
    assert "in a batch of 32, component 1: 1.0 became 1.0000001" in result.output


@each_kind
def test_bench(run, tmp_path, server, kind, api):
    figures, plot = tmp_path / "figures.json", tmp_path / "plot.svg"
    result = run(bench, server.url, "--requests", 1, "--json", figures, "--plot", plot)
    assert result.exit_code == 0 and "Inputs/s" in result.stdout and "Inputs a second" in plot.read_text()
    found = json.loads(figures.read_text())["results"]
    assert [(each["workload"]["inputs"], each["failed"]) for each in found] == [(1, 0), (1, 0), (32, 0)]


def test_bench_takes_lengths_and_refuses_the_other_kinds(run, tmp_path, embedder):
    options = ["--inputs", 3, "--input-tokens", 10, "--requests", 2, "--json", tmp_path / "figures.json"]
    assert run(bench, embedder.url, *options).exit_code == 0
    [found] = json.loads((tmp_path / "figures.json").read_text())["results"]
    assert found["input_tokens_per_s"] * found["seconds"] == pytest.approx(2 * 3 * 12)
    assert "has an embedding model" in run(bench, embedder.url, "--workload", "single").output
    for wrong in (["--output-tokens", 5], ["--workload", "query,single"]):
        assert run(bench, embedder.url, *wrong).exit_code == 2


def test_chat_says_why_it_cannot(run, embedder):
    result = run(chat, embedder.url, input="")
    assert result.exit_code == 1 and "does not generate text" in result.output and "/v1/embeddings" in result.output
