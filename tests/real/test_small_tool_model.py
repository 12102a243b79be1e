"""A small model that was trained to call tools, quick enough for `make test`."""

import json

import pytest

from tests.real import apis, tasks
from tests.real.apis import Question
from tests.support.server import Server

MODEL, REVISION = "ibm-granite/granite-4.0-350m", "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2"
QUESTION = Question(tasks.messages("Get the tides of Brest for 3 days."), tasks.TOOLS[:1])


@pytest.fixture(scope="module")
def server():
    with Server(MODEL, "--revision", REVISION) as server:
        yield server


def test_it_answers_from_the_result_of_its_call(server):
    body = {"messages": QUESTION.messages, "tools": QUESTION.tools, "temperature": 0, "max_tokens": 64}
    (choice,) = server.call("/v1/chat/completions", body)["choices"]
    assert choice["finish_reason"] == "tool_calls"
    (call,) = choice["message"]["tool_calls"]
    result = {"role": "tool", "tool_call_id": call["id"], "content": json.dumps({"high_tide": "06:42"})}
    reply = apis.chat(server, Question([*QUESTION.messages, choice["message"], result], QUESTION.tools))
    assert "6:42" in reply.text and not reply.calls


def test_each_api_returns_its_call(server):
    for way, reply in apis.ask_each(server, QUESTION, (apis.chat, apis.responses, apis.messages)).items():
        assert reply == apis.Reply("", "", [("get_tides", {"port": "Brest", "days": 3})]), way
