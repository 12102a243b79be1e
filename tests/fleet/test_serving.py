"""A healthy fleet: its load, Lockstep's own commands, several models, and Prometheus."""

import contextlib
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests
import yaml

from tests.fleet.page import LOCKSTEP, ROOT
from tests.fleet.traffic import REQUESTS, Traffic
from tests.promise.answers import send, stopped
from tests.support.sentence_models import MINILM, download
from tests.support.server import TIMEOUT_S, wait_until

pytestmark = pytest.mark.fleet

LOADS = {
    "vllm-router": lambda reply: {each["worker"]: each["load"] for each in reply["workers"]},
    "smg": lambda reply: {
        each["worker"]: each["num_running_reqs"] + each["num_waiting_reqs"] for each in reply["loads"]
    },
}


@pytest.fixture
def routed(page, workers, router):
    with page.routing(page.commands(router)[0]):
        yield page


@contextlib.contextmanager
def backlog(workers):
    """The first worker holds one request, the second two, and so on. They bypass the router."""
    with contextlib.ExitStack() as stack:
        for count, worker in enumerate(workers, 1):
            stack.enter_context(stopped(*worker.shard_pids()))
            for _ in range(count):
                stack.enter_context(send(worker, [5, 6, 7], 20))
        yield


def test_the_router_sees_load_that_did_not_pass_through_it(routed, workers, router):
    def wait_for_loads(*counts):
        loads = {worker.url: count for worker, count in zip(workers, counts, strict=True)}
        wait_until(lambda: LOADS[router](routed.ask_router("/get_loads")) == loads, f"the loads {loads}", timeout=30)

    with backlog(workers):
        wait_for_loads(1, 2, 3)
    wait_for_loads(0, 0, 0)


def test_long_streams_arrive_whole(page, workers, router):
    """It prints the router's cost, from which docs/fleet.md sizes a fleet."""
    streams, tokens = 48, 256

    def stream(seed):
        body = {"model": "chat", "prompt": " the" * 128, "max_tokens": tokens, "ignore_eos": True, "seed": seed}
        body |= {"temperature": 1, "stream": True, "stream_options": {"include_usage": True}}
        *_, last, done = requests.post(f"{page.router_url}/v1/completions", json=body, timeout=TIMEOUT_S).text.split(
            "data:"
        )
        assert done.strip() == "[DONE]"
        return json.loads(last)["usage"]["completion_tokens"]

    with page.routing(page.commands(router)[0]) as process, ThreadPoolExecutor(streams) as pool:
        before_s = sum(psutil.Process(process.pid).cpu_times())
        assert list(pool.map(stream, range(streams))) == [tokens] * streams
        spent_s = sum(psutil.Process(process.pid).cpu_times()) - before_s
    print(f"\n{router}: {spent_s / (streams * tokens) * 1e6:.0f} microseconds of CPU per streamed token")


def test_check_passes(routed):
    [(_, *arguments)] = routed.commands("lockstep")
    assert "SAME" in routed.run(LOCKSTEP, *arguments)


def test_what_run_writes_verifies_through_the_router_and_without_it(routed, workers, router):
    whole = [(path, body) for path, body in REQUESTS if not body["stream"]]
    unseeded = [(path, {key: value for key, value in body.items() if key != "seed"}) for path, body in whole]
    lines = [{"custom_id": str(index), "url": path, "body": body} for index, (path, body) in enumerate(unseeded)]
    (routed.folder / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    routed.run(LOCKSTEP, "run", "in.jsonl", "--output", f"{router}.jsonl", "--url", routed.router_url)
    for url in (routed.router_url, workers[0].url):
        assert "SAME" in routed.run(LOCKSTEP, "verify", f"{router}.jsonl", "--url", url)


def test_bench_has_no_failed_request(routed):
    sizes = ("--input-tokens", "32", "--output-tokens", "8", "--concurrency", "4")
    routed.run(LOCKSTEP, "bench", routed.router_url, *sizes)


def test_two_models_share_a_port(page, workers):
    [embedder] = page.launch("embed", download(MINILM))
    with page.routing(page.commands("smg")[1]):
        assert {model["id"] for model in page.ask_router("/v1/models")["data"]} == {"chat", "embed"}
        for _ in range(8):  # so that chance does not pick the right workers
            chat, embedded = (json.loads(page.run(*words)) for words in page.commands("curl"))
            assert chat["model"] == "chat" and chat["choices"][0]["finish_reason"]
            assert embedded["data"] == embedder.call("/v1/embeddings", {"input": "Hello"})["data"]


def dashboard_queries():
    panels = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [query.replace("$__rate_interval", "5m").replace("$instance", ".*") for query in queries]


def autoscaler_queries():
    resources = [each for path in ROOT.glob("deploy/**/*.yaml") for each in yaml.safe_load_all(path.read_text())]
    [scaled] = [resource for resource in resources if resource["kind"] == "ScaledObject"]
    queries = [trigger["metadata"]["query"] for trigger in scaled["spec"]["triggers"]]
    return [re.sub(r'model_name="[^"]*"', 'model_name="chat"', query) for query in queries]


@pytest.mark.parametrize("router", ["vllm-router"])
def test_prometheus_answers_every_query_of_the_dashboard_and_the_autoscaler(routed, workers):
    def values(query):
        reply = requests.get(f"{routed.prometheus_url}/api/v1/query", {"query": query}, timeout=TIMEOUT_S)
        assert reply.status_code in (200, 503), reply.text  # 503 while it starts
        return [float(series["value"][1]) for series in reply.json()["data"]["result"]] if reply.ok else []

    def work():
        for worker in workers:
            assert worker.post("/v1/completions", {"prompt": "a", "max_tokens": -1}).status_code in (400, 422)
            worker.generate("a", grammar={"type": "regex", "value": "[01]{2}7777777777"}, max_new_tokens=20)  # drafts
        with Traffic(routed.router_url) as traffic:
            traffic.wait_for_a_round()
        tokens = sum(worker.metric("lockstep_generated_tokens_total") for worker in workers)
        wait_until(lambda: values("sum(lockstep_generated_tokens_total)") == [tokens], "a scrape of every worker")

    [config] = routed.blocks("yaml")
    (routed.folder / "prometheus.yml").write_text(config.replace("5s", "250ms"))
    [command] = routed.commands("prometheus")
    with routed.running(command, lambda: values("sum(up)") == [len(workers)]):
        work()
        work()  # a rate needs two samples of each series
        for query in dashboard_queries():
            assert any(map(math.isfinite, values(query))), query
        [query] = autoscaler_queries()
        with backlog(workers):
            wait_until(lambda: values(query) == [1 + 2 + 3], query, timeout=30)
