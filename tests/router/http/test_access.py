"""API keys, and web pages."""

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


@pytest.mark.parametrize(
    "page",
    [
        {"origin": "https://anywhere.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"},
        {"host": "rebound.example"},
        {"host": "rebound.example", "origin": "http://rebound.example"},
        {"host": "localhost.rebound.example:80"},
    ],
    ids=str,
)
def test_no_route_serves_a_page_of_another_origin(tiny, guarded, page):
    places = [(route.method, route.path) for route in ROUTES]
    for server in (tiny, guarded):
        for method, path in [*places, ("GET", "/metrics"), ("POST", "/pause"), ("OPTIONS", "/generate")]:
            response = requests.request(method, server.url + path, headers=page)
            assert response.status_code == 403 and "--cors-allow-origin" in response.text
            assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("host", ["localhost:3000", "127.0.0.1", "[::1]:80", "LOCALHOST.", "app.localhost"])
def test_the_servers_own_page_may_call_it(tiny, host):
    headers = {"host": host, "origin": f"http://{host}", "sec-fetch-site": "same-origin"}
    assert tiny.post("/tokenize", {"inputs": "a"}, headers=headers).status_code == 200


def test_a_link_from_elsewhere_opens_the_docs(tiny):
    assert tiny.get("/docs", headers={"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}).status_code == 200


def test_a_proxy_may_pass_on_a_listed_name_or_a_key(guarded):
    for headers in ({"host": "app.example"}, {"host": "proxy.example", **guarded.authorized}):
        assert guarded.get("/info", headers=headers).status_code == 200


def test_each_key_is_let_in(guarded):
    assert guarded.post("/tokenize", {"inputs": "a"}, headers={"authorization": "Bearer Other-Key"}).status_code == 200


def test_only_the_listed_origins_when_there_is_a_list(guarded):
    headers = preflight(guarded, "https://app.example")
    assert headers["access-control-allow-origin"] == "https://app.example"
    assert "authorization" in headers["access-control-allow-headers"]
    assert "POST" in headers["access-control-allow-methods"]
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
