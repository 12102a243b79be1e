"""Metrics, the request log and traces."""

import json
import re
import secrets
import shutil
import subprocess

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import edit_config, write_checkpoint
from tests.support.server import Server, wait_until

TGI_METRICS = {
    "counter": "request_count request_success request_failure batch_inference_count batch_inference_success "
    "batch_inference_failure batch_concat",
    "gauge": "queue_size batch_current_size batch_current_max_tokens",
    "histogram": "request_duration request_validation_duration request_queue_duration request_inference_duration "
    "request_mean_time_per_token_duration batch_inference_duration batch_forward_duration batch_decode_duration "
    "batch_filter_duration batch_concat_duration request_input_length request_generated_tokens "
    "request_max_new_tokens batch_next_size request_skipped_tokens",
}


def post(server, path, body, **headers):
    return server.post(path, body, headers={**server.authorized, **headers})


def records(server):
    return [json.loads(line) for line in server.log().splitlines() if '"route"' in line]


def test_tgis_names_types_and_buckets(guarded):
    text = guarded.get("/metrics").text
    assert dict(re.findall(r"^# TYPE tgi_(\w+) (\w+)$", text, re.MULTILINE)) == {
        name: kind for kind, names in TGI_METRICS.items() for name in names.split()
    }
    assert re.search(r"^tgi_request_count \d", text, re.MULTILINE)
    families = {family.name: family for family in text_string_to_metric_families(text)}

    def bounds(name):
        return [float(sample.labels["le"]) for sample in families[name].samples if "le" in sample.labels][:-1]

    assert bounds("tgi_request_duration") == pytest.approx([0.0001 * 1.5**k for k in range(1, 36)])
    assert bounds("tgi_request_input_length") == pytest.approx([0.63 * k for k in range(1, 101)])
    assert bounds("tgi_request_generated_tokens") == pytest.approx([0.64 * k for k in range(1, 101)])
    assert bounds("tgi_batch_next_size") == list(range(1, 1025))


def test_requests_are_counted_once_whatever_the_api(guarded):
    names = ["tgi_request_count", "tgi_request_success", "tgi_request_duration_count", "tgi_request_failure"]
    names += ["lockstep_time_to_first_token_seconds_count", "lockstep_generated_tokens_total"]
    before = [guarded.metric(name) for name in names]
    steps = guarded.metric("tgi_batch_inference_success", method="decode")
    cached = guarded.metric("lockstep_cached_prompt_tokens_total")
    body = {"prompt": "7" * 40, "max_tokens": 3, "ignore_eos": True}
    assert post(guarded, "/v1/completions", body).ok
    assert post(guarded, "/v1/completions", {**body, "n": 2, "stream": True}).ok
    assert not post(guarded, "/generate", {"inputs": "7" * 100}).ok
    assert [guarded.metric(name) - old for name, old in zip(names, before, strict=True)] == [3, 2, 2, 1, 3, 9]
    assert guarded.metric("tgi_batch_inference_success", method="decode") > steps
    assert guarded.metric("lockstep_cached_prompt_tokens_total") >= cached + 64
    assert guarded.metric("lockstep_replica_up", replica=0) == 1
    wait_until(lambda: guarded.metric("tgi_batch_current_size") == 0 == guarded.metric("tgi_batch_current_max_tokens"))


def test_made_up_paths_make_no_new_series(guarded):
    guarded.get("/made-up")
    assert "made-up" not in guarded.get("/metrics").text
    assert guarded.metric("lockstep_http_responses_total", route="other", status=404) >= 1


def test_the_prometheus_port_serves_metrics_alone(guarded):
    url = re.search(r"Metrics are at (http://[\d.:]+)", guarded.log())[1]
    assert url != guarded.url
    assert "tgi_request_count" in requests.get(url + "/metrics").text
    assert requests.post(url + "/generate", json={"inputs": "a"}, headers=guarded.authorized).status_code == 404
    assert requests.get(url + "/metrics", headers={"a": "a" * 33_000}).status_code == 431


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_objects_only_to_tgis_and_vllms_names(guarded):
    post(guarded, "/generate", {"inputs": "a"})
    done = subprocess.run(["promtool", "check", "metrics"], input=guarded.get("/metrics").content, capture_output=True)
    assert done.returncode in (0, 3), done.stderr  # 3: it parses, with remarks on style
    assert [line for line in done.stderr.splitlines() if not line.startswith((b"tgi_", b"vllm:"))] == []


def test_one_log_line_a_request_and_none_of_its_text(guarded):
    post(guarded, "/vertex", {"instances": [{"inputs": "private", "parameters": {"grammar": {"type": "private"}}}]})
    post(guarded, "/generate", {"inputs": "private", "parameters": {"grammar": {"type": "regex", "value": "(private"}}})
    response = post(guarded, "/generate", {"inputs": "private", "parameters": {"seed": 8675309, "do_sample": True}})
    guarded.wait_for_log("8675309")
    refused, failed, served = (record["fields"] for record in records(guarded)[-3:])
    assert refused.pop("id") and refused == {
        "message": "Refused",
        "route": "/vertex",
        "status": 422,
        "err": "validation",
    }
    assert (failed["message"], failed["err"]) == ("Failure", "validation")
    assert (served["message"], served["route"], served["replica"]) == ("Success", "/generate", 0)
    assert served["generated_tokens"] == int(response.headers["x-generated-tokens"])
    assert "private" not in guarded.log()


