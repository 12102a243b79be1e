"""The API key and CORS."""

import pytest
import requests

from lockstep.router.api.table import ROUTES

GUARDED_ROUTES = [route for route in ROUTES if route.method == "POST"]


@pytest.mark.parametrize("route", GUARDED_ROUTES, ids=lambda route: route.path)
def test_every_post_needs_the_exact_key(guarded, route):
    key = guarded.key
    for wrong in (None, key, f"Basic {key}", f"Bearer {key.lower()}", f"Bearer {key}x", "Bearer é", "Bearer"):
        response = guarded.post(route.path, {}, headers={"authorization": wrong})
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert guarded.post(route.path, {}, headers={"authorization": f"bearer {key}"}).status_code in (400, 422)
    assert key.lower() not in guarded.log().lower()


@pytest.mark.parametrize("path", ["/", "/health", "/ping", "/info", "/metrics", "/v1/models", "/docs"])
def test_probes_and_scrapers_need_none(guarded, path):
    assert guarded.get(path).status_code == 200


def preflight(server, origin):
    headers = {"origin": origin, "access-control-request-method": "POST"}
    return requests.options(server.url + "/generate", headers=headers).headers


def test_any_origin_by_default(tiny):
    headers = preflight(tiny, "https://anywhere.example")
    assert headers["access-control-allow-origin"] == "*"
    assert "authorization" in headers["access-control-allow-headers"]
    assert "POST" in headers["access-control-allow-methods"]


def test_only_the_listed_origins_when_there_is_a_list(guarded):
    assert preflight(guarded, "https://app.example")["access-control-allow-origin"] == "https://app.example"
    assert "access-control-allow-origin" not in preflight(guarded, "https://app.example.net")


@pytest.mark.parametrize(("path", "inputs"), [("/generate", "a"), ("/generate_stream", "a"), ("/generate", "")])
def test_answers_streams_and_errors_all_allow_the_origin(guarded, path, inputs):
    response = guarded.post(path, {"inputs": inputs}, headers={**guarded.authorized, "origin": "https://app.example"})
    assert (response.headers["access-control-allow-origin"], response.headers["vary"]) == (
        "https://app.example",
        "origin",
    )


def test_the_compute_type_can_be_set(guarded):
    assert guarded.post("/generate", {"inputs": "a"}, headers=guarded.authorized).headers["x-compute-type"] == "abacus"
