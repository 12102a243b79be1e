"""The OpenAPI document tells the truth, and nothing that a fuzzer makes of it hurts the server."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from lockstep.router.api.table import ROUTES, ROUTES_BY_KIND

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"


def fuzz(server, folder, *options):
    key = getattr(server, "key", "none")
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/api-doc/openapi.json", *options),
        *("--header", f"Authorization: Bearer {key}", "--checks", CHECKS, "--mode", "all"),
        *("--header", f"x-api-key: {key}"),
        *("--generation-deterministic", "--suppress-health-check", "all", "--request-timeout", "120", "--no-color"),
    ]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr
    assert server.get("/health").ok
    assert not [line for line in server.log().splitlines() if '"ERROR"' in line]
    assert server.metric("lockstep_replica_losses_total") == 0
    print(done.stdout[-1500:])


def test_schemathesis(guarded, tmp_path):
    fuzz(guarded, tmp_path, "--phases", "examples,fuzzing", "--max-examples", "5")


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_schemathesis_at_length(guarded, tmp_path):
    fuzz(guarded, tmp_path, "--phases", "examples,coverage,fuzzing", "--max-examples", "100")


def test_every_route_is_described_with_its_success_and_errors(tiny):
    paths = tiny.get("/api-doc/openapi.json").json()["paths"]
    for route in ROUTES:
        responses = paths[route.path][route.method.lower()]["responses"]
        if route.body is not None:
            assert all("schema" in media for media in responses["200"]["content"].values())
            refusal = responses.get("422") or responses["400"]
            assert "A field is wrong" in refusal["description"]
            assert refusal["content"]["application/json"]["schema"]["$ref"].endswith("ErrorBody")


def test_every_field_of_every_request_is_described():
    for route in sum(ROUTES_BY_KIND.values(), ()):
        schema = route.body.model_json_schema() if route.body else {}
        for model in (schema, *schema.get("$defs", {}).values()):
            for name, field in model.get("properties", {}).items():
                assert field.get("description"), f"{model['title']}.{name}"


@pytest.mark.parametrize("route", [route for route in ROUTES if route.body], ids=lambda route: route.path)
def test_each_example_works(tiny, route):
    assert tiny.post(route.path, route.example).status_code == 200


@pytest.mark.parametrize("path", ["/docs", "/docs/"])
def test_the_docs_page_needs_nothing_but_the_server(tiny, path):
    page = tiny.get(path)
    assert page.url == tiny.url + "/docs"
    references = set(re.findall(r'(?:src=|href=|url: )"([^"]+)"', page.text)) - {"data:,"}
    assert len(references) == 3
    assert all(len(tiny.get("/" + reference).content) > 10_000 for reference in references)