def test_a_trace_arrives_under_its_callers_span(guarded, collector):
    trace_id, caller = secrets.token_hex(16), secrets.token_hex(8)
    body = {"inputs": "private", "parameters": {"seed": 2**64 - 1, "do_sample": True}}
    response = post(guarded, "/generate", body, traceparent=f"00-{trace_id}-{caller}-01")

    def arrived():
        return {span.name: (resource, span) for resource, span in collector.spans if span.trace_id.hex() == trace_id}

    wait_until(lambda: "/generate" in arrived(), "the trace")
    spans = arrived()
    resource, root = spans.pop("/generate")
    assert {each.key: each.value.string_value for each in resource.attributes}["service.name"] == "under-test"
    assert root.parent_span_id.hex() == caller
    attributes = {each.key: each.value for each in root.attributes}
    assert attributes["gen_ai.usage.output_tokens"].int_value == int(response.headers["x-generated-tokens"])
    assert list(spans) == ["validate", "queue", "prefill", "decode"]
    assert all(span.parent_span_id == root.span_id for _, span in spans.values())
    assert b"private" not in root.SerializeToString()
    guarded.wait_for_log(trace_id)


def logged(server, text):
    server.wait_for_log(text)
    [fields] = [record["fields"] for record in records(server) if text in json.dumps(record)]
    return fields


@pytest.mark.parametrize("seed", [1, None])
@pytest.mark.parametrize(
    ("path", "prompt"),
    [
        ("/v1/completions", {"prompt": "Once"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
    ],
)
def test_the_reply_and_its_log_line_have_one_id_the_same_counts_and_the_seed_that_repeats_it(
    guarded, path, prompt, seed
):
    body = {**prompt, "n": 8, "max_tokens": 4, "return_token_ids": True}
    response = post(guarded, path, {**body, "seed": seed}, **{"x-request-id": "order 66 \xe9"})
    reply = response.json()
    fields = logged(guarded, reply["id"])
    assert fields["request_id"] == response.headers["x-request-id"] and fields["request_id"].startswith("order 66 ")
    assert fields["seed"] == reply["seed"] == (seed or reply["seed"])
    usage = reply["usage"]
    assert (fields["prompt_tokens"], fields["generated_tokens"]) == (usage["prompt_tokens"], usage["completion_tokens"])
    assert int(response.headers["x-prompt-tokens"]) == usage["prompt_tokens"]
    assert post(guarded, path, {**body, "seed": fields["seed"]}).json()["choices"] == reply["choices"]


def test_unseeded_prompts_each_draw_a_seed_and_each_choice_reports_its_own(guarded):
    body = {"max_tokens": 4, "return_token_ids": True}
    reply = post(guarded, "/v1/completions", {**body, "prompt": ["Once", "Once"], "n": 2}).json()
    assert reply["seed"] is None and len({choice["seed"] for choice in reply["choices"]}) == 4
    for choice in reply["choices"]:
        again = post(guarded, "/v1/completions", {**body, "prompt": "Once", "seed": choice["seed"]}).json()
        assert again["choices"] == [{**choice, "index": 0}]


def test_a_reply_without_an_id_has_it_in_a_header(guarded):
    response = post(guarded, "/generate", {"inputs": "a", "parameters": {"max_new_tokens": 1}})
    assert logged(guarded, response.headers["x-request-id"])["route"] == "/generate"


def test_the_model_and_its_fingerprint_are_in_the_log_and_in_a_metric(guarded):
    info = guarded.get("/info").json()
    served = {"model_id": info["model_id"], "fingerprint": info["system_fingerprint"], "version": info["version"]}
    assert guarded.metric("lockstep_model_info", **served) == 1
    assert json.loads(guarded.wait_for_log('"Loaded"'))["fields"] == {"message": "Loaded", **served}


def test_a_refusal_counts_as_a_failure_wherever_it_is_made_and_only_on_routes_that_generate(guarded):
    def counts():
        return guarded.metric("tgi_request_count"), guarded.metric("tgi_request_failure", err="validation")

    count, failures = counts()
    wrong = [{"prompt": 0.5}, {"suffix": "a"}, {"prompt": ["a"] * 5}, {"logprobs": 6}, {"best_of": 3}, {"prompt": ""}]
    for fields in [*wrong, {"prompt": "7" * 100}]:
        assert post(guarded, "/v1/completions", {"prompt": "a", **fields}).status_code == 422
    assert counts() == (count + 7, failures + 7)
    assert post(guarded, "/chat_tokenize", {"messages": []}).status_code == 422
    assert guarded.post("/v1/completions", {"prompt": "a"}).status_code == 401
    assert counts() == (count + 7, failures + 7)


def test_a_request_to_embed_has_one_log_line_and_one_trace_for_all_its_inputs(tmp_path, collector):
    edit_config(model := write_checkpoint(tmp_path, vocab_size=300), architectures=["LlamaModel"])
    trace_id = secrets.token_hex(16)
    with Server(model, "--threads", 1, "--json-output", "--otlp-endpoint", collector.endpoint) as server:
        parent = {"traceparent": f"00-{trace_id}-{secrets.token_hex(8)}-01"}
        assert server.post("/embed", {"inputs": [[5] * 20, [6], [7, 8]]}, headers=parent).ok
        fields = logged(server, trace_id)
        assert (fields["message"], fields["inputs"], fields["prompt_tokens"]) == ("Success", 3, 23)
        names = ["tgi_request_success", "tgi_request_duration_count", "tgi_request_input_length_count"]
        names += ["lockstep_pooled_inputs_total", "lockstep_prompt_tokens_total", "lockstep_generated_tokens_total"]
        assert [server.metric(name) for name in names] == [1, 1, 3, 3, 23, 0]
    spans = [span.name for _, span in collector.spans if span.trace_id.hex() == trace_id]
    assert spans == ["validate", "queue", "pool", "/embed"]
