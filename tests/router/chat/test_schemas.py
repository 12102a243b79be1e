"""Tools' schemas: what a call is checked against, and what large ones cost."""

import json
from contextlib import closing

import pytest

from lockstep.router.chat import parameters
from lockstep.router.chat.conversation import OfferedTool
from lockstep.router.chat.known_formats import CALL_FORMATS
from lockstep.router.chat.lark import Tags
from lockstep.router.chat.messages import Call
from lockstep.router.chat.reply_grammar import reply_grammar
from lockstep.router.chat.shape import ReplyShape
from lockstep.router.errors import ToolError
from lockstep.router.requests.request import Request
from lockstep.router.text.grammar import Grammar
from tests.router.chat.model_text import TAG, ChatModel
from tests.router.chat.test_formats import ARGUMENTS, FORMATS, HERMES, QUESTION, THOUGHT, TOOLS, template

COLOUR = {"$ref": "#/$defs/Colour"}
SET = {"type": "array", "uniqueItems": True, "items": COLOUR}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    with closing(ChatModel(folder, template("<tool_call> <think>"), TAG.findall(THOUGHT + HERMES))) as model:
        yield model


def grammar_of(model, name, *schemas):
    # As parsed from a request, no two parts are one object.
    tools = tuple(OfferedTool(name=f"f{n}", parameters=json.loads(json.dumps(each))) for n, each in enumerate(schemas))
    return reply_grammar(ReplyShape(format=CALL_FORMATS[name], tools=tools, must_call=True), Tags(model.text.tokenizer))


def fields(count, field):
    groups = {f"g{group}": {"properties": {f"f{n}": field(n) for n in range(50)}} for group in range(count // 50)}
    return {"properties": groups, "$defs": {"Colour": {"enum": [f"colour{n}" for n in range(count)]}}}


def chain(count):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(count)} | {f"d{count}": {"type": "null"}}
    return fields(count, lambda n: {"$ref": f"#/$defs/d{n}"}) | {"$defs": links}


LARGE = {
    "sets of enums": lambda count: fields(count, lambda n: SET),
    "optional enums": lambda count: fields(count, lambda n: {"anyOf": [COLOUR, {"type": "null"}]}),
    "a chain of references": chain,
    "a union": lambda count: {"properties": {"v": {"anyOf": [{"const": n} for n in range(2 * count)]}}},
}


@pytest.mark.parametrize("name", ["hermes", "qwen-xml"])
@pytest.mark.parametrize("kind", LARGE)
def test_a_large_schema_takes_linear_work(model, monkeypatch, name, kind):
    def work(count):
        done.clear()
        return grammar_of(model, name, LARGE[kind](count)).chars + sum(done)

    def dumps(value, real=json.dumps, **options):
        done.append(len(text := real(value, **options)))
        return text

    done, resolve = [], parameters.resolve
    monkeypatch.setattr(json, "dumps", dumps)
    monkeypatch.setattr(parameters, "resolve", lambda *call: done.append(1) or resolve(*call))
    assert work(2000) < 5 * work(500)


def test_the_tools_of_a_request_share_one_limit_on_work(model):
    union = {"anyOf": [{"type": "null"}] * 200}
    schema = fields(500, lambda n: {"anyOf": [COLOUR, False]}) | {"$defs": {"Colour": union}}
    assert grammar_of(model, "hermes", schema)
    with pytest.raises(ToolError, match="too many references"):
        grammar_of(model, "hermes", schema, schema, schema)


def test_a_part_of_a_schema_brings_only_the_definitions_that_it_needs(model):
    pair = {"type": "array", "prefixItems": [COLOUR, {"$ref": "#/$defs/Next"}], "items": False, "minItems": 2}
    definitions = {"Colour": {"const": 1}, "Next": {"anyOf": [COLOUR]}, "Unused": {"const": "unused"}}
    tool = OfferedTool(name="f", parameters={"properties": {"v": pair}, "$defs": definitions})
    request, _ = model.prepare(QUESTION, tools=[tool])
    assert not any("unused" in part.source for part in request.grammar.parts)
    for value, allowed in (("[1, 1]", True), ("[1, 2]", False)):
        call = f'<tool_call>\n{{"name": "f", "arguments": {{"v": {value}}}}}\n</tool_call>'
        assert model.allows(request, call) == allowed


@pytest.mark.parametrize("name", FORMATS)
def test_what_a_call_syntax_leaves_out_is_checked(model, name):
    def is_relaxed(schema):
        grammar = grammar_of(model, name, {"properties": {"v": schema}, "$defs": {"Colour": {"enum": ["red"]}}})
        return model._runner.run(model._grammars.compile(grammar))[0].relaxed

    assert not any(map(is_relaxed, [COLOUR, SET | {"uniqueItems": False}, {"type": "string", "maxLength": 9}]))
    loose = [SET, {"oneOf": [COLOUR, {"type": "string"}]}, {"type": "string", "maxLength": 100_000}]
    assert all(map(is_relaxed, [*loose, {"enum": ["a", "b"], "not": {"const": "a"}}]))


@pytest.mark.parametrize("separate", [True, False])
def test_the_json_of_a_reply_is_found_after_its_thought(model, separate):
    schema = Grammar("json_schema", '{"type": "array"}')
    grammar = model.prepare(QUESTION, schema, tools=TOOLS, separate_reasoning=separate)[0].grammar
    assert [(each.schema, each.text) for each in grammar.values_in(THOUGHT + "[1]")] == [(schema.source, "[1]")]
    calls = grammar.values_in(f"{THOUGHT}{HERMES}\n{HERMES}")
    assert [(each.name, json.loads(each.text)) for each in calls] == [("the call of `read`", ARGUMENTS)] * 2
    assert model.prepare(QUESTION, tools=TOOLS)[0].grammar.values_in(THOUGHT + "Free text") == []


@pytest.mark.parametrize("name", ["hermes", "qwen-xml"])
def test_a_union_of_thousands_can_be_followed(model, name):
    union = {"anyOf": [{"properties": {f"k{n}": {"type": "null"}}} for n in range(4000)]}
    request = Request(grammar=grammar_of(model, name, {"properties": {"v": union}}))
    for key, allowed in (("k3999", True), ("k4000", False)):
        call = CALL_FORMATS[name].write([Call(None, "f0", {"v": {key: None}})])
        assert model.allows(request, call) == allowed
