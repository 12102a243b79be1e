"""A reply that finishes normally fits its whole schema, on every API; one that does not fails by the keyword's name."""

import json
import socket
from contextlib import closing

import grpc
import jsonschema_rs
import pytest

from lockstep.proto.client import Client
from lockstep.router.text.grammar import Grammar
from lockstep.router.text.grammar.validator import misfit
from tests.router.api.grpc.test_text_generation import target
from tests.router.text.grammar.test_grammar import Grammars

QUESTION = [{"role": "user", "content": "Go"}]
PAIR = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
COMPACT = {"x-guidance": {"whitespace_flexible": False}}
HALF_FIT = {
    "uniqueItems": PAIR | {"uniqueItems": True},
    "not": {"enum": [1, 2], "not": {"const": 1}},
    "oneOf": {"oneOf": [{"enum": [1, 2]}, {"const": 2}]},
    "const": {"enum": [1, 2], "if": {"minimum": 2}, "then": {"const": 3}},
    "contains": PAIR | {"contains": {"const": 1}},
    "pattern": {"enum": ["a", "b"], "pattern": "^(?!a)"},
}
TWINS = {"properties": {"v": PAIR | {"items": {"const": 1}, "uniqueItems": True}}, "required": ["v"]}
FORMAT = {"type": "json_schema", "name": "twins", "schema": TWINS}
CHAT = {"model": "m", "messages": QUESTION, "max_tokens": 300}
TOOL = {"function": {"name": "f", "parameters": TWINS}}
NEVER_FIT = [
    ("/generate", {"inputs": "Go", "parameters": {"grammar": {"type": "json", "value": TWINS}, "max_new_tokens": 300}}),
    ("/v1/completions", {"prompt": "Go", "max_tokens": 300, "structured_outputs": {"json": TWINS}}),
    ("/v1/chat/completions", CHAT | {"response_format": {"type": "json_schema", "json_schema": FORMAT}, "n": 2}),
    ("/v1/chat/completions", CHAT | {"tools": [TOOL], "tool_choice": "f"}),
    ("/v1/responses", {"model": "m", "input": "Go", "text": {"format": FORMAT}}),
    ("/v1/messages", CHAT | {"output_config": {"format": FORMAT}}),
]


def generate(server, schema, **parameters):
    parameters = {"grammar": {"type": "json", "value": schema}, "max_new_tokens": 50, "details": True, **parameters}
    return server.post("/generate", {"inputs": "Go", "parameters": parameters})


@pytest.mark.parametrize("keyword", HALF_FIT)
def test_a_finished_reply_fits_or_fails_by_the_keyword(tiny, keyword):
    replies = [generate(tiny, HALF_FIT[keyword] | COMPACT, temperature=100, seed=seed) for seed in range(16)]
    assert {reply.status_code for reply in replies} == {200, 424}
    for reply in replies:
        if reply.status_code == 200:
            jsonschema_rs.validate(HALF_FIT[keyword], json.loads(reply.json()["generated_text"]))
        else:
            assert f"breaks `{keyword}`" in reply.json()["error"]


@pytest.mark.parametrize(("path", "body"), NEVER_FIT)
def test_every_api_fails_before_it_sends_the_finish(tiny, path, body):
    whole = tiny.post(path, body)
    assert whole.status_code >= 400 and "`uniqueItems` at `/v`" in whole.text
    streamed = tiny.post(path.replace("generate", "generate_stream"), body | {"stream": True}).text.replace(" ", "")
    assert "`uniqueItems`" in streamed
    for finish in ('"finish_reason":"', '"stop_reason":"', "response.completed", "message_stop"):
        assert finish not in streamed


def test_grpc_fails_too(tiny):
    with Client(target(tiny)) as client, pytest.raises(grpc.RpcError, match="uniqueItems"):
        client.generate("Go", json_schema=json.dumps(TWINS), max_new_tokens=300)


def test_a_stop_string_may_not_cut_json_short_but_the_length_limit_may(tiny):
    cut = generate(tiny, PAIR | COMPACT, stop=[","])
    assert cut.status_code == 424 and "`stop`" in cut.json()["error"]
    assert generate(tiny, PAIR | COMPACT, stop=["]"]).json()["details"]["finish_reason"] == "stop_sequence"
    assert generate(tiny, TWINS, max_new_tokens=2).json()["details"]["finish_reason"] == "length"


def test_keys_that_only_a_condition_names_can_be_written(tiny):
    then = {"properties": {"b": {"type": "null"}}, "required": ["b"]}
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "if": True, "then": then, **COMPACT}
    errors = [generate(tiny, schema, temperature=100, seed=seed).json().get("error", "") for seed in range(8)]
    assert any("`required`" not in error for error in errors)


def test_a_schema_that_cannot_be_checked_is_refused_and_nothing_is_fetched(tiny):
    assert generate(tiny, {"type": "string", "pattern": "(a"}).status_code == 422
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/schema"
        assert generate(tiny, {"not": {"$ref": address}}).status_code == 422
        assert misfit(json.dumps({"$schema": address, "const": 1}), "1") is None
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("schema", "good", "bad", "keyword"),
    [
        ({"items": [{"type": "null"}], "additionalItems": {"const": 1}}, "[null, 1]", "[null, 2]", "const"),
        ({"minimum": 1, "exclusiveMinimum": True}, "1.5", "1", "exclusiveMinimum"),
        ({"description": None, "required": True, "maximum": 1}, "-1e999", "1e999", "maximum"),
        ({"format": "date"}, '"2024-02-29"', '"2023-02-29"', "format"),
        ({"pattern": r"\A[\w-.]+[^\0][^]\Z"}, '"a-.b!\\n"', '"a\\u0000b"', "pattern"),
        ({"dependencies": {"a": ["b"]}}, '{"b": 1}', '{"a": 1}', "dependencies"),
        pytest.param({"pattern": r"^\w{0,99999}$"}, f'"{"a" * 99_999}"', f'"{"a" * 100_000}"', "maxLength", id="long"),
    ],
)
def test_schemas_are_read_as_real_ones_are_written(schema, good, bad, keyword):
    assert misfit(json.dumps(schema), good) is None
    assert f"`{keyword}`" in misfit(json.dumps(schema), bad)


def test_only_what_the_grammar_relaxes_is_checked(tokenizer):
    whole = [PAIR, {"oneOf": [{"type": "null"}, PAIR]}, {"type": "string", "pattern": "^a+$", "maxLength": 4096}]
    relaxed = [*HALF_FIT.values(), {"maxLength": 4097}, {"minLength": 4097}, {"pattern": "^.{5000}$"}]
    with closing(Grammars(tokenizer)) as grammars:
        for schema in whole + relaxed:
            [state] = grammars.run(grammars.compiler.compile(Grammar("json_schema", json.dumps(schema))))
            assert state.relaxed == (schema in relaxed), schema
