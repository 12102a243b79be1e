"""What routers and gateways see of a launch: the names that it serves, and its load."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from lockstep.proto.client import Client
from tests.launcher.helpers import endless_stream, instances
from tests.support.adapters import write_adapter
from tests.support.rpc import frozen
from tests.support.sentence_models import MINILM, download
from tests.support.server import SMALL_CACHE, Server, wait_until

NAME, ALIAS = "acme/chat", "latest"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
GENERATING = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/messages": CHAT,
    "/invocations": CHAT,
}
OTHERS = {
    "/v1/messages/count_tokens": CHAT,
    "/tokenize": {"prompt": "Hi"},
    "/chat_tokenize": CHAT,
    "/detokenize": {"tokens": [72]},
    "/inference/v1/generate": {"token_ids": [72], "sampling_params": {"max_tokens": 2}},
}


@pytest.fixture(scope="module")
def named(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("updates")
    write_adapter(folder / "a", tiny_model)
    flags = ["--served-model-name", NAME, ALIAS, "--update-dir", folder, "--max-loras", 3, "--grpc-port", 0]
    with Server(tiny_model, *flags, "--threads", 1, "--max-batch-size", 2, "--speculate", 0, *SMALL_CACHE) as server:
        yield server


def gauges(server, path="/metrics"):
    families = text_string_to_metric_families(server.get(path).text)
    found = {family.name: family.samples for family in families if family.name.startswith("vllm:")}
    return {name.removeprefix("vllm:"): sample for name, [sample] in found.items()}


@pytest.mark.parametrize(("path", "body"), (GENERATING | OTHERS).items())
def test_only_the_given_names_are_served(named, tiny_model, path, body):
    for name in (NAME, ALIAS, None):
        response = named.post(path, {**body, "model": name, "return_proof": path in GENERATING})
        assert response.status_code == 200, response.text
        assert path in OTHERS or response.json()["model"] == NAME
        assert str(tiny_model) not in response.text
    for name in ("other", "tgi", str(tiny_model)):
        response = named.post(path, {**body, "model": name})
        assert response.status_code == 404 and "/v1/models" in response.text


def test_the_name_stands_where_the_path_would(named, tiny_model):
    assert [each["id"] for each in named.get("/v1/models").json()["data"]] == [NAME, ALIAS]
    assert named.get(f"/v1/models/{ALIAS}").json()["id"] == ALIAS
    assert named.get("/info").json()["model_id"] == NAME
    assert named.metric("lockstep_model_info", model_id=NAME) == 1
    assert instances()[named.process.pid]["model"] == NAME
    for path in ("/info", "/v1/models", "/v1/models/other", "/metrics", "/api-doc/openapi.json"):
        assert tiny_model.name not in named.get(path).text
    with Client(f"127.0.0.1:{named.grpc_port}") as client:
        assert client.info().model_id == NAME
        assert client.generate("Hi", max_new_tokens=1, adapter_id=ALIAS)
        with pytest.raises(grpc.RpcError, match="no model or adapter"):
            client.generate("Hi", adapter_id=str(tiny_model))


def test_adapters_are_listed_while_they_are_loaded(named):
    assert "names the model itself" in named.post("/v1/load_lora_adapter", {"lora_name": ALIAS, "lora_path": "a"}).text
    assert named.post("/v1/load_lora_adapter", {"lora_name": "sql", "lora_path": "a"}).ok
    assert named.post("/v1/chat/completions", {**CHAT, "model": "sql"}).json()["model"] == "sql"
    assert named.get("/v1/models/sql").json()["parent"] == NAME
    labels = {"model_name": NAME, "max_lora": "3", "running_lora_adapters": "sql", "waiting_lora_adapters": ""}
    assert gauges(named)["lora_requests_info"].labels == labels
    assert named.post("/v1/unload_lora_adapter", {"lora_name": "sql"}).ok
    assert gauges(named)["lora_requests_info"].labels == labels | {"running_lora_adapters": ""}


def test_every_signal_gives_the_same_load_and_tokens_count_while_they_stream(named):
    counters = [f"lockstep_{name}_tokens_total" for name in ("prompt", "generated")]
    before = [named.metric(name) for name in counters]
    with ThreadPoolExecutor() as pool, closing(endless_stream(named)) as one, closing(endless_stream(named)) as other:
        with frozen(named):
            third = pool.submit(named.generate, "Hi", max_new_tokens=1)
            wait_until(lambda: named.get("/get_load").json() == {"load": 3})
            used, blocks = named.metric("lockstep_kv_used_blocks"), named.metric("lockstep_kv_blocks")
            for found in (gauges(named), gauges(named, "/metrics/load")):
                assert (found["num_requests_running"].value, found["num_requests_waiting"].value) == (2, 1)
                assert 0 < found["kv_cache_usage_perc"].value == used / blocks
                assert found["cache_config_info"].labels.items() >= {("num_gpu_blocks", str(int(blocks)))}
            assert named.get("/v1/loads?include=core,disagg,queues,memory").json()["loads"] == [
                {
                    "dp_rank": 0,
                    "num_running_reqs": 2,
                    "num_waiting_reqs": 1,
                    "num_total_reqs": 3,
                    "max_running_requests": 2,
                    "num_used_tokens": 16 * used,
                    "max_total_num_tokens": 16 * blocks,
                    "token_usage": used / blocks,
                }
            ]
            during = [named.metric(name) for name in counters]
            assert all(now >= old + 2 for now, old in zip(during, before, strict=True))
            one.close()
            other.close()
        prompt_tokens = len(named.post("/tokenize", {"inputs": "Hi"}).json())
        third.result()
    wait_until(lambda: named.get("/get_load").json() == {"load": 0})
    assert gauges(named)["kv_cache_usage_perc"].value == 0
    assert named.metric(counters[0]) == during[0] + prompt_tokens
    assert named.metric(counters[1]) > during[1]


def test_a_model_that_embeds_has_names_and_a_load_too():
    with Server(download(MINILM), "--served-model-name", NAME, ALIAS, "--threads", 1, "--prometheus-port", 0) as server:
        assert server.post("/v1/embeddings", {"input": "Hi", "model": ALIAS}).json()["model"] == NAME
        for path, body in {"/v1/embeddings": {"input": "Hi"}, "/embed": {"inputs": "Hi"}}.items():
            assert server.post(path, {**body, "model": "other"}).status_code == 404
        assert server.get("/get_load").json() == {"load": 0}
        assert server.get("/v1/loads").json()["loads"][0]["token_usage"] == 0
        assert gauges(server)["num_requests_waiting"].labels == {"model_name": NAME}
        url = re.search(r"Metrics are at (\S+)", server.log())[1]
        assert "vllm:num_requests_waiting" in requests.get(url + "/load").text
