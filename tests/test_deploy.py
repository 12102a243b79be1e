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


def pods():
    for path in sorted(DEPLOY.glob("kubernetes/*.yaml")):
        for resource in yaml.safe_load_all(path.read_text()):
            holder = resource["spec"].get("leaderWorkerTemplate", resource["spec"])
            for name in ("template", "leaderTemplate", "workerTemplate"):
                if name in holder:
                    yield pytest.param(holder[name]["spec"], id=f"{path.stem} {name}")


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
    given = {flag: value for flag, _, value in (argument.partition("=") for argument in container["args"])}
    assert set(given) <= {spelling for spelling, _ in declared}
    assert {variable["name"] for variable in container["env"]} <= {name for _, names in declared for name in names}
    assert given["--hostname"] == "0.0.0.0"  # probes and Services come to the pod's address
    sleep_s = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] >= sleep_s + int(given["--graceful-termination-timeout"]) + 10
    for probe in (value for key, value in container.items() if key.endswith("Probe")):
        assert tiny.get(probe["httpGet"]["path"]).ok
        assert {"name": probe["httpGet"]["port"], "containerPort": int(given["--port"])} in container["ports"]
