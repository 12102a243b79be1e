"""A random model, held to a format by its grammar, through each API's own client.

LOCKSTEP_TEST_TEMPLATES names a folder of further `*.jinja` files.
"""

import json
import os
from pathlib import Path

import pytest

from tests.router.chat.model_text import TAG
from tests.router.chat.test_formats import FORMATS, template
from tests.support.checkpoints import SPECIAL_TOKENS, write_checkpoint
from tests.support.server import Server

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "l'Aquila"]}, "days": {"type": "array", "items": {"type": "boolean"}}},
    "required": ["city"],
}
TOOL = {"name": "weather", "description": "Looks it up", "parameters": SCHEMA}
QUESTION = {"role": "user", "content": "Is it warm?"}
SAMPLING = {"model": "any", "extra_body": {"seed": 1, "temperature": 1, "thinking_token_budget": 5}}

SOURCES = {
    name: template(f"{FORMATS[name][0]} {' '.join(TAG.findall(FORMATS[name][1]))}", "<think>")
    for name in ("lfm2", "deepseek", "deepseek-v3.1", "kimi", "nemotron")
}
if folder := os.environ.get("LOCKSTEP_TEST_TEMPLATES"):
    SOURCES |= {path.name: path.read_text() for path in sorted(Path(folder).glob("*.jinja"))}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.soak) for name in SOURCES])
def server(request, tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("calling"), SOURCES[request.param]
    tags = sorted({*TAG.findall(source)} - {*SPECIAL_TOKENS})
    write_checkpoint(folder, vocab_size=400, special_tokens=tags, max_position_embeddings=4096)
    (folder / "chat_template.jinja").write_text(source)
    with Server(folder, "--threads", 1) as server:
        yield server


def check(whole, streamed):
    """Each is a list of names and arguments."""
    assert whole and whole == streamed
    assert all(name == "weather" and arguments["city"] in ("Paris", "l'Aquila") for name, arguments in whole)


def test_chat_completions(server, connect):
    chat, messages = connect(server).chat.completions, [QUESTION]
    for choice in ("required", {"type": "function", "function": {"name": "weather"}}):
        options = {"messages": messages, "tools": [{"type": "function", "function": TOOL}], "tool_choice": choice}
        whole = chat.create(**options, **SAMPLING).choices[0].message
        with chat.stream(**options, **SAMPLING) as stream:
            streamed = stream.get_final_completion().choices[0].message
        calls = ([call.function for call in each.tool_calls] for each in (whole, streamed))
        check(*([(call.name, json.loads(call.arguments)) for call in each] for each in calls))
        assert not whole.content and whole.to_dict().get("reasoning") == streamed.to_dict().get("reasoning")
        results = [{"role": "tool", "tool_call_id": call.id, "content": "21"} for call in whole.tool_calls]
        messages += [whole.to_dict(), *results]


def test_responses(server, connect):
    responses, items = connect(server).responses, [QUESTION]
    for choice in ("required", {"type": "function", "name": "weather"}):
        options = {"input": items, "tools": [{"type": "function", **TOOL}], "tool_choice": choice}
        whole = responses.create(**options, **SAMPLING).output
        with responses.stream(**options, **SAMPLING) as stream:
            streamed = stream.get_final_response().output
        calls = [[item for item in each if item.type != "reasoning"] for each in (whole, streamed)]
        check(*([(call.name, json.loads(call.arguments)) for call in each] for each in calls))
        items += [item.to_dict() for item in whole]
        items += [{"type": "function_call_output", "call_id": call.call_id, "output": "21"} for call in calls[0]]


def test_messages(server, connect_anthropic):
    client, messages = connect_anthropic(server).messages, [QUESTION]
    for choice in ({"type": "any"}, {"type": "tool", "name": "weather"}):
        options = {"messages": messages, "tools": [{"name": "weather", "input_schema": SCHEMA}], "tool_choice": choice}
        options |= {"max_tokens": 1000, "thinking": {"type": "enabled", "budget_tokens": 5}, **SAMPLING}
        whole = client.create(**options).content
        with client.stream(**options) as stream:
            streamed = stream.get_final_message().content
        calls = [[block for block in each if block.type != "thinking"] for each in (whole, streamed)]
        check(*([(call.name, call.input) for call in each] for each in calls))
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "21"} for call in calls[0]]
        messages += [{"role": "assistant", "content": whole}, {"role": "user", "content": results}]
