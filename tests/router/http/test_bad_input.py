"""Each wrong request gets a 4xx in TGI's shape that names the cause, and disturbs nothing else."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.router.errors import InvalidRequest
from lockstep.router.http.bodies import parse_json
from lockstep.router.limits import MAX_HEADER_BYTES, MAX_JSON_CONTAINERS, MAX_JSON_DEPTH
from tests.support import raw_http

GOOD = {"inputs": "Grüße", "parameters": {"max_new_tokens": 2}}


def refusal(reply, status):
    body = reply.json()
    assert (getattr(reply, "status", None) or reply.status_code) == status, body
    assert set(body) == {"error", "error_type"}
    return body["error"]


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"temperature": 0}, "`parameters.temperature` should be greater than 0"),
        ({"temperature": "1"}, "temperature"),
        ({"top_k": 0.5}, "`parameters.top_k` should be a valid integer"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 1.5}, "top_p"),
        ({"typical_p": 0}, "typical_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"truncate": 2048}, "truncate"),
        ({"seed": -1}, "seed"),
        ({"seed": 2**64}, "seed"),
        ({"do_sample": None}, "do_sample"),
        ({"stop": "a"}, "`parameters.stop` should be a valid list"),
        ({"stop": ["a", 1]}, "`parameters.stop[1]`"),
        ({"stop": list("abcde")}, "4"),
        ({"top_n_tokens": 6}, "5"),
        ({"best_of": 3, "do_sample": True}, "<= 2"),
        ({"best_of": 2}, "best_of"),
        ({"best_of": 2, "do_sample": True, "seed": 1}, "best_of"),
        ({"adapter_id": "mine"}, "adapter_id"),
        ({"grammar": {"type": "regex", "value": "(ab"}}, "grammar"),
        ({"grammar": {"type": "json", "value": {"type": "colour"}}}, "colour"),
        ({"grammar": {"type": "yaml", "value": "a"}}, "`parameters.grammar.type`"),
    ],
)
def test_a_wrong_parameter(tiny, path, parameters, named):
    response = tiny.post(path, {"inputs": "a", "parameters": parameters})
    message = refusal(response, 422)
    assert response.json()["error_type"] == "validation"
    assert message.startswith("Input validation error: ")
    assert named in message


@pytest.mark.parametrize("parameters", [{"decoder_input_details": True}, {"best_of": 2, "do_sample": True}])
def test_what_cannot_be_streamed(tiny, parameters):
    assert "streaming" in refusal(tiny.post("/generate_stream", {"inputs": "a", "parameters": parameters}), 422)


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b"", 400, "JSON"),
        (b'{"inputs": "a",}', 400, "column"),
        (b'{"inputs": "\xff"}', 400, "UTF-8"),
        (b'{"inputs": "\\ud83e"}', 400, "surrogate"),
        (b'{"inputs": "a", "parameters": {"temperature": NaN}}', 400, "JSON"),
        (b'{"inputs": "a", "parameters": {"temperature": 1e999}}', 400, "JSON"),
        (b"[]", 422, "object"),
        (b"{}", 422, "`inputs` is required"),
        (b'{"inputs": ""}', 422, "`inputs`"),
        (b'{"inputs": ["a"]}', 422, "`inputs`"),
        (b'{"inputs": "a", "parameters": 1}', 422, "`parameters` should be an object"),
        pytest.param(b"[" * 500_000, 422, f"{MAX_JSON_DEPTH} deep", id="deep"),
        pytest.param(b"[" + b"[]," * MAX_JSON_CONTAINERS + b"0]", 422, str(MAX_JSON_CONTAINERS), id="wide"),
    ],
)
def test_a_wrong_body(tiny, body, status, named):
    assert named in refusal(raw_http.exchange(tiny.url, raw_http.post("/generate", body)), status)


@pytest.mark.parametrize(
    ("request_bytes", "status", "named"),
    [
        pytest.param(raw_http.get("/nowhere"), 404, "/docs", id="path"),
        pytest.param(raw_http.get("/generate"), 405, "POST", id="method"),
        pytest.param(raw_http.post("/generate", GOOD, content_type="text/plain"), 415, "application/json", id="type"),
        pytest.param(raw_http.post("/generate", GOOD, content_encoding="gzip"), 415, "compressed", id="gzip"),
        pytest.param(raw_http.post_head("/generate", 2_000_001), 413, "2000000", id="announced size"),
        pytest.param(b"\x16\x03\x01 not http\r\n\r\n", 400, "not valid HTTP", id="not http"),
        pytest.param(raw_http.post_head("/generate", "many"), 400, "not valid HTTP", id="length"),
        pytest.param(raw_http.get("/health", a="a" * MAX_HEADER_BYTES), 431, str(MAX_HEADER_BYTES), id="headers"),
    ],
)
def test_wrong_http(tiny, request_bytes, status, named):
    errors_before = tiny.log().count("ERROR")
    assert named in refusal(raw_http.exchange(tiny.url, request_bytes), status)
    assert tiny.get("/health").ok
    assert tiny.log().count("ERROR") == errors_before


def test_a_chunked_body_is_held_to_the_payload_limit(guarded):
    def post(size):
        chunks = iter([b'{"inputs": "a"', b" " * (size - 15), b"}"])
        headers = {**guarded.authorized, "content-type": "application/json"}
        return guarded.post("/tokenize", data=chunks, headers=headers)

    assert post(10_000).status_code == 200
    assert "10000" in refusal(post(10_001), 413)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_request_file_as_editors_save_it(tiny, encoding):
    saved = json.dumps(GOOD, indent="\t", ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    reply = raw_http.exchange(tiny.url, raw_http.post("/generate", saved))
    assert reply.json() == tiny.post("/generate", GOOD).json()


def test_expect_continue_as_curl_sends_it(tiny):
    body = json.dumps(GOOD).encode()
    with raw_http.connect(tiny.url) as connection:
        connection.sendall(raw_http.post_head("/generate", len(body), expect="100-continue"))
        assert raw_http.read_until(connection, b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert raw_http.read_reply(connection).json() == tiny.post("/generate", GOOD).json()


def test_the_total_limit_is_exact_and_its_refusals_have_the_numbers(guarded):
    def post(path, prompt_tokens, new_tokens):
        parameters = {"truncate": prompt_tokens} if prompt_tokens < 64 else {}
        framing = len(guarded.post("/tokenize", {"inputs": "7"}, headers=guarded.authorized).json()) - 1
        body = {"inputs": "7" * (64 - framing), "parameters": {"max_new_tokens": new_tokens, **parameters}}
        return guarded.post(path, body, headers=guarded.authorized)

    assert post("/generate", 63, 1).headers["x-prompt-tokens"] == "63"
    assert int(post("/generate", 60, None).headers["x-generated-tokens"]) <= 4
    for path in ("/generate", "/generate_stream"):
        for prompt_tokens, new_tokens in ((63, 2), (64, 1)):
            message = refusal(post(path, prompt_tokens, new_tokens), 422)
            assert "`inputs` tokens + `max_new_tokens` must be <= 64" in message
            assert f"{prompt_tokens} `inputs` tokens and {new_tokens} `max_new_tokens`" in message


def test_extreme_requests_leave_their_neighbour_untouched(tiny):
    def neighbour():
        return list(tiny.stream("Once upon a time", max_new_tokens=150, temperature=0.9, seed=1))

    lists = {f"list{index}": {"type": "array", "items": {"type": "string"}} for index in range(14)}
    alone, greedy = neighbour(), tiny.generate("a", max_new_tokens=5)["generated_text"]
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(neighbour)
        for extreme in ({"temperature": 1e-30}, {"top_p": 1e-6}, {"temperature": 1e-300, "top_k": 2**31}):
            assert tiny.generate("a", max_new_tokens=5, seed=1, **extreme)["generated_text"] == greedy
        assert tiny.generate("a\0b", max_new_tokens=2)["details"]["generated_tokens"] == 2
        grammar = {"type": "json", "value": {"type": "object", "properties": lists}}
        assert tiny.generate("a", max_new_tokens=20, grammar=grammar)["generated_text"].lstrip().startswith("{")
        assert beside.result() == alone


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.text('[]{}"\\a\n'), st.integers(MAX_JSON_DEPTH - 1, MAX_JSON_DEPTH + 1))
def test_brackets_inside_strings_do_not_count_as_nesting(text, depth):
    value = text * 9
    for level in range(depth):
        value = {text: value} if level % 2 else [text, value]
    if depth <= MAX_JSON_DEPTH:
        assert parse_json(json.dumps(value).encode()) == value
    else:
        with pytest.raises(InvalidRequest, match="deep"):
            parse_json(json.dumps(value).encode())
