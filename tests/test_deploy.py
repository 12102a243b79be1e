"""What is in deploy/ agrees with the server."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from lockstep.launcher.cli import options
from lockstep.launcher.cli.flags import Flags

DEPLOY = Path(__file__).parents[1] / "deploy"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
MANIFESTS = {path.stem: list(yaml.safe_load_all(path.read_text())) for path in sorted(DEPLOY.glob("kubernetes/*.yaml"))}


def pods():
    for name, resources in MANIFESTS.items():
        for spec in (resource.get("spec", {}) for resource in resources):
            for role, template in spec.get("leaderWorkerTemplate", spec).items():
                if role.lower().endswith("template") and "lockstep:" in template["spec"]["containers"][0]["image"]:
                    yield pytest.param(template["spec"], id=f"{name} {role}")


def resource(manifest, kind, name):
    [found] = [each for each in MANIFESTS[manifest] if (each["kind"], each["metadata"]["name"]) == (kind, name)]
    return found


def flags(container):
    return {flag: value for flag, _, value in (argument.partition("=") for argument in container["args"])}


def test_the_dashboard_queries_only_series_and_labels_that_exist(tiny):
    tiny.generate("a", max_new_tokens=2)
    text = tiny.get("/metrics").text
    names = set(re.findall(r"^\w+", text, re.MULTILINE))
    labels = {sample.name: sample.labels for each in text_string_to_metric_families(text) for sample in each.samples}
    for target in TARGETS:
        series = re.findall(r"(\w+)\{instance", target["expr"])
        assert series
        assert set(series) <= names
        used = {*re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])}
        used |= {label for group in re.findall(r"by \((.*?)\)", target["expr"]) for label in group.split(", ")}
        for name in series:
            assert used <= {"instance", *labels.get(name, labels.get(f"{name}_total"))}, target


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_the_dashboards_queries_parse(tmp_path):
    queries = [target["expr"].replace("$__rate_interval", "1m") for target in TARGETS]
    rules = [{"record": f"query:{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules.yaml"], check=True)


@pytest.mark.parametrize("pod", list(pods()))
def test_a_pod_uses_real_flags_and_routes_and_has_time_to_drain(tiny, pod):
    (container,) = pod["containers"]
    declared = [(flag.spelling(name), flag.variables(name)) for name, flag, _ in options.declarations(Flags)]
    given = flags(container)
    assert set(given) <= {spelling for spelling, _ in declared}
    assert {variable["name"] for variable in container["env"]} <= {name for _, names in declared for name in names}
    assert given["--hostname"] == "0.0.0.0"  # probes and Services come to the pod's address
    sleep_s = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] >= sleep_s + int(given["--graceful-termination-timeout"]) + 10
    for probe in (value for key, value in container.items() if key.endswith("Probe")):
        assert tiny.get(probe["httpGet"]["path"]).ok
        assert {"name": probe["httpGet"]["port"], "containerPort": int(given["--port"])} in container["ports"]


def test_the_gateways_route_leads_to_the_servers_and_to_real_routes(tiny):
    picked, rest = resource("inference-gateway", "HTTPRoute", "lockstep")["spec"]["rules"]
    for match in picked["matches"]:
        assert tiny.get(match["path"]["value"]).status_code == 405
    [pooled], [direct] = picked["backendRefs"], rest["backendRefs"]
    service = resource("single-node", direct["kind"], direct["name"])["spec"]
    assert direct["port"] in [port["port"] for port in service["ports"]]

    pool = resource("inference-gateway", pooled["kind"], pooled["name"])["spec"]
    server = resource("single-node", "Deployment", "lockstep")["spec"]["template"]
    assert pool["selector"]["matchLabels"] == server["metadata"]["labels"]
    assert pool["targetPorts"] == [{"number": int(flags(server["spec"]["containers"][0])["--port"])}]


def test_the_pools_picker_is_reachable_and_finds_its_gauges(tiny):
    picker = resource("inference-gateway", "Deployment", "lockstep-picker")["spec"]["template"]
    given = flags(picker["spec"]["containers"][0])
    reference = resource("inference-gateway", "InferencePool", given["--pool-name"])["spec"]["endpointPickerRef"]
    service = resource("inference-gateway", "Service", reference["name"])["spec"]
    assert service["selector"] == picker["metadata"]["labels"]
    assert reference["port"]["number"] == service["ports"][0]["port"] == int(given["--grpc-port"])

    files = resource("inference-gateway", "ConfigMap", picker["spec"]["volumes"][0]["configMap"]["name"])["data"]
    plugins = {each["type"]: each for each in yaml.safe_load(files[Path(given["--config-file"]).name])["plugins"]}
    text = tiny.get(plugins["metrics-data-source"]["parameters"]["path"]).text
    gauges = {each.name for each in text_string_to_metric_families(text) if each.type == "gauge" and each.samples}
    needed = ("num_requests_waiting", "num_requests_running", "kv_cache_usage_perc", "cache_config_info")
    assert {f"vllm:{name}" for name in needed} <= gauges


def test_the_autoscaler_counts_the_deployments_requests_and_acts_before_they_are_refused(tiny):
    scaled = resource("keda", "ScaledObject", "lockstep")["spec"]
    deployment = resource("single-node", "Deployment", scaled["scaleTargetRef"]["name"])["spec"]
    assert "replicas" not in deployment  # applying it again would undo the scaling
    given, info = flags(deployment["template"]["spec"]["containers"][0]), tiny.get("/info").json()
    [trigger] = (each["metadata"] for each in scaled["triggers"])
    series = re.findall(r"[\w:]+\{.*?\}", trigger["query"].replace(given["--model-id"], info["model_id"]))
    assert series
    assert set(series) <= set(re.findall(r"^(.+) \S+$", tiny.get("/metrics").text, re.MULTILINE))
    assert int(trigger["threshold"]) < int(given["--num-replicas"]) * info["max_concurrent_requests"]
